"""A cheaper way for a batch to leave a `DataLoader` worker."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch.utils.data import get_worker_info

Result = TypeVar("Result")

_INLINE_TYPES = (torch.int64, torch.int32, torch.bool)


def for_transfer(batch: dict[str, Any]) -> dict[str, Any]:
    """The trainer's process gets a plain dict of tensors either way."""
    return _Outgoing(batch) if get_worker_info() else batch


class _Outgoing(dict[str, Any]):
    """torch spends a shared-memory file and a socket handshake on each tensor that it sends.

    For ids and masks that costs more than their bytes, so they go inside the message as arrays.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        arrays = {
            name: value.numpy()
            for name, value in self.items()
            if type(value) is torch.Tensor and value.is_cpu and value.dtype in _INLINE_TYPES
        }
        return _arrive, ({**self, **arrays}, list(arrays))


def _arrive(batch: dict[str, Any], inline: list[str]) -> dict[str, Any]:
    return batch | {name: torch.from_numpy(batch[name]) for name in inline}


def empty_for_transfer(rows: int, like: np.ndarray) -> torch.Tensor:
    """In a worker it lies in shared memory, which torch would otherwise copy it to."""
    shape, dtype = (rows, *like.shape[1:]), torch.from_numpy(np.empty(0, like.dtype)).dtype
    if not (rows and get_worker_info()):
        return torch.empty(shape, dtype=dtype)
    storage = torch.UntypedStorage._new_shared(math.prod(shape) * like.itemsize)
    return torch.empty(0, dtype=dtype).set_(storage).view(shape)


def on_arrival(function: Callable[..., Result], *arguments: Any) -> Result:
    """Something that pickles to the function's result."""
    return cast(Result, _Deferred(function, arguments))


@dataclass(frozen=True)
class _Deferred:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def bits_for_transfer(tensor: torch.Tensor) -> Any:
    """Something that pickles to an equal tensor. Zeros and ones leave a worker eight to a byte."""
    is_bytes = tensor.dtype == torch.uint8 and tensor.is_cpu and tensor.numel()
    # The values are looked at now, since a collate_fn may have changed them.
    if get_worker_info() and is_bytes and tensor.numpy().max() <= 1:
        return on_arrival(_spread, torch.from_numpy(np.packbits(tensor.numpy())), tensor.shape)
    return tensor


def _spread(packed: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return torch.from_numpy(np.unpackbits(packed.numpy(), count=shape.numel())).view(shape)
