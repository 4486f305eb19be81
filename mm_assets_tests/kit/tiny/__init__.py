"""Tiny random checkpoints of image-text model types, made with transformers alone."""

from copy import deepcopy
from pathlib import Path

from .recipes import RECIPES
from .templates import DATED_TEMPLATE, THINKING_TEMPLATE

__all__ = ["DATED_TEMPLATE", "MODEL_TYPES", "THINKING_TEMPLATE", "write_tiny"]

MODEL_TYPES = tuple(sorted(RECIPES))


def write_tiny(
    model_type: str, folder: Path, *, seed: int = 0, template: str | None = None
) -> Path:
    """Saves a model with its processor. `seed` changes all weights and nothing else."""
    import torch
    import transformers

    from .parts import build_config, build_processor

    if model_type not in RECIPES:
        raise ValueError(f"There is no recipe for a tiny {model_type}.")
    recipe = deepcopy(RECIPES[model_type])
    processor = build_processor(model_type, recipe, template)
    config = build_config(model_type, recipe, processor)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
        # Larger than the usual initial weights, under which a wrong input barely moves the loss.
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape)
            if parameter.ndim > 1:
                inputs = parameter.shape[-1] if ".experts." in name else parameter[0].numel()
                parameter.data = 1.5 * noise / inputs**0.5
            else:
                parameter.data = 0.1 * noise + (not name.endswith("bias"))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
