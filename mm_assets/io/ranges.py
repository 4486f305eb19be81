"""A seekable file made of range reads."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

BLOCK_BYTES = 8 * 2**20
_BUFFER_BYTES = 2**16


class _Buffered(io.BufferedReader):
    def read1(self, size: int = -1, /) -> bytes:
        """Text is read with this, which would go past an empty buffer and fetch only 8 kB."""
        return self.read(size) if size > 0 else super().read1(size)


@contextmanager
def open_ranges(size: int, fetch: Callable[[int, int], bytes], *, in_blocks: bool) -> Iterator[Any]:
    """`in_blocks` turns many small reads into few large ones, for a place where each costs.

    fsspec keeps 32 blocks, which serves Parquet's cursor in each column.
    """
    # Only here, so that a build with nothing to do spares the import.
    from fsspec.spec import AbstractBufferedFile

    files = SimpleNamespace(cat_file=lambda _, start, end: fetch(start, min(end, size)))
    kind = "blockcache" if in_blocks else "none"
    raw = AbstractBufferedFile(files, "", block_size=BLOCK_BYTES, cache_type=kind, size=size)
    cache = raw.cache
    try:
        with _Buffered(raw, _BUFFER_BYTES) as file:
            yield file
    finally:
        # The cache refers to itself, and would hold its blocks until a garbage collection.
        vars(cache).clear()
