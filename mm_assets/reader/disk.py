"""Asks the disk for mapped bytes ahead of their use, for as long as it has anything to do."""

import ctypes
import mmap
import resource
from collections.abc import Iterable

import numpy as np

_LOOK_EVERY, _QUIET_SAMPLES = 16, 256

# Not `mmap.madvise`, which holds up a trainer's other threads while the disk's queue is full.
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def address_of(memory: memoryview) -> int:
    return np.frombuffer(memory, np.uint8).ctypes.data


def ask_for(spans: Iterable[tuple[int, int]]) -> None:
    """Each is two addresses in a map. Neighbours join into one request, and none is awaited."""
    starts: dict[int, int] = {}
    for start, stop in spans:
        if start < stop:
            starts[stop] = starts.pop(start, start)
    for stop, start in starts.items():
        page = start - start % mmap.PAGESIZE
        _madvise(page, stop - page, mmap.MADV_WILLNEED)


class DiskUse:
    """Asking for what is in the page cache already would cost a tenth of the reader's time."""

    def __init__(self) -> None:
        self.is_recent = True
        """Whether this process has read from a disk over its last samples."""
        self._reads = self._quiet = 0

    def count_sample(self) -> None:
        self._quiet += 1
        if not self._quiet % _LOOK_EVERY:
            usage = resource.getrusage(resource.RUSAGE_SELF)
            if (reads := usage.ru_inblock + usage.ru_majflt) != self._reads:
                self._reads, self._quiet = reads, 0
            self.is_recent = self._quiet < _QUIET_SAMPLES
