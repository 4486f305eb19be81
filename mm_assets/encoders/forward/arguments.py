"""The arguments with which a model's forward takes features in place of pixels."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from mm_assets.encoders.forward.packing import with_positions
from mm_assets.encoders.forward.recipe import recipe_inputs
from mm_assets.encoders.interface import CODES, PICTURES, RECIPE, UNIAR
from mm_assets.encoders.uniar.inputs import uniar_inputs
from mm_assets.errors import ModelError
from mm_assets.store.upgrade.contracts import recipe_for

_TEXT_INPUTS = ("input_ids", "attention_mask", "labels", "position_ids")


def forward_arguments(
    model: Any, batch: Mapping[str, Any], codes: torch.Tensor, extras: Mapping[str, torch.Tensor]
) -> dict[str, Any]:
    def placed(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.as_subclass(torch.Tensor).to(model.device, non_blocking=True)

    tensors = {
        name: placed(batch[name])
        for name in (*_TEXT_INPUTS, "image_grid_thw")
        if batch.get(name) is not None
    }
    inputs: dict[str, Any] = {name: tensors[name] for name in _TEXT_INPUTS if name in tensors}
    if model.config.model_type == UNIAR and RECIPE not in batch:
        return inputs | uniar_inputs(model, tensors, placed(codes))
    model, rows = without_adapters(model), {**extras, CODES: placed(codes)}
    described = {RECIPE: recipe_of(model, batch), PICTURES: batch.get(PICTURES)}
    inputs |= recipe_inputs(model, tensors | described, rows)
    return with_positions(model, inputs) if "position_ids" in inputs else inputs


def recipe_of(model: Any, batch: Mapping[str, Any]) -> str:
    if recipe := batch.get(RECIPE) or recipe_for(model.config):
        return recipe
    raise ModelError(
        f"The batch is not from a cache for {model.config.model_type}, or has lost its "
        f"{RECIPE}. Use the model that the cache was built for, and keep all of a batch's keys."
    )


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


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """With no dropout, and no gradient checkpointing."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
