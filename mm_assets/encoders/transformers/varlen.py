"""One attention kernel for all the pictures and windows of a batch, in towers such as Qwen's.

Without FlashAttention, transformers calls attention once for each window of each picture in each
block, which leaves a GPU waiting for Python. PyTorch has a kernel that takes them all.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from mm_assets.encoders.qwen.tower.attention import varlen

_NAME = "mm_assets_flash"
"""A model hands over a whole batch and its bounds only to an attention with "flash" in its name."""
_UNHANDLED = ("is_causal", "sliding_window", "softcap", "s_aux")


def attention_layers(blocks: Sequence[nn.Module]) -> list[Any]:
    """Those that are given the bounds of each picture or window."""
    return [
        part
        for block in blocks
        for part in block.modules()
        if part is not block
        and "cu_seqlens" in inspect.signature(part.forward).parameters
        and getattr(getattr(part, "config", None), "_attn_implementation", None) == "sdpa"
    ]


def use_varlen(layers: Sequence[Any], agrees: Callable[[], bool]) -> bool:
    """Leaves the layers as they were, unless the tower then `agrees` with what it gave before."""
    AttentionInterface.register(_NAME, _attend)
    before = [layer.config for layer in layers]
    for layer in layers:
        # A copy, so that the rest of the tower makes its masks as before.
        layer.config = copy.copy(layer.config)
        layer.config._attn_implementation_internal = _NAME
    if agrees():
        return True
    for layer, config in zip(layers, before, strict=True):
        layer.config = config
    return False


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **named: Any
) -> tuple[Tensor, None]:
    """Takes (1, heads, patches, head size), and gives (1, patches, heads, head size)."""
    if (bounds := named.get("cu_seq_lens_q")) is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **named)
    if attention_mask is not None or any(
        named.get(name) not in (None, False) for name in _UNHANDLED
    ):
        raise NotImplementedError("attention that is not over all of each picture or window")
    queries, keys, values = (one[0].transpose(0, 1) for one in (query, key, value))
    scale = named.get("scaling") or query.shape[-1] ** -0.5
    mixed = varlen(queries, keys, values, bounds.int(), int(named["max_length_q"]), scale)
    return mixed[None], None
