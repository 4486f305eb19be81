"""Writes a large file past the page cache.

Through that cache, each byte needs a fresh page of memory, which takes more of the CPU than the
byte's hash does. Features are not read again by the build that writes them, and would only push
the source's pictures out of the cache.
"""

import errno
import fcntl
import io
import mmap
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

_DIRECT = getattr(os, "O_DIRECT", 0)
BLOCK_BYTES = 4 << 20


class DirectFile(io.FileIO):
    """A new file. It takes whole blocks directly where the file system allows, and must be flushed
    to the disk like any other."""

    def __init__(self, path: Path) -> None:
        # Direct writes need memory that starts at a page.
        pages = mmap.mmap(-1, BLOCK_BYTES, mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # Each write pins its pages, one by one.
            pages.madvise(mmap.MADV_HUGEPAGE)
        self._block, self._filled = np.frombuffer(pages, np.uint8), 0
        super().__init__(path, "wb")

    def write(self, data: Any, /) -> int:
        rest = np.frombuffer(data, np.uint8)  # NumPy copies without Python's lock.
        while len(rest):
            count = min(len(rest), BLOCK_BYTES - self._filled)
            self._block[self._filled : self._filled + count] = rest[:count]
            self._filled, rest = self._filled + count, rest[count:]
            if self._filled == BLOCK_BYTES:
                self._drain(_DIRECT)
        return len(data)

    def close(self) -> None:
        try:
            self._drain(0)
        finally:
            super().close()

    def _drain(self, flags: int) -> None:
        rest, self._filled = self._block[: self._filled].data, 0
        while rest:
            try:
                fcntl.fcntl(self, fcntl.F_SETFL, flags)
                rest = rest[os.write(self.fileno(), rest) :]
            except OSError as error:
                if not flags or error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                    raise
            flags = 0  # It was refused, or a short write has left the rest unaligned.
