"""A cheaper way for a batch to leave a `DataLoader` worker."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import get_worker_info

_INLINE_TYPES = (torch.int64, torch.int32, torch.bool)


def for_transfer(batch: dict[str, Any], unpack: Callable[[], Any], bits: bool) -> tuple[Any, Any]:
    """A batch and its codes. The trainer's process gets a plain dict in a tuple either way."""
    if not get_worker_info():
        return batch, unpack()
    pair = _Unpacking(_Outgoing(batch), unpack)
    return cast(tuple[Any, Any], pair if bits else tuple(pair))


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


def join_bytes(pieces: Sequence[memoryview], to_send: bool) -> torch.Tensor:
    """On Linux, a worker writes them to shared memory, which torch would otherwise copy them to.

    Unlike torch's own, that memory is not zeroed first, and /dev/shm does not limit it.
    """
    if not any(map(len, pieces)):
        return torch.empty(0, dtype=torch.uint8)  # An empty array has no strides to view by.
    if not (to_send and get_worker_info() and hasattr(os, "memfd_create")):
        joined, start = np.empty(sum(map(len, pieces)), np.uint8).data, 0
        for piece in pieces:
            joined[start : (start := start + len(piece))] = piece
        return torch.from_numpy(joined.obj)
    with open(os.memfd_create("mm-assets-batch"), "wb") as file:
        file.writelines(pieces)
        file.flush()
        storage = cast(Any, torch.UntypedStorage)._new_shared_fd_cpu(file.fileno(), file.tell())
    return torch.empty(0, dtype=torch.uint8).set_(storage)


@dataclass
class _Unpacking(Sequence[Any]):
    """A batch and its bits, which take eight times the bytes once `unpack` has made them.

    That happens when they are looked at, which need not be before they have left the worker.
    """

    batch: dict[str, Any]
    unpack: Callable[[], Any]

    @cached_property
    def _codes(self) -> Any:
        return self.unpack()

    def __len__(self) -> int:
        return 2

    def __getitem__(self, index: Any) -> Any:
        return (self.batch, self._codes)[index]

    def __reduce__(self) -> tuple[Any, ...]:
        codes = self._codes if "_codes" in vars(self) else _OnArrival(self.unpack)
        return tuple, ((self.batch, codes),)


@dataclass(frozen=True)
class _OnArrival:
    """Pickles to the function's result."""

    function: Callable[[], Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, ()


def bits_for_transfer(tensor: torch.Tensor) -> Any:
    """Something that pickles to an equal tensor. Zeros and ones leave a worker eight to a byte."""
    is_bytes = tensor.dtype == torch.uint8 and tensor.is_cpu and tensor.numel()
    # The values are looked at now, since a collate_fn may have changed them.
    if get_worker_info() and is_bytes and tensor.numpy().max() <= 1:
        packed = torch.from_numpy(np.packbits(tensor.numpy()))
        return _OnArrival(partial(_spread, packed, tensor.shape))
    return tensor


def _spread(packed: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return torch.from_numpy(np.unpackbits(packed.numpy(), count=shape.numel())).view(shape)
