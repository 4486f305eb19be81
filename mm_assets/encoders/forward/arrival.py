"""Looks at what a model's forward hands to its language model, and stops there."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from mm_assets.encoders.forward.arguments import is_sharded
from mm_assets.encoders.forward.recipe import FEATURES
from mm_assets.encoders.transformers.features import as_output, as_rows, form_of
from mm_assets.errors import ModelError

_checked: WeakKeyDictionary[Any, dict[str, list[int]]] = WeakKeyDictionary()


class _Arrived(Exception):
    pass


def arriving(model: Any, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    """Each tensor that the language model is called with. Equal ones give an equal result."""
    found: dict[str, Tensor] = {}
    decoder = model.get_decoder()
    named = list(inspect.signature(decoder.forward).parameters)

    def stop(_: Any, positional: tuple, keywords: dict[str, Any]) -> None:
        for name, value in (*zip(named, positional, strict=False), *keywords.items()):
            # A forward passes on the arguments that it has no use for, and they go unread.
            if name in named or name not in inputs:
                found.update(_tensors(name, value))
        raise _Arrived

    with decoder.register_forward_pre_hook(stop, with_kwargs=True), suppress(_Arrived):
        model(**{**inputs, "use_cache": False})
    return found


def require_arrival(model: Any, inputs: Mapping[str, Any]) -> None:
    """Raises if the model would pass over the features in `inputs`. Each kind is tried once."""
    owners = (model, model.base_model)
    forwards = [id(vars(owner).get("forward", type(owner).forward)) for owner in owners]
    checked = _checked.setdefault(model, {})
    for kind in inputs.get(FEATURES, ()):
        if checked.get(kind) != forwards and not _arrives(model, inputs, kind):
            from transformers import __version__

            raise ModelError(
                f"{type(model).__name__} ignores {FEATURES} under transformers {__version__}, so "
                f"it would train without its {'pictures' if kind == 'image' else 'clips'}. Upgrade "
                "transformers, and use the model's own forward."
            )
        checked[kind] = forwards


def _arrives(model: Any, inputs: Mapping[str, Any], kind: str) -> bool:
    if is_sharded(model):  # A forward that one rank alone starts would wait for the others.
        return FEATURES in inspect.signature(model.base_model.forward).parameters
    output, tried = inputs[FEATURES][kind], []
    with torch.no_grad():
        for fill in (torch.zeros_like, torch.ones_like):
            rows = {name: fill(some) for name, some in as_rows(output).items()}
            features = {**inputs[FEATURES], kind: as_output(model, form_of(output), rows)}
            tried.append(arriving(model, {**inputs, FEATURES: features}).get("inputs_embeds"))
    return tried[0] is not None and not torch.equal(*tried)  # type: ignore[arg-type]


def _tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(f"{name}.{key}", item)
