"""Between a model's own output for pictures, and named tensors with a row for each position."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mm_assets.encoders.interface import CODES
from mm_assets.libraries import has_library

_DEEPSTACK = "deepstack_features"


def run_tower(model: Any, tensors: Mapping[str, Any]) -> Any:
    """`tensors` are the processor's, of which it takes what it names, as `generate` does."""
    owner = model.base_model if hasattr(model.base_model, "get_image_features") else model
    if (tower := getattr(owner, f"get_{modality(tensors)}_features", None)) is None:
        tower = owner.get_image_features
        tensors = {name.removesuffix("_videos"): value for name, value in tensors.items()}
    names = inspect.signature(tower).parameters
    arguments = {name: value for name, value in tensors.items() if name in names}
    return tower(**arguments, return_dict=True)


def modality(tensors: Mapping[str, Any]) -> str:
    """As which the model takes this output of its processor. Some pass frames off as pictures."""
    return "video" if any("pixel" in name and "video" in name for name in tensors) else "image"


def placed(tensors: Mapping[str, Any], device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    def place(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to(device, dtype if value.is_floating_point() else None)

    return {name: place(value) for name, value in tensors.items()}


def as_rows(output: Any) -> dict[str, Tensor]:
    levels = getattr(output, _DEEPSTACK, None) or ()
    named = {CODES: output.pooler_output, **{f"deepstack_{n}": x for n, x in enumerate(levels)}}
    return {
        name: torch.cat([piece.reshape(-1, piece.shape[-1]) for piece in _pieces(value)])
        for name, value in named.items()
    }


def form_of(output: Any) -> dict[str, Any]:
    """What `as_output` needs: some models want a list, and others one tensor."""

    def form(value: Any) -> list[Any]:
        return [not isinstance(value, Tensor), _pieces(value)[0].ndim]

    levels = getattr(output, _DEEPSTACK, None) or ()
    return {
        "class": type(output).__name__,
        "pooler": form(output.pooler_output),
        "levels": list(map(form, levels)),
    }


def as_output(model: Any, form: Mapping[str, Any], rows: Mapping[str, Tensor]) -> Any:
    from transformers.modeling_outputs import BaseModelOutputWithPooling, ModelOutput

    def shaped(tensor: Tensor, is_list: bool, rank: int) -> Any:
        tensor = tensor[(None,) * (rank - 2)]
        return [tensor] if is_list else tensor

    kind = getattr(sys.modules[type(model.base_model).__module__], form["class"], None)
    if not (isinstance(kind, type) and issubclass(kind, ModelOutput)):
        kind = BaseModelOutputWithPooling
    if model.config.model_type in ("idefics3", "smolvlm") and not has_library(
        "transformers", "5.21"
    ):
        return kind(pooler_output=rows[CODES][:, None])  # They took (tiles, positions, width).
    output = kind(pooler_output=shaped(rows[CODES], *form["pooler"]))
    if levels := [shaped(rows[f"deepstack_{n}"], *one) for n, one in enumerate(form["levels"])]:
        output[_DEEPSTACK] = levels
    return output


def _pieces(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else list(value)
