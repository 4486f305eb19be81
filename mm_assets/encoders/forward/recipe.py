"""The arguments with which any model takes features, by the recipe that its cache holds."""

import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mm_assets.encoders.interface import CODES, PICTURES, RECIPE
from mm_assets.encoders.transformers.features import as_output
from mm_assets.encoders.transformers.projector import project
from mm_assets.errors import ModelError

FEATURES = "mm_encoder_outputs"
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
    if "video" in recipe and not batch.get(PICTURES):
        pad = recipe["video"]["pad"]
        if pad != recipe["pad"] and (batch["input_ids"] == pad).any():
            raise ModelError(
                f"The batch has clips, and has lost its {PICTURES}. Keep all of a batch's keys."
            )
    rows = {name: rows[name] for name in recipe["outputs"] if name in rows}
    if "projectors" in recipe and len(rows[CODES]):
        rows = project(model, recipe["projectors"], rows, media_of(batch))
        if model.training and torch.is_grad_enabled() and not rows[CODES].requires_grad:
            warnings.warn(_FROZEN, stacklevel=4)
    return feature_inputs(model, recipe, batch, rows)


def feature_inputs(
    model: Any, recipe: Mapping[str, Any], batch: Mapping[str, Any], rows: Mapping[str, Tensor]
) -> dict[str, Any]:
    """`rows` have been through the projector. Pictures' and clips' are in the order of the pads."""
    ids, inputs = batch["input_ids"], dict[str, Any]()
    for name, types in recipe["token_types"].items():
        inputs[name] = torch.zeros_like(ids)
        for id_, value in types:
            inputs[name].masked_fill_(ids == id_, value)
    pads = pad_mask(ids, recipe)
    if not require_pads(pads, rows[CODES]):
        return inputs
    # Not by name: DeepSpeed would gather the weight, and wait for ranks with no picture.
    dtype = next(model.get_input_embeddings().parameters()).dtype
    rows = {name: some.to(ids.device, dtype) for name, some in rows.items()}
    features = inputs[FEATURES] = {}
    media = media_of(batch)
    if clips := [one for one in media if one.get("kind") == "video"]:
        video = recipe["video"]
        of_clips = _of_clips(media).to(ids.device)
        require_pads(pads, of_clips)
        # Some models give frames the pictures' pad, and tell the two apart by type alone.
        for name, value in video.get("pad_types", {}).items():
            inputs[name].masked_fill_(pads.masked_scatter(pads, of_clips), value)
        for name in video["arguments"]:
            inputs[name] = torch.cat([_tensor(**one["inputs"][name]) for one in clips]).to(
                ids.device
            )
        if video["key"] != "image":
            own = {name: some[of_clips] for name, some in rows.items()}
            rows = {name: some[~of_clips] for name, some in rows.items()}
            features[video["key"]] = as_output(model, video["form"], own)
    if len(rows[CODES]):
        features["image"] = as_output(model, recipe["form"], rows)
    if recipe["grid"] and len(batch["image_grid_thw"]):
        inputs["image_grid_thw"] = batch["image_grid_thw"]
    return inputs


def feature_owners(recipe_text: str, batch: Mapping[str, Any]) -> dict[str, Tensor]:
    """For each kind under `FEATURES`, the row of the batch that each of its positions is in."""
    recipe, media = json.loads(recipe_text), media_of(batch)
    owners = pad_mask(batch["input_ids"].cpu(), recipe).nonzero()[:, 0]
    if not media or (key := recipe.get("video", {}).get("key", "image")) == "image":
        return {"image": owners}
    of_clips = _of_clips(media)
    return {"image": owners[~of_clips], key: owners[of_clips]}


def _of_clips(media: Sequence[Mapping[str, Any]]) -> Tensor:
    """(positions,)"""
    return torch.cat([torch.full((one["positions"],), one.get("kind") == "video") for one in media])


def media_of(batch: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each picture and clip in order, if the batch has a clip or its cut is "tower"."""
    return json.loads(batch.get(PICTURES) or "[]")


def pad_ids(recipe: Mapping[str, Any]) -> list[int]:
    return [one["pad"] for one in (recipe, recipe.get("video")) if one]


def pad_mask(ids: Tensor, recipe: Mapping[str, Any]) -> Tensor:
    return torch.isin(ids, ids.new_tensor(pad_ids(recipe)))


def require_pads(pads: Tensor, codes: Tensor) -> int:
    """`pads` is a mask."""
    if (count := int(pads.sum())) != len(codes):
        raise ModelError(
            f"The batch has {count} of this model's image tokens, and codes for {len(codes)}. Use "
            "the model that the cache was built for, collate all rows, and do not truncate."
        )
    return count


def _tensor(dtype: str, values: Any) -> Tensor:
    return torch.tensor(values, dtype=getattr(torch, dtype))
