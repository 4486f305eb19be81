"""A padded batch's arguments, turned into those of one row with no padding."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch


def packed_arguments(model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Whether the model then keeps the samples apart is for the caller to find out."""
    real = inputs["attention_mask"].bool()
    lengths = real.sum(dim=1)
    positions = (real.cumsum(dim=1) - 1)[real][None]
    if rope_index := getattr(model.base_model, "get_rope_index", None):
        axes = positions.expand(3, -1)
        if "image_grid_thw" in inputs:
            takes = inspect.signature(rope_index).parameters
            axes = rope_index(**{n: value for n, value in inputs.items() if n in takes})[0][:, real]
        positions = torch.cat([positions, axes.to(positions)])[:, None]
    bounds = torch.cat([lengths.new_zeros(1), lengths.cumsum(dim=0)]).int()
    # With a mask or a cache, transformers would not look for the samples' edges.
    joined = {
        name: value[real][None] if name.endswith(("input_ids", "type_ids")) else value
        for name, value in inputs.items()
        if name != "attention_mask"
    }
    return joined | {
        "position_ids": positions,
        "use_cache": False,
        "seq_idx": torch.repeat_interleave(lengths)[None].int(),
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), bounds),
        **dict.fromkeys(("max_length_q", "max_length_k"), int(lengths.max())),
    }
