"""A cheaper way for a batch to leave a `DataLoader` worker."""

import os
from collections.abc import Callable, Sequence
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

    For ids and masks that costs more than their bytes, so they go inside the message, as narrow
    arrays.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        arrays = {
            name: (_narrowed(value.numpy()), value.numpy().dtype)
            for name, value in self.items()
            if type(value) is torch.Tensor and value.is_cpu and value.dtype in _INLINE_TYPES
        }
        return _arrive, ({**self, **arrays}, list(arrays))


def _narrowed(array: np.ndarray) -> np.ndarray:
    reach = max(int(array.max(initial=0)), -int(array.min(initial=0)))
    kinds = (kind for kind in (np.int8, np.int32) if reach <= np.iinfo(kind).max)
    return array.astype(next(kinds, array.dtype), copy=False)


def _arrive(batch: dict[str, Any], inline: list[str]) -> dict[str, Any]:
    for name in inline:
        array, dtype = batch[name]
        batch[name] = torch.from_numpy(array.astype(dtype, copy=False))
    return batch


def join_bytes(pieces: Sequence[np.ndarray], to_send: bool) -> torch.Tensor:
    """On Linux, a worker writes them to shared memory, which torch would otherwise copy them to.

    Unlike torch's own, that memory is not zeroed first, and /dev/shm does not limit it.
    """
    if not any(map(len, pieces)):
        return torch.empty(0, dtype=torch.uint8)  # An empty array has no strides to view by.
    if not (to_send and get_worker_info() and hasattr(os, "memfd_create")):
        return torch.from_numpy(np.concatenate(pieces))
    with open(os.memfd_create("mm-assets-batch"), "wb") as file:
        file.writelines(piece.data for piece in pieces)
        file.flush()
        storage = cast(Any, torch.UntypedStorage)._new_shared_fd_cpu(file.fileno(), file.tell())
    return torch.empty(0, dtype=torch.uint8).set_(storage)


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
