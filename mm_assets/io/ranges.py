"""A seekable file made of range reads.

fsspec's file and block cache would do, but a look at a known shard must not import fsspec, and
that cache keeps its blocks after `close`, until a garbage collection.
"""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

BLOCK_BYTES = 8 * 2**20
_BUFFER_BYTES = 2**16

# Parquet is read with a cursor in each column, and each cursor needs its block kept.
_BLOCKS_KEPT = 32


class RangeFile(io.RawIOBase):
    """`in_blocks` turns many small reads into few large ones, for a place where each costs."""

    def __init__(self, size: int, fetch: Callable[[int, int], bytes], *, in_blocks: bool) -> None:
        self._size = size
        self._fetch = fetch
        self._in_blocks = in_blocks
        self._block = lru_cache(_BLOCKS_KEPT)(lambda at: fetch(at, min(at + BLOCK_BYTES, size)))
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        end = self._size if size < 0 else min(start + size, self._size)
        if end <= start:
            return b""
        data = self._from_blocks(start, end) if self._in_blocks else self._fetch(start, end)
        self._position = end
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._block.cache_clear()
        super().close()

    def _from_blocks(self, start: int, end: int) -> bytes:
        return b"".join(
            memoryview(self._block(first))[max(start - first, 0) : end - first]
            for first in range(start - start % BLOCK_BYTES, end, BLOCK_BYTES)
        )


@contextmanager
def open_ranges(size: int, fetch: Callable[[int, int], bytes], *, in_blocks: bool) -> Iterator[Any]:
    """`in_blocks` turns many small reads into few large ones, for a place where each costs.

    fsspec keeps 32 blocks, which serves Parquet's cursor in each column.
    """
    from fsspec.spec import AbstractBufferedFile

    files = SimpleNamespace(cat_file=lambda _, start, end: fetch(start, min(end, size)))
    kind = "blockcache" if in_blocks else "none"
    raw = AbstractBufferedFile(files, "", block_size=BLOCK_BYTES, cache_type=kind, size=size)
    cache = raw.cache
    try:
        with io.BufferedReader(raw, _BUFFER_BYTES) as file:
            yield file
    finally:
        # The cache refers to itself, and would hold its blocks until a garbage collection.
        vars(cache).clear()
