"""The arguments with which a model's forward takes features in place of pixels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mm_assets.encoders.interface import CODES, PICTURES, RECIPE
from mm_assets.encoders.registry import SPECIAL
from mm_assets.errors import ModelError

if TYPE_CHECKING:
    import torch

_TEXT_INPUTS = ("input_ids", "attention_mask", "labels", "position_ids")
_FLASH_TENSORS = ("cu_seq_lens_q", "cu_seq_lens_k")
_FLASH_LENGTHS = ("max_length_q", "max_length_k")


def forward_arguments(
    model: Any, batch: Mapping[str, Any], codes: torch.Tensor, extras: Mapping[str, torch.Tensor]
) -> dict[str, Any]:
    import torch

    from mm_assets.encoders.forward.recipe import recipe_inputs, require_pads

    def placed(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.as_subclass(torch.Tensor).to(model.device, non_blocking=True)

    tensors = {
        name: placed(batch[name])
        for name in (*_TEXT_INPUTS, "image_grid_thw")
        if batch.get(name) is not None
    }
    inputs: dict[str, Any] = {name: tensors[name] for name in _TEXT_INPUTS if name in tensors}
    if RECIPE in batch:
        described = {name: batch[name] for name in (RECIPE, PICTURES) if name in batch}
        rows = {**extras, CODES: placed(codes)}
        return inputs | recipe_inputs(without_adapters(model), tensors | described, rows)
    family = SPECIAL.get(model.config.model_type)
    if family is None:
        raise ModelError(
            f"The batch is not from a cache for {model.config.model_type}, or has lost its "
            f"{RECIPE}. Use the model that the cache was built for, and keep all of a batch's keys."
        )
    pads = require_pads(batch["input_ids"], model.config.image_token_id, codes)
    if "position_ids" in inputs:
        if not family.in_transformers:
            raise ModelError(
                f"{family.title}'s forward works out its own positions and mask, so packed "
                "samples would see each other. Use collate."
            )
        # transformers keeps packed samples from seeing each other only if it is given neither a
        # padding mask nor a cache. Padding comes last, so no sample sees it anyway.
        inputs.pop("attention_mask", None)
        inputs["use_cache"] = False
        inputs |= {name: placed(batch[name]) for name in _FLASH_TENSORS if name in batch}
        inputs |= {name: batch[name] for name in _FLASH_LENGTHS if name in batch}
    if not pads:
        return inputs
    return inputs | family.model_inputs(model, tensors, placed(codes), extras)


def unwrapped(model: Any) -> Any:
    """The transformers model inside `torch.compile` or `DistributedDataParallel`."""
    while (inner := getattr(model, "_orig_mod", getattr(model, "module", None))) is not None:
        model = inner
    return model


def without_adapters(model: Any) -> Any:
    """An adapter library's wrapper hides the names of the weights."""
    base_model = getattr(model, "get_base_model", None)
    return base_model() if callable(base_model) else model


def is_sharded(model: Any) -> bool:
    """By FSDP, tensor parallelism or DeepSpeed."""
    marks = ("placements", "ds_id", "_fsdp_flattened", "_is_flat_param")
    return any(hasattr(weight, mark) for weight in model.parameters() for mark in marks)
