"""Interleaved text-and-image data as a training cache that can prove where it came from."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mm_assets.errors import MMAssetsError
    from mm_assets.loader.bagel import BagelDataset
    from mm_assets.loader.batches import collate, unpack_codes
    from mm_assets.loader.cache import open_cache
    from mm_assets.loader.extras import TensorWithExtras
    from mm_assets.loader.naflex import ImageDataset
    from mm_assets.loader.packing import collate_packed
    from mm_assets.loader.resumable import ResumableLoader
    from mm_assets.loader.sampler import TokenBudgetSampler
    from mm_assets.models.inputs import freeze_tower, model_inputs

__all__ = [
    "BagelDataset",
    "ImageDataset",
    "MMAssetsError",
    "ResumableLoader",
    "TensorWithExtras",
    "TokenBudgetSampler",
    "collate",
    "collate_packed",
    "freeze_tower",
    "model_inputs",
    "open_cache",
    "unpack_codes",
]

# Resolved on first use, because most of them import torch and the command line must not.
_HOMES = {
    "BagelDataset": "loader.bagel",
    "ImageDataset": "loader.naflex",
    "MMAssetsError": "errors",
    "ResumableLoader": "loader.resumable",
    "TensorWithExtras": "loader.extras",
    "TokenBudgetSampler": "loader.sampler",
    "collate": "loader.batches",
    "collate_packed": "loader.packing",
    "freeze_tower": "models.inputs",
    "model_inputs": "models.inputs",
    "open_cache": "loader.cache",
    "unpack_codes": "loader.batches",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
