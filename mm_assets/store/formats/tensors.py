"""Safetensors files that are written as a stream and read through a memory map.

The safetensors library wants every tensor in memory to write a file, and copies what it reads.
"""

import hashlib
import json
import math
import mmap
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from mm_assets.store.files.direct import DirectFile
from mm_assets.store.records import FileRef
from mm_assets.store.store import Store

Bytes = bytes | memoryview
"""A view is flat and of single bytes, as `as_bytes` gives it."""

HEADER_BYTES = 2048
"""A header is padded to a multiple of this, so that one request usually fetches it."""

_NUMPY = {"BOOL": "?", "U8": "u1", "I32": "<i4", "I64": "<i8", "F16": "<f2", "F32": "<f4"}
# NumPy has no bfloat16, so its bits travel as integers.
_NUMPY |= {"BF16": "<i2", "U32": "<u4"}


@dataclass(frozen=True)
class RowType:
    """A tensor's safetensors dtype, and its shape after the first dimension."""

    dtype: str
    shape: tuple[int, ...] = ()

    @cached_property
    def numpy(self) -> np.dtype:
        return np.dtype(_NUMPY[self.dtype])

    @cached_property
    def size(self) -> int:
        return self.numpy.itemsize * math.prod(self.shape)


@dataclass(frozen=True)
class Extent:
    row_type: RowType
    start: int
    rows: int

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.row_type.size

    def view(self, data: bytes | mmap.mmap, skipped: int = 0) -> np.ndarray:
        """In the file's bytes from `skipped` on. Raises `ValueError` if they end too soon."""
        count, start = self.rows * math.prod(self.row_type.shape), self.start - skipped
        values = np.frombuffer(data, self.row_type.numpy, count, start)
        return values.reshape(self.rows, *self.row_type.shape)


class TensorWriter(ExitStack):
    """Appends rows to several tensors, which wait on disk until `finish` joins them."""

    def __init__(
        self, path: Path, tensors: Mapping[str, RowType], metadata: Mapping[str, str]
    ) -> None:
        """`metadata` has the format in which this kind of file last changed."""
        super().__init__()
        self._path, self._tensors, self._metadata = path, tensors, metadata

    def __enter__(self) -> Self:
        spool = partial(tempfile.TemporaryFile, "w+b", dir=self._path.parent, buffering=1 << 16)
        self._spools: dict[str, IO[Any]] = {n: self.enter_context(spool()) for n in self._tensors}
        return self

    def append(self, name: str, rows: object) -> bytes:
        """Returns the bytes of `rows`: raw ones, or anything that NumPy can turn into the dtype."""
        row_type = self._tensors[name]
        data = rows if isinstance(rows, bytes) else np.asarray(rows, row_type.numpy).tobytes()
        assert len(data) % row_type.size == 0, name
        self._spools[name].write(data)
        return data

    def finish(self) -> None:
        sizes = {name: (self._tensors[name], one.tell()) for name, one in self._spools.items()}
        for spool in self._spools.values():
            spool.seek(0)
        blocks = (iter(partial(spool.read, 1 << 20), b"") for spool in self._spools.values())
        with self._path.open("wb") as file:
            self.sha256 = _write(file, chain([_header(sizes, self._metadata)], *blocks))


def as_bytes(array: np.ndarray) -> memoryview:
    """With no copy, if the array is contiguous."""
    return array.ravel().view(np.uint8).data


def keep_tensors(
    store: Store,
    stage: str,
    suffix: str,
    tensors: Mapping[str, tuple[RowType, Sequence[Bytes]]],
    metadata: Mapping[str, str],
    direct: bool = False,
) -> tuple[FileRef, dict[str, Extent]]:
    """For tensors that are in memory, in pieces. `direct` is for a file that is not read soon."""
    sizes = {name: (kind, sum(map(len, pieces))) for name, (kind, pieces) in tensors.items()}
    header = _header(sizes, {"mm_assets_format": "3", **metadata})
    with store.temporary() as path:
        with DirectFile(path) if direct else path.open("wb") as file:
            digest = _write(file, chain([header], *(pieces for _, pieces in tensors.values())))
        return store.keep(stage, path, suffix, digest), parse_header(header)[1]


def _write(file: IO[bytes], pieces: Iterable[Bytes]) -> str:
    """Returns the file's SHA-256, so that nothing need read it back."""
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
        file.write(piece)
    return digest.hexdigest()


def _header(sizes: Mapping[str, tuple[RowType, int]], metadata: Mapping[str, str]) -> bytes:
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    start = 0
    for name, (row_type, size) in sizes.items():
        shape, span = [size // row_type.size, *row_type.shape], [start, start + size]
        header[name] = {"dtype": row_type.dtype, "shape": shape, "data_offsets": span}
        start += size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % HEADER_BYTES)
    return len(text).to_bytes(8, "little") + text


def read_header(
    read: Callable[[int, int], bytes], size: int
) -> tuple[dict[str, str], dict[str, Extent]]:
    """Of a file of `size` bytes. Raises `ValueError` on damage."""
    head = read(0, HEADER_BYTES)
    length = 8 + int.from_bytes(head[:8], "little")
    return parse_header(read(0, length) if HEADER_BYTES < length <= size else head)


def parse_header(head: bytes) -> tuple[dict[str, str], dict[str, Extent]]:
    """Metadata and extents from a file's whole header. Raises `ValueError` on damage."""
    try:
        header = json.loads(head[8:])
        metadata = dict(header.pop("__metadata__"))
        extents = {
            name: Extent(
                RowType(entry["dtype"], tuple(entry["shape"][1:])),
                len(head) + entry["data_offsets"][0],
                entry["shape"][0],
            )
            for name, entry in header.items()
        }
        if any(e.row_type.size <= 0 or e.rows < 0 for e in extents.values()):
            raise ValueError("a tensor has an impossible shape")
    except (KeyError, TypeError, IndexError, AttributeError) as error:
        raise ValueError(f"the header lacks {error}") from None
    return metadata, extents


def map_tensors(path: Path, access: int = mmap.ACCESS_READ) -> dict[str, np.ndarray]:
    """Views, which keep the file mapped for as long as any of them lives."""
    memory = map_file(path, access)
    _, extents = parse_header(memory[:HEADER_BYTES])
    return {name: extent.view(memory) for name, extent in extents.items()}


def map_file(path: Path, access: int = mmap.ACCESS_READ) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=access)
