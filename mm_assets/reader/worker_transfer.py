"""A cheaper way for a batch to leave a `DataLoader` worker."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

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


def bits_for_transfer(tensor: torch.Tensor) -> Any:
    """Something that pickles to an equal tensor. Zeros and ones leave a worker eight to a byte."""
    is_bytes = tensor.dtype == torch.uint8 and tensor.is_cpu and tensor.numel()
    # The values are looked at now, since a collate_fn may have changed them.
    if get_worker_info() and is_bytes and tensor.numpy().max() <= 1:
        return _Bits(tensor)
    return tensor


class _Bits:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._packed, self._shape = np.packbits(tensor.numpy()), tensor.shape

    def __reduce__(self) -> tuple[Any, ...]:
        return _spread, (torch.from_numpy(self._packed), self._shape)


def _spread(packed: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return torch.from_numpy(np.unpackbits(packed.numpy(), count=shape.numel())).view(shape)
