"""Safetensors files that are written as a stream and read through a memory map.

The safetensors library wants every tensor in memory to write a file, and copies what it reads.
"""

import hashlib
import json
import math
import mmap
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Self

import numpy as np

from mm_assets.store.records import FileRef
from mm_assets.store.store import Store

HEADER_BYTES = 2048
"""Fixed, so that data can be written before the header is known. A segment's may be a multiple."""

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


class TensorWriter:
    """Appends rows to several tensors. Only the first is not spooled, so make it the largest."""

    def __init__(
        self, path: Path, tensors: Mapping[str, RowType], metadata: Mapping[str, str]
    ) -> None:
        """`metadata` has the format in which this kind of file last changed."""
        self._path, self._tensors, self._metadata = path, tensors, metadata
        self._sizes = dict.fromkeys(tensors, 0)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._file = stack.enter_context(self._path.open("wb"))
            self._file.seek(HEADER_BYTES)
            first, *others = self._tensors
            self._sinks: dict[str, IO[bytes]] = {first: self._file}
            for name in others:
                self._sinks[name] = stack.enter_context(
                    tempfile.TemporaryFile(dir=self._path.parent, buffering=1 << 16)
                )
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def append(self, name: str, rows: object) -> bytes:
        """Returns the bytes of `rows`: raw ones, or anything that NumPy can turn into the dtype."""
        row_type = self._tensors[name]
        data = rows if isinstance(rows, bytes) else np.asarray(rows, row_type.numpy).tobytes()
        assert len(data) % row_type.size == 0, name
        if data:
            self._sinks[name].write(data)
            self._sizes[name] += len(data)
        return data

    def finish(self) -> None:
        for sink in self._sinks.values():
            if sink is not self._file:
                sink.seek(0)
                shutil.copyfileobj(sink, self._file)
        header = _header(self._tensors, self._sizes, self._metadata)
        assert len(header) == HEADER_BYTES
        self._file.seek(0)
        self._file.write(header)
        self._file.close()


def keep_tensors(
    store: Store,
    stage: str,
    suffix: str,
    tensors: Mapping[str, tuple[RowType, Sequence[bytes]]],
    metadata: Mapping[str, str],
) -> tuple[FileRef, dict[str, Extent]]:
    """For tensors that are in memory, in pieces. The file is hashed as it is written."""
    types = {name: row_type for name, (row_type, _) in tensors.items()}
    sizes = {name: sum(map(len, pieces)) for name, (_, pieces) in tensors.items()}
    header = _header(types, sizes, {"mm_assets_format": "3", **metadata})
    digest = hashlib.sha256()
    with store.temporary() as path:
        with path.open("wb") as file:
            for piece in (header, *(piece for _, pieces in tensors.values() for piece in pieces)):
                digest.update(piece)
                file.write(piece)
        return store.keep(stage, path, suffix, digest.hexdigest()), parse_header(header)[1]


def _header(
    types: Mapping[str, RowType], sizes: Mapping[str, int], metadata: Mapping[str, str]
) -> bytes:
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    start = 0
    for name, row_type in types.items():
        header[name] = {
            "dtype": row_type.dtype,
            "shape": [sizes[name] // row_type.size, *row_type.shape],
            "data_offsets": [start, start + sizes[name]],
        }
        start += sizes[name]
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % HEADER_BYTES)
    return len(text).to_bytes(8, "little") + text


def read_header(
    read: Callable[[int, int], bytes], size: int
) -> tuple[dict[str, str], dict[str, Extent]]:
    """Of a file of `size` bytes, whose header may be longer than `HEADER_BYTES`."""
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


def read_tensor(read: Callable[[int, int], bytes], extent: Extent) -> np.ndarray:
    data = read(extent.start, extent.rows * extent.row_type.size)
    return np.frombuffer(data, extent.row_type.numpy).reshape(extent.rows, *extent.row_type.shape)


def map_tensors(path: Path, access: int = mmap.ACCESS_READ) -> dict[str, np.ndarray]:
    """Views, which keep the file mapped for as long as any of them lives."""
    memory = map_file(path, access)
    _, extents = parse_header(memory[:HEADER_BYTES])
    return {
        name: np.frombuffer(
            memory, e.row_type.numpy, e.rows * math.prod(e.row_type.shape), e.start
        ).reshape(e.rows, *e.row_type.shape)
        for name, e in extents.items()
    }


def map_file(path: Path, access: int = mmap.ACCESS_READ) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=access)
