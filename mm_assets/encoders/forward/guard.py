"""Stops a forward that has image tokens and nothing to put in their place.

A stock model embeds them as it does words, and gives the loss of having seen no picture. `NoPixels`
stops a whole batch in any model, and `guard` stops any call of one model.
"""

import inspect
import json
from collections.abc import Mapping
from typing import Any, NoReturn

from mm_assets.encoders.forward.recipe import pad_ids
from mm_assets.encoders.interface import RECIPE
from mm_assets.errors import ModelError

_PICTURES = ("pixel_values", "mm_encoder_outputs", "online_rollout_codes", "inputs_embeds")
"""How the names start of the arguments that carry pictures."""
_REFUSAL = (
    "The model was given image tokens with neither features nor pixels, so it would not see the "
    "pictures. Call model(**model_inputs(model, batch, codes))."
)


class _NoPixelsError(ModelError, AttributeError):
    """Also an `AttributeError`, for code that asks each value of a batch whether it has `to`."""


class NoPixels(str):
    """A batch's `pixel_values`, which raises when a model uses it.

    It is a string, which loaders and trainers pass on as it is.
    """

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoPixelsError(_REFUSAL)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise ModelError(_REFUSAL)


NO_PIXELS = NoPixels("none: give the batch and its codes to model_inputs")


def guard(module: Any) -> None:
    if _require_pictures not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(_require_pictures, with_kwargs=True)


def _require_pictures(module: Any, arguments: tuple, named: dict[str, Any]) -> None:
    if arguments:
        named = dict(zip(_parameters(module.forward), arguments, strict=False)) | named
    ids = named.get("input_ids")
    if ids is None or any(name.startswith(_PICTURES) and _holds(named[name]) for name in named):
        return
    # A later step of generation has seen its pictures, and may have drawn an image token.
    if any(one.get_seq_length() > 0 for one in named.values() if hasattr(one, "get_seq_length")):
        return
    pads = [getattr(module.config, f"{kind}_token_id", None) for kind in ("image", "video")]
    own = pad_ids(json.loads(named[RECIPE])) if RECIPE in named else pads
    if not any(pad is not None and (ids == pad).any() for pad in own):
        return
    # A few models have a name of their own for pixels.
    tower = getattr(module, "get_image_features", None)
    if not (tower and _holds(named.get(_parameters(tower)[0]))):
        raise ModelError(_REFUSAL)


def _parameters(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


def _holds(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds, value.values()))
    return value is not None and not isinstance(value, NoPixels)
