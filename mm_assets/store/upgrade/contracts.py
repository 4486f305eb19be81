"""The encoder contracts of Idefics3 and Qwen3-VL, which formats 1 and 2 spelled in their own way.

Such a contract has no `cut` and no recipe, gives its tower's config in full, and names weights
without their prefix. New contracts of these types are spelled alike, so that each keeps its
fingerprint, and with it every stored feature. Nothing here may follow a change to transformers.
"""

import json
from collections.abc import Mapping
from typing import Any

WEIGHT_PREFIXES = {
    "idefics3": "model.",
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "uniar"), "model.visual."),
}
"""What the digest of a contract with no `cut` leaves off each weight's name."""

_IDEFICS3 = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "scale_factor": 2,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
_QWEN3_VL = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "in_channels": 3,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": [8, 16, 24],
    "hidden_act": "gelu_pytorch_tanh",
    "out_hidden_size": 3584,
}


def tower_in_full(model_type: str, changed: Mapping[str, Any], text_width: int) -> dict[str, Any]:
    """From what differs from transformers' defaults.

    An option that the old spelling lacks is kept, so that it changes the fingerprint.
    """
    flat = {**changed, **changed["vision_config"]}
    del flat["vision_config"], flat["model_type"]
    if model_type == "idefics3":
        return _IDEFICS3 | {"out_hidden_size": text_width} | flat
    theta = flat.pop("rope_parameters", {}).get("rope_theta", 10_000)
    return _QWEN3_VL | {"rope_theta": float(theta)} | flat


def recipe_for(config: Any) -> str | None:
    """For a batch that has none, from the config of the live model."""
    if config.model_type not in ("idefics3", "qwen3_vl", "qwen3_vl_moe"):
        return None
    qwen, pad = config.model_type != "idefics3", config.image_token_id
    taps = range(len(config.vision_config.deepstack_visual_indexes) if qwen else 0)
    output = "BaseModelOutputWithDeepstackFeatures" if qwen else "BaseModelOutputWithPooling"
    recipe = {
        "pad": pad,
        "form": {"class": output, "pooler": [True, 2], "levels": [[True, 2] for _ in taps]},
        "grid": qwen,
        "token_types": {"mm_token_type_ids": [[pad, 1]]} if qwen else {},
        "model_type": config.model_type,
        "outputs": ["codes", *(f"deepstack_{tap}" for tap in taps)],
    }
    return json.dumps(recipe)
