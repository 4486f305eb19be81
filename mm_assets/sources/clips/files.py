"""A clip as an open file, which is read where it lies and never held whole."""

import hashlib
import io
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import IO, Any, BinaryIO

from mm_assets.conversation import Stretch
from mm_assets.errors import ShardError

Fetch = Callable[[int, int], bytes]
_BLOCK_BYTES = 4 * 2**20


class ClipFile(io.RawIOBase, BinaryIO):
    """Opening one reads nothing, and it needs no closing."""

    def __init__(self, stretch: Stretch) -> None:
        self.stretch, self._at = stretch, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(0, offset + (0, self._at, self.stretch.size)[whence])
        return self._at

    def read(self, size: int = -1) -> bytes:
        left, start = self.stretch.size - self._at, self.stretch.start + self._at
        size = left if size < 0 else min(size, left)
        data = self.stretch.fetch(start, start + size) if size > 0 else b""
        self._at += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class FrameList(io.BytesIO):
    """A clip that is a list of pictures. Its own bytes are their digests."""

    def __init__(self, frames: Sequence[BinaryIO]) -> None:
        super().__init__("\n".join(map(digest_of, frames)).encode())
        self.frames = frames


def digest_of(file: BinaryIO) -> str:
    """Its SHA-256. It is left at its start."""
    if isinstance(file, ClipFile):
        return file.stretch.sha256()
    digest = hashlib.sha256()
    file.seek(0)
    while piece := file.read(1 << 20):
        digest.update(piece)
    file.seek(0)
    return digest.hexdigest()


def set_aside(file: IO[bytes], size: int) -> Stretch:
    """For a clip that cannot be read where it lies. Unless it is small, it goes to the disk."""
    if size <= _BLOCK_BYTES:
        data = file.read()
        return Stretch(lambda start, end: data[start:end], 0, size)
    try:
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        shutil.copyfileobj(file, copy)
        copy.flush()
    except OSError as error:  # Which a container would take for damage, and remember.
        raise ShardError(
            f"A clip of {size:,} bytes cannot be copied to a temporary file: {error}. Make room, "
            "or set TMPDIR to another folder."
        ) from error
    kept = Stretch(lambda start, end: os.pread(copy.fileno(), end - start, start), 0, size)
    weakref.finalize(kept, copy.close)
    return kept


def in_blocks(fetch: Fetch, first: int, end: int) -> Fetch:
    """Turns many small reads between `first` and `end` into few, for a place where each costs."""

    @lru_cache(2)
    def block(start: int) -> bytes:
        return fetch(start, min(start + _BLOCK_BYTES, end))

    def read(start: int, stop: int) -> bytes:
        starts = range(start - (start - first) % _BLOCK_BYTES, stop, _BLOCK_BYTES)
        return b"".join(block(at)[max(start - at, 0) : stop - at] for at in starts)

    return read
