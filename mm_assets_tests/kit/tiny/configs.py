"""Shrinks a default config by the names of its fields."""

import re

LAYERS = 3
_DEPTH = "num_hidden_layers|depth|num_layers|n_layers"
# The first pattern that matches a field's whole name gives its value: in text, and elsewhere.
_SIZES = {
    _DEPTH: (LAYERS, LAYERS),
    "(out|text|projector)_hidden_size|adapter_out_dim": (64, 64),
    "hidden_size|(.*_)?embed_dim|projection_(hidden_)?dim|d_model": (64, 32),
    ".*intermediate_size.*|(mlp|.*ffn|share_expert)_dim|moe_hidden_size": (48, 48),
    "(encoder|vision|downsample|projection)_hidden_size|(output|latent|base)_channels": (32, 32),
    "(swa_)?num_(attention_|sliding_)?heads|linear_num_(value_)?heads|.*attention_heads": (4, 2),
    "(swa_)?num_key_value_heads|linear_num_key_heads|index(er)?_n_heads": (2, 2),
    "(qk_rope|qk_nope)_head_dim|rotary_dim": (8, 8),
    ".*head_dim|query_pre_attn_scalar|.*_rank|hc_lowrank|hidden_size_per_layer_input": (16, 16),
    "(moe_)?num_(local_)?experts|n_routed_experts": (4, 4),
    "num_experts_per_tok|moe_topk|moe_k": (2, 2),
    "n_group|topk_group|first_k_dense_replace|num_res_blocks|encoder_layers": (1, 1),
    "num_position_embeddings|num_patches|position_embedding_size": (64, 64),
    "codebook_size|num_embeddings|vocab_size.*": (64, 64),
    "pos_emb_(height|width)|posemb_grid_size": (8, 8),
}
_LISTS = {
    "channel_multiplier": [1, 1],
    "downsample_channels": [32, 32],
    "deepstack_visual_indexes": [0, 1],
    "fullatt_block_indexes": [1],
    "global_attn_indexes": [1],
}


def shrink(config: dict, *, text: bool = True) -> dict:
    depth = next((config[name] for name in _DEPTH.split("|") if config.get(name)), None)
    small = {name: value for name, value in config.items() if name != "per_layer_config"}
    for name, value in small.items():
        sizes = next((v for pattern, v in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, dict) and name.endswith("config"):
            small[name] = shrink(value, text=text and name == "text_config")
        elif sizes and type(value) is int and value > 0:
            small[name] = sizes[not text]
        elif name in _LISTS:
            small[name] = list(_LISTS[name])
        elif isinstance(value, list | tuple) and len(value) == depth:
            # One layer of each kind.
            kinds = [kind for at, kind in enumerate(value) if kind not in value[:at]]
            small[name] = (kinds[:1] * LAYERS + kinds)[-LAYERS:]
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
