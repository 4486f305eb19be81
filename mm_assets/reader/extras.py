"""A tensor that carries named side tensors through code that knows only of the tensor."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from mm_assets.errors import SettingsError, StoreError
from mm_assets.reader.worker_transfer import bits_for_transfer

_MAIN = "tensor"
_EXTRA_PREFIX = "dto."

_COPIES = {Tensor.cpu, Tensor.clone, Tensor.detach, Tensor.pin_memory, torch.clone, torch.detach}
_FLOAT_CASTS = {Tensor.double, Tensor.float, Tensor.half, Tensor.bfloat16}
_MAIN_ONLY = {Tensor.contiguous, Tensor.long, Tensor.int, Tensor.byte, Tensor.bool}
_CATS = {torch.cat, torch.concat, torch.concatenate}


class TensorWithExtras(Tensor):
    """A tensor with `.extras`.

    Moves, copies, casts, and `torch.cat` or `torch.stack` along the first dimension keep them.
    Anything else, arithmetic and indexing included, gives a plain tensor.
    """

    extras: dict[str, Tensor]

    def __new__(cls, tensor: Tensor, extras: Mapping[str, Tensor] | None = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            self = tensor.as_subclass(cls)
        self.extras = dict(_extras_of(tensor) if extras is None else extras)
        return self

    @property
    def tensor(self) -> Tensor:
        """The same memory as a plain tensor."""
        with torch._C.DisableTorchFunctionSubclass():
            return self.as_subclass(Tensor)

    def get(self, name: str, default: Any = None) -> Any:
        return self.extras.get(name, default)

    def map(self, function: Callable[[Tensor], Tensor]) -> TensorWithExtras:
        """Applies `function` to the tensor and to each extra."""
        extras = {name: function(extra) for name, extra in self.extras.items()}
        return TensorWithExtras(function(self.tensor), extras)

    def __getattr__(self, name: str) -> Tensor:
        extras = self.__dict__.get("extras", {})
        if name not in extras:
            raise AttributeError(f"No attribute or extra {name!r}; the extras are {list(extras)}.")
        return extras[name]

    def __setattr__(self, name: str, value: Any) -> None:
        member = getattr(type(self), name, None)
        is_extra = isinstance(value, Tensor) or name in self.__dict__.get("extras", {})
        # `data`, `grad` and private names are torch's own.
        if not is_extra or name.startswith("_") or hasattr(member, "__set__"):
            super().__setattr__(name, value)
        elif not isinstance(value, Tensor):
            raise SettingsError(f"The extra {name!r} must be a tensor. To remove it, use del.")
        elif member is not None or name in self.__dict__:
            raise SettingsError(f"{name!r} is already an attribute. Set extras[{name!r}] instead.")
        else:
            self.extras[name] = value

    def __delattr__(self, name: str) -> None:
        if self.extras.pop(name, None) is None:
            super().__delattr__(name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # As plain tensors, which a DataLoader worker hands over in shared memory.
        return TensorWithExtras, (bits_for_transfer(self.tensor), self.extras)

    def __copy__(self) -> TensorWithExtras:
        return TensorWithExtras(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> TensorWithExtras:
        return self.map(lambda tensor: copy.deepcopy(tensor.detach(), memo))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TensorWithExtras({self.tensor!r}, extras={list(self.extras)})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            extras = _follow(func, args, kwargs, result)
        return result if extras is None else cls(result, extras)

    @staticmethod
    def cat(tensors: Sequence[Tensor]) -> TensorWithExtras:
        """Joins along the first dimension, with the extras that all of `tensors` have."""
        return TensorWithExtras(torch.cat(list(tensors)))

    @staticmethod
    def stack(tensors: Sequence[Tensor]) -> TensorWithExtras:
        """Stacks, with zeros in the place of an extra that one of `tensors` lacks."""
        return TensorWithExtras(torch.stack(list(tensors)))

    def save(self, path: str | Path) -> None:
        """Writes a safetensors file: the tensor as `tensor`, each extra as `dto.<name>`."""
        named = {_EXTRA_PREFIX + name: extra for name, extra in self.extras.items()}
        # Copied, because safetensors refuses tensors that share memory.
        save_file(
            {
                name: tensor.detach().clone(memory_format=torch.contiguous_format)
                for name, tensor in {_MAIN: self.tensor, **named}.items()
            },
            path,
        )

    @staticmethod
    def load(path: str | Path) -> Tensor:
        """Reads a file of one tensor and its extras. With no extras it is a plain tensor."""
        try:
            named = load_file(path)
        except (OSError, SafetensorError) as error:
            raise StoreError(f"{path} is not a readable safetensors file: {error}.") from error
        main = [name for name in named if not name.startswith(_EXTRA_PREFIX)]
        if len(main) != 1:
            raise StoreError(
                f"{path} must hold one tensor beside its {_EXTRA_PREFIX}* extras, but holds "
                f"{len(main)}. Read it with safetensors itself."
            )
        tensor = named.pop(main[0])
        extras = {name.removeprefix(_EXTRA_PREFIX): extra for name, extra in named.items()}
        return TensorWithExtras(tensor, extras) if extras else tensor


def _extras_of(tensor: Any) -> Mapping[str, Tensor]:
    return tensor.extras if isinstance(tensor, TensorWithExtras) else {}


def cat_extras(groups: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    shared = [name for name in groups[0] if all(name in group for group in groups)]
    return {name: torch.cat([torch.atleast_1d(g[name]) for g in groups]) for name in shared}


def _stack_extras(groups: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    stacked = {}
    for name, example in {name: extra for g in groups for name, extra in g.items()}.items():
        parts = [g[name] if name in g else torch.zeros_like(example) for g in groups]
        if any(part.shape != example.shape for part in parts):
            raise SettingsError(f"The extra {name!r} differs in shape between items. Use cat.")
        stacked[name] = torch.stack(parts)
    return stacked


def _follow(func: Any, args: Any, kwargs: Any, result: Any) -> Mapping[str, Tensor] | None:
    """The extras of `result`, or None if `func` does not keep them."""
    if func in _CATS or func is torch.stack:
        dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))
        if dim % result.ndim:
            return None
        groups = [_extras_of(tensor) for tensor in (args[0] if args else kwargs["tensors"])]
        return _stack_extras(groups) if func is torch.stack else cat_extras(groups)
    if not args or not isinstance(args[0], TensorWithExtras):
        return None
    extras = args[0].extras
    if func in _MAIN_ONLY:
        return extras
    if func in _COPIES:
        return {name: func(extra) for name, extra in extras.items()}
    if func in _FLOAT_CASTS or func in (Tensor.to, Tensor.cuda, Tensor.type_as):
        options = {name: value for name, value in kwargs.items() if name != "memory_format"}
        moving = {name: kwargs[name] for name in ("non_blocking", "copy") if name in kwargs}
        # Only from one floating type to another: any other cast would ruin ids or probabilities.
        return {
            name: func(extra, *args[1:], **options)
            if extra.is_floating_point() and result.is_floating_point()
            else extra.to(result.device, **moving)
            for name, extra in extras.items()
        }
    return None
