"""A LoRA adapter as a teacher or a reference model. PEFT puts it on its base model."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from mm_assets.checkpoints.checkpoint import Checkpoint
from mm_assets.checkpoints.files import ADAPTER_CONFIG
from mm_assets.checkpoints.weights import LazyWeights, digest_weights
from mm_assets.encoders.contracts import weights_digest
from mm_assets.errors import ModelError
from mm_assets.io.digests import digest_json
from mm_assets.libraries import require_library
from mm_assets.store.contract import Contract

_WEIGHTS = "adapter_model.safetensors"
_BOOKKEEPING = {
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode")
}
_SETS = ("target_modules", "exclude_modules", "target_parameters", "modules_to_save")
"""PEFT writes these in any order."""
_MERGE = "Merge it with PEFT's merge_and_unload, save the result, and give that folder."


def is_adapter(checkpoint: Checkpoint) -> bool:
    has = checkpoint.files.has
    return has(ADAPTER_CONFIG) and not any(map(has, checkpoint.weight_files()))


def base_of(adapter: Checkpoint, open_base: Callable[[str, str | None], Checkpoint]) -> Checkpoint:
    config = adapter.json(ADAPTER_CONFIG)
    if config.get("peft_type") != "LORA":
        raise ModelError(f"{adapter} is a {config.get('peft_type')} adapter, not LoRA. {_MERGE}")
    if config.get("alora_invocation_tokens"):
        raise ModelError(f"{adapter} is an activated LoRA, which is not run. Give a plain one.")
    way_out = f"Name its base model as base_model_name_or_path in its {ADAPTER_CONFIG}."
    if not isinstance(base := config.get("base_model_name_or_path"), str) or not base:
        raise ModelError(f"The adapter {adapter} names no base model. {way_out}")
    try:
        return open_base(base, config.get("revision"))
    except ModelError as error:
        raise ModelError(
            f"The base of the adapter {adapter} is missing: {error} {way_out}"
        ) from error


def require_same_tower(adapter: Checkpoint, base: Checkpoint) -> None:
    """The base model's encoder makes the features that the adapted language model reads."""

    def changed() -> list[str]:
        from mm_assets.encoders.transformers.skeleton import Skeleton

        weights, holds = LazyWeights(adapter.tensors([_WEIGHTS])), Skeleton(base).is_of_tower
        zeros: dict[str, list[bool]] = defaultdict(list)
        for key in weights:
            name = key.removeprefix("base_model.model.").replace(".base_layer", "")
            layer, is_factor, part = name.partition(".lora_")
            if holds(f"{layer}.weight" if is_factor else name):
                # A layer is as it was for as long as one of its two factors is zero.
                zeros[layer].append(
                    bool(is_factor and "bias" not in part and not weights[key].any())
                )
        return [layer for layer, own in zeros.items() if not any(own)]

    if layers := adapter.remember(["tower layers", base.files.state()], changed):
        raise ModelError(
            f"The adapter {adapter} changes {layers[0]}, which is in the vision tower or its "
            f"projector. {_MERGE}"
        )


def with_adapter(base: Contract, adapter: Checkpoint, fetch: bool) -> Contract | None:
    """None if `fetch` is off, and the adapter's weights would have to be fetched."""
    weights = weights_digest(
        adapter,
        "adapter weights",
        None if fetch else lambda: [_WEIGHTS],
        lambda: digest_weights(adapter.tensors([_WEIGHTS])),
    )
    if weights is None:
        return None
    config = {
        name: sorted(value) if name in _SETS and isinstance(value, list) else value
        for name, value in adapter.json(ADAPTER_CONFIG).items()
        if name not in _BOOKKEEPING and value is not None
    }
    own = {"weights": weights.sha256, "config": digest_json(config)}
    places = {
        "model": adapter.files.location,
        "revision": adapter.files.revision,
        "base": base.details["model"],
        "base_revision": base.details["revision"],
    }
    identity = base.identity | {"adapter": own}
    return Contract(kind=base.kind, identity=identity, details=base.details | places)


def put_on(model: Any, adapter: Checkpoint) -> None:
    """It is not merged, since bfloat16 would round most of what it has learnt away."""
    require_library("peft", "0.22", f"Running the adapter {adapter}")
    from peft import PeftModel

    adapter.tensors([_WEIGHTS])
    folder = adapter.files.path(ADAPTER_CONFIG).parent
    try:
        PeftModel.from_pretrained(model, folder, torch_device="cpu", strict_adapter_check="error")
    except (RuntimeError, ValueError, TypeError) as error:
        raise ModelError(
            f"The adapter {adapter} does not fit its base model ({str(error)[:300]}). Check "
            f"base_model_name_or_path in its {ADAPTER_CONFIG}."
        ) from error
    adapter.files.require_unchanged()
