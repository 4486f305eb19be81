"""Handing a batch from the cache to a model in place of pixels."""

from collections.abc import Mapping
from typing import Any, Literal

import torch

from mm_assets.encoders.forward.arguments import forward_arguments, unwrapped, without_adapters
from mm_assets.encoders.registry import SPECIAL
from mm_assets.errors import ModelError
from mm_assets.libraries import require_library


def model_inputs(model: Any, batch: Mapping[str, Any], codes: torch.Tensor) -> dict[str, Any]:
    """The keyword arguments of `model`'s forward, on its device, for what `collate` returned."""
    from mm_assets.encoders.forward.arrival import FEATURES, require_arrival

    require_unpacked(batch, codes)
    model = unwrapped(model)
    if model.config.model_type != "uniar":
        require_library("transformers", "5.0", "Giving a model cached features")
    inputs = forward_arguments(model, batch, codes, getattr(codes, "extras", {}))
    if FEATURES in inputs:
        require_arrival(without_adapters(model), inputs)
    return inputs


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
    cache's setting.
    """
    model = without_adapters(unwrapped(model))
    family = SPECIAL.get(model.config.model_type)
    if family is None or family.in_transformers:
        from mm_assets.encoders.transformers.parts import tower_weights

        for weight in tower_weights(model, cut).values():
            weight.requires_grad_(False)
        return
    tower = family.tower_of(model.config.to_dict())
    for name in tower.shapes:
        # The whole layer, with any adapter on it.
        model.get_submodule((tower.prefix + name).rpartition(".")[0]).requires_grad_(False)
