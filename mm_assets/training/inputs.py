"""Handing a batch from the cache to a model in place of pixels."""

import json
import warnings
from collections.abc import Mapping
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch

from mm_assets.encoders.forward.arguments import (
    forward_arguments,
    is_sharded,
    unwrapped,
    without_adapters,
)
from mm_assets.encoders.forward.arrival import require_arrival
from mm_assets.encoders.forward.floor import require_transformers
from mm_assets.encoders.forward.guard import guard
from mm_assets.encoders.forward.packing_check import require_packed_batch
from mm_assets.encoders.forward.recipe import FEATURES
from mm_assets.encoders.interface import ENCODERS, UNIAR
from mm_assets.encoders.transformers.parts import tower_weights
from mm_assets.errors import ModelError
from mm_assets.store.contract import Contract

_UNNAMED = (
    f"The batch has lost its {ENCODERS}, so the model's tower was not compared with the cache's. "
    "Keep all of a batch's keys; model_inputs moves the tensors to the model's device."
)
_compared: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()


def model_inputs(model: Any, batch: Mapping[str, Any], codes: torch.Tensor) -> dict[str, Any]:
    """The keyword arguments of `model`'s forward, on its device, for what `collate` returned."""
    require_unpacked(batch, codes)
    model = unwrapped(model)
    require_transformers(model.config.model_type, f"Giving {model.config.model_type} features")
    inner = without_adapters(model)
    for contract in batch.get(ENCODERS, ()):
        if contract not in _compared.setdefault(inner, set()):
            _require_fit(inner, Contract.model_validate_json(contract))
            _compared[inner].add(contract)
    inputs = forward_arguments(model, batch, codes, getattr(codes, "extras", {}))
    if ENCODERS not in batch:
        warnings.warn(_UNNAMED, stacklevel=2)
    if FEATURES in inputs:
        require_arrival(inner, inputs)
    require_packed_batch(model, batch, inputs)
    return inputs


def _require_fit(model: Any, encoder: Contract) -> None:
    from mm_assets.encoders.verify import UNCOMPARED, tower_mismatches

    found = list(tower_mismatches(encoder, model))
    if any(not line.startswith(UNCOMPARED) for line in found):
        heading = f"These features were made for {encoder.details['model']}:"
        way_out = "Use the model that the cache was built for, or build a cache for this one."
        raise ModelError("\n".join([heading, *found, way_out]))
    for line in found:
        warnings.warn(line, stacklevel=3)
    projectors = json.loads(encoder.details.get("recipe", "{}")).get("projectors", {})
    if any(is_sharded(model.get_submodule(name)) for name in projectors.values()):
        raise ModelError(
            'With cut = "tower", a sharded projector must run inside the model\'s forward. Train '
            "through with_cache."
        )


def require_unpacked(batch: Mapping[str, Any], codes: torch.Tensor) -> None:
    still_bytes = codes.dtype == torch.uint8 and codes.ndim == 2
    if still_bytes or codes.shape[1:] != tuple(batch.get("visual_codes_shape", codes.shape))[1:]:
        raise ModelError(
            "These codes are still packed. Pass unpack_codes(codes, batch), or collate without "
            "unpack=False."
        )


def freeze_tower(model: Any, cut: Literal["projector", "tower"] = "projector") -> None:
    """Freezes the weights that the codes stand in for. Call it before wrapping `model`.

    They never get a gradient, and `DistributedDataParallel` would wait for one. `cut` is the
    cache's setting. From then on, a forward with image tokens and no pictures raises.
    """
    guard(unwrapped(model))
    guard(model := without_adapters(unwrapped(model)))
    if model.config.model_type != UNIAR:
        guard(model.base_model)  # PEFT calls the model's forward, and so passes its hooks by.
    for weight in tower_weights(model, cut).values():
        weight.requires_grad_(False)
