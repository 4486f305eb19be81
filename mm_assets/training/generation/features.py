"""Has `model.generate` take cached features where it takes pixels."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from mm_assets.encoders.forward.arguments import recipe_of, unwrapped, without_adapters
from mm_assets.encoders.forward.recipe import feature_owners
from mm_assets.encoders.transformers.features import as_output, as_rows, form_of
from mm_assets.training.inputs import model_inputs


def generate_ids(model: Any, batch: Mapping[str, Any], codes: Tensor, **options: Any) -> Any:
    """What `model.generate` returns for a batch of prompts that is padded on the left."""
    return _generate(unwrapped(model).generate, model, batch, codes, options)


@contextmanager
def generating_from_features(model: Any) -> Iterator[None]:
    """For a trainer that calls `model.generate` itself, with `CachedFeatures` as `pixel_values`."""
    stock = unwrapped(model).generate

    def generate(input_ids: Tensor, attention_mask: Tensor, **options: Any) -> Any:
        text = {"input_ids": input_ids, "attention_mask": attention_mask}
        features = options.pop("pixel_values")
        return _generate(stock, model, features.batch | text, features.codes, options)

    with _replaced(unwrapped(model), "generate", generate):
        yield


@torch.no_grad()
def _generate(
    stock: Callable[..., Any],
    model: Any,
    batch: Mapping[str, Any],
    codes: Tensor,
    options: Mapping[str, Any],
) -> Any:
    inner = without_adapters(unwrapped(model))
    inputs = model_inputs(model, batch, codes)
    inputs.pop("labels", None)

    def expand(_: Any, features: Mapping[str, Any], expand_size: int = 1, **__: Any) -> Any:
        owners = feature_owners(recipe_of(inner, batch), batch) if features else {}
        return {
            kind: _repeated(inner, output, owners[kind], expand_size)
            for kind, output in features.items()
        }

    # For beams, transformers repeats the features image by image, and ours come in one piece.
    with _replaced(inner, "_expand_multimodal_outputs", expand):
        return stock(**inputs, **options)


def _repeated(model: Any, output: Any, owners: Tensor, times: int) -> Any:
    """Each prompt's features that many times, before the next prompt's."""
    of_prompts = torch.arange(len(owners)).split(owners.bincount().tolist())
    order = torch.cat([own.repeat(times) for own in of_prompts])
    rows = {name: some[order] for name, some in as_rows(output).items()}
    return as_output(model, form_of(output), rows)


@contextmanager
def _replaced(model: Any, name: str, method: Callable[..., Any]) -> Iterator[None]:
    before = vars(model).get(name)  # FSDP, too, puts its own `generate` on a model.
    vars(model)[name] = method
    try:
        yield
    finally:
        del vars(model)[name]
        if before:
            vars(model)[name] = before
