"""Shrinks a default config by the names of its fields."""

import re

LAYERS = 3
_DEPTH = "num_hidden_layers|depth|num_layers"
# The first pattern that matches a field's whole name gives its value: in text, and elsewhere.
_SIZES = {
    _DEPTH: (LAYERS, LAYERS),
    "(out|text|projector)_hidden_size": (64, 64),
    "hidden_size|embed_dim": (64, 32),
    ".*intermediate_size": (48, 48),
    "num_(attention_)?heads|linear_num_value_heads": (4, 2),
    "num_key_value_heads|linear_num_key_heads": (2, 2),
    "(linear_key_|linear_value_)?head_dim|query_pre_attn_scalar": (16, 16),
    "num_(local_)?experts|n_routed_experts": (4, 4),
    "num_experts_per_tok": (2, 2),
    "num_position_embeddings|num_patches": (64, 64),
}


def shrink(config: dict, *, text: bool = True) -> dict:
    depth = next((config[name] for name in _DEPTH.split("|") if config.get(name)), None)
    small = dict(config)
    for name, value in config.items():
        sizes = next((v for pattern, v in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, dict) and name.endswith("config"):
            small[name] = shrink(value, text=text and name == "text_config")
        elif sizes and type(value) is int and value > 0:
            small[name] = sizes[not text]
        elif isinstance(value, list | tuple) and len(value) == depth:
            kinds = [kind for at, kind in enumerate(value) if kind not in value[:at]]
            small[name] = (kinds[:1] * LAYERS + kinds[-LAYERS:])[-LAYERS:]
        elif name == "image_size" and type(patch := config.get("patch_size")) is type(value):
            small[name] = 4 * patch if isinstance(patch, int) else [4 * side for side in patch]
    return small


def merge(config: dict, changes: dict) -> dict:
    merged = dict(config)
    for name, value in changes.items():
        nested = isinstance(value, dict) and isinstance(config.get(name), dict)
        merged[name] = merge(config[name], value) if nested else value
    return merged


def set_ids(config: dict, find) -> None:
    """Gives each field such as `image_token_id` the id that `find("image_token")` returns."""
    for name, value in config.items():
        if isinstance(value, dict) and name.endswith("config"):
            set_ids(value, find)
        elif match := re.fullmatch("_?(.*_token)_(id|index)", name):
            config[name] = find(match[1])
