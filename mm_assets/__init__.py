"""Interleaved text-and-image data as a training cache that can prove where it came from."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mm_assets.errors import MMAssetsError
    from mm_assets.reader.batches import collate, unpack_codes
    from mm_assets.reader.cache import open_cache
    from mm_assets.reader.extras import TensorWithExtras
    from mm_assets.reader.packing import collate_packed
    from mm_assets.reader.sampling.resumable import ResumableLoader
    from mm_assets.reader.sampling.sampler import TokenBudgetSampler
    from mm_assets.training.bagel import BagelDataset
    from mm_assets.training.inputs import freeze_tower, model_inputs
    from mm_assets.training.naflex import ImageDataset
    from mm_assets.training.processor import match_processor
    from mm_assets.training.trainer.wrapper import with_cache
    from mm_assets.training.uniar import uniar_loss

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
    "match_processor",
    "model_inputs",
    "open_cache",
    "uniar_loss",
    "unpack_codes",
    "with_cache",
]

# Resolved on first use, because most of them import torch and the command line must not.
_HOMES = {
    "BagelDataset": "training.bagel",
    "ImageDataset": "training.naflex",
    "MMAssetsError": "errors",
    "ResumableLoader": "reader.sampling.resumable",
    "TensorWithExtras": "reader.extras",
    "TokenBudgetSampler": "reader.sampling.sampler",
    "collate": "reader.batches",
    "collate_packed": "reader.packing",
    "freeze_tower": "training.inputs",
    "match_processor": "training.processor",
    "model_inputs": "training.inputs",
    "open_cache": "reader.cache",
    "uniar_loss": "training.uniar",
    "unpack_codes": "reader.batches",
    "with_cache": "training.trainer.wrapper",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
