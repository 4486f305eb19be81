"""A cheaper way for a batch to leave a `DataLoader` worker."""

from typing import Any

import torch
from torch.utils.data import get_worker_info

_INLINE_TYPES = (torch.int64, torch.int32, torch.bool)


def for_transit(batch: dict[str, Any]) -> dict[str, Any]:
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
