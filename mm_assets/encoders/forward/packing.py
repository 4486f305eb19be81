"""The arguments with which a forward keeps apart the samples that share a row.

Whether a model then does keep them apart is for `packing_check` to find out.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mm_assets.errors import ModelError

_OF_TOKENS = ("input_ids", "type_ids")
"""How the names end of the arguments that have a value for each token."""


def packed_arguments(model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """A padded batch's arguments, turned into those of one row with no padding."""
    real = inputs["attention_mask"].bool()
    joined = {
        name: value[real][None] if name.endswith(_OF_TOKENS) else value
        for name, value in inputs.items()
        if name != "attention_mask"
    }
    return with_positions(model, joined | {"position_ids": (real.cumsum(dim=1) - 1)[real][None]})


def with_positions(model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """For arguments that have `position_ids`, which start again at 0 for each packed sample."""
    given, rope_index = inputs["position_ids"], getattr(model.base_model, "get_rope_index", None)
    if (lengths := packed_lengths(inputs)) is None:
        if rope_index and _has_grids(inputs) and given.ndim != 3:
            raise ModelError(
                "position_ids has no axes for height and width, so this model would read each "
                "image as a line of text. Pack with collate_packed, or leave position_ids out."
            )
        return dict(inputs)
    positions = places = given[0] if given.ndim == 3 else given
    if rope_index:
        positions = given if given.ndim == 3 else _with_axes(rope_index, inputs, lengths)
    bounds = torch.cat([lengths.new_zeros(1), lengths.cumsum(dim=0)]).int()
    # With a mask or a cache, transformers would not look for the samples' edges. Padding comes
    # last, so no sample sees it anyway.
    return {name: value for name, value in inputs.items() if name != "attention_mask"} | {
        "position_ids": positions,
        "use_cache": False,
        "seq_idx": torch.repeat_interleave(lengths).view_as(places).int(),
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), bounds),
        **dict.fromkeys(("max_length_q", "max_length_k"), int(lengths.max())),
    }


def packed_lengths(inputs: Mapping[str, Any]) -> Tensor | None:
    """Of each sample, row after row. None if the batch is not packed."""
    given, mask = inputs.get("position_ids"), inputs.get("attention_mask")
    if given is None or (given.ndim == 3 and len(given) != 4):  # The model's own three axes.
        return None
    starts = (given[0] if given.ndim == 3 else given) == 0
    if not starts[:, 0].all() or (mask is not None and (starts & mask.bool()).sum() <= len(starts)):
        return None
    firsts = starts.flatten().nonzero()[:, 0]
    return firsts.diff(append=firsts.new_tensor([starts.numel()]))


def _has_grids(inputs: Mapping[str, Any]) -> bool:
    return any(name.endswith("_grid_thw") for name in inputs)


def _with_axes(rope_index: Any, inputs: Mapping[str, Any], lengths: Tensor) -> Tensor:
    """(4, rows, tokens): the place in the sample, then the model's own axes for it alone."""
    places = inputs["position_ids"]
    if not _has_grids(inputs):
        return places.repeat(4, 1, 1)
    real = torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]
    padded = {
        name: value.new_zeros(real.shape).masked_scatter(real, value)
        if name.endswith(_OF_TOKENS)
        else value
        for name, value in inputs.items()
    } | {"attention_mask": real.long()}
    takes = inspect.signature(rope_index).parameters
    axes = rope_index(**{name: value for name, value in padded.items() if name in takes})[0]
    return torch.cat([places[None], axes[:, real].to(places).view(-1, *places.shape)])
