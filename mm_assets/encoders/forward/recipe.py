"""The arguments with which any model takes features, by the recipe that its cache holds."""

import json
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mm_assets.encoders.interface import CODES, PICTURES, RECIPE
from mm_assets.encoders.transformers.features import as_output
from mm_assets.encoders.transformers.projector import project
from mm_assets.errors import ModelError

_FROZEN = (
    'The cache has cut = "tower" so that the projector can be trained, and it is frozen. Use '
    'freeze_tower(model, cut="tower"), or with PEFT name the projector in modules_to_save.'
)


def recipe_inputs(
    model: Any, batch: Mapping[str, Any], rows: Mapping[str, Tensor]
) -> dict[str, Any]:
    """The tensors of `batch` are on the model's device."""
    recipe = json.loads(batch[RECIPE])
    if model.config.model_type != recipe["model_type"]:
        raise ModelError(
            f"The cache is for a model of type {recipe['model_type']}, and this one is "
            f"{model.config.model_type}. Use the model that the cache was built for."
        )
    if missing := [name for name in recipe["outputs"] if name not in rows and len(rows[CODES])]:
        raise ModelError(
            f"The codes lack the extras {', '.join(missing)}, without which the model reads "
            "images badly. Pass the codes just as collate returned them."
        )
    rows = {name: rows[name] for name in recipe["outputs"] if name in rows}
    if "projectors" in recipe and len(rows[CODES]):
        rows = project(model, recipe["projectors"], rows, json.loads(batch[PICTURES]))
        if model.training and torch.is_grad_enabled() and not rows[CODES].requires_grad:
            warnings.warn(_FROZEN, stacklevel=4)
    return feature_inputs(model, recipe, batch, rows)


def feature_inputs(
    model: Any, recipe: Mapping[str, Any], batch: Mapping[str, Any], rows: Mapping[str, Tensor]
) -> dict[str, Any]:
    """`rows` have been through the projector."""
    ids, inputs = batch["input_ids"], dict[str, Any]()
    for name, types in recipe["token_types"].items():
        inputs[name] = torch.zeros_like(ids)
        for id_, value in types:
            inputs[name].masked_fill_(ids == id_, value)
    if require_pads(ids, recipe["pad"], rows[CODES]):
        # Not by name: DeepSpeed would gather the weight, and wait for ranks with no picture.
        dtype = next(model.get_input_embeddings().parameters()).dtype
        rows = {name: some.to(ids.device, dtype) for name, some in rows.items()}
        inputs["mm_encoder_outputs"] = {"image": as_output(model, recipe["form"], rows)}
        if recipe["grid"]:
            inputs["image_grid_thw"] = batch["image_grid_thw"]
    return inputs


def require_pads(ids: Tensor, pad: int, codes: Tensor) -> int:
    pads = int((ids == pad).sum())
    if pads != len(codes):
        raise ModelError(
            f"The batch has {pads} of this model's image tokens, and codes for {len(codes)}. Use "
            "the model that the cache was built for, collate all rows, and do not truncate."
        )
    return pads
