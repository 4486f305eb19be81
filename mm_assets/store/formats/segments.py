"""A segment holds all the outputs of a model for some keyed entries, such as pictures.

It describes itself, and each output of each entry has a checksum over the contract, the key and the
bytes. So a later build can use any segment that it finds, without a receipt, and a damaged segment
loses only the entries that were hit.
"""

import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
from zlib_ng.zlib_ng import crc32

from mm_assets.store.files.direct import BLOCK_BYTES
from mm_assets.store.formats.digests import SHORT
from mm_assets.store.formats.tensors import (
    HEADER_BYTES,
    Bytes,
    Extent,
    RowType,
    keep_tensors,
    read_header,
)
from mm_assets.store.receipts import RunInfo
from mm_assets.store.records import FileRef
from mm_assets.store.store import Store

SEGMENT_BYTES = 64 << 20
"""A segment is gathered in memory, and ends with the entry that takes it to this size."""
KEY = RowType("U8", (32,))

Outputs = Mapping[str, Bytes]
"""The rows of each output of one entry."""


@dataclass(frozen=True)
class FeatureKind:
    contract: str
    """The fingerprint of the model that makes it."""
    outputs: Mapping[str, RowType]
    """The type of each output's rows. Each entry has a number of rows of its own."""

    def __hash__(self) -> int:
        return hash(self.contract)

    @cached_property
    def names(self) -> list[str]:
        """The outputs, in the order of the columns of `References`."""
        return sorted(self.outputs)

    @cached_property
    def row_sizes(self) -> np.ndarray:
        return np.array([self.outputs[name].size for name in self.names], np.int64)

    def checksum(self, output: str, key: bytes, data: Bytes) -> int:
        """zlib's CRC-32, which zlib-ng computes fast enough for a reader to check every entry."""
        return crc32(data, crc32(f"{self.contract}{output}".encode() + key))

    def described(self) -> dict[str, tuple[str, list[int]]]:
        return {n: (self.outputs[n].dtype, list(self.outputs[n].shape)) for n in self.names}

    @classmethod
    def of(cls, contract: str, described: Mapping[str, tuple[str, Sequence[int]]]) -> Self:
        return cls(contract, {n: RowType(t, tuple(shape)) for n, (t, shape) in described.items()})


@dataclass(frozen=True)
class References:
    """Where some entries lie: those of a partition, or those of one segment.

    An entry with no rows is a *hole*: only samples that are left out have it, so it was not made.
    So are the scores of a prompt with no reply.
    """

    kind: FeatureKind
    segments: Sequence[FileRef]
    keys: np.ndarray  # (entries, 32) uint8
    rows: np.ndarray  # (entries, outputs), as are the rest
    checksums: np.ndarray
    numbers: np.ndarray
    """Among `segments`."""
    offsets: np.ndarray
    """In bytes, from the start of the file."""

    def __len__(self) -> int:
        return len(self.keys)

    def key_list(self) -> list[bytes]:
        return [key.tobytes() for key in self.keys]

    def short_keys(self) -> np.ndarray:
        """Half a key is enough to look by, since an entry's checksums cover the whole of it."""
        return self.keys[:, : SHORT.itemsize].copy().view(SHORT)[:, 0]

    def filled(self) -> np.ndarray:
        """Whether each entry is no hole."""
        return np.asarray(self.rows.any(axis=1))

    def lengths(self) -> np.ndarray:
        """In bytes."""
        return self.rows * self.kind.row_sizes

    def segment_of(self, entry: int, column: int = 0) -> FileRef:
        return self.segments[self.numbers.item(entry, column)]

    def whole_segments(self) -> list[FileRef]:
        """Those whose size leaves no room for any entry but these."""
        within = self.filled() & (self.numbers == self.numbers[:, :1]).all(axis=1)
        # Equal samples share an entry, which must not be taken for a second one of its size.
        _, firsts = np.unique(self.short_keys(), return_index=True)
        within = firsts[within[firsts]]
        counts = 8 * len(self.kind.names)  # A row of `starts`, or of `checksums`.
        sizes = self.lengths()[within].sum(axis=1) + KEY.size + 2 * counts
        numbers = self.numbers[within, 0].astype(np.int64)
        known = np.bincount(numbers, sizes, len(self.segments)) + HEADER_BYTES + counts
        return [one for one, size in zip(self.segments, known, strict=True) if one.size == size]

    def take(self, entries: np.ndarray | slice) -> Self:
        """These entries, with only the segments that they lie in."""
        rows, numbers = self.rows[entries], self.numbers[entries]
        used = np.unique(numbers[rows.any(axis=1)])
        return replace(
            self,
            segments=[self.segments[number] for number in used.tolist()],
            keys=self.keys[entries],
            rows=rows,
            checksums=self.checksums[entries],
            numbers=used.searchsorted(numbers),
            offsets=self.offsets[entries],
        )

    def read(self, store: Store, entry: int) -> Outputs | None:
        """Checked, and read by range. None if it is a hole, is damaged, or its file has gone."""
        outputs, key = {}, self.keys[entry].tobytes()
        if not self.rows[entry].any():
            return None
        for column, name in enumerate(self.kind.names):
            at = entry, column
            segment, offset = self.segment_of(*at), self.offsets.item(at)
            length = self.rows.item(at) * self.kind.outputs[name].size
            if not 0 <= offset <= offset + length <= segment.size:
                return None
            try:
                outputs[name] = store.files.read(segment.name, offset, length) if length else b""
            except FileNotFoundError:
                return None
            if self.kind.checksum(name, key, outputs[name]) != self.checksums.item(at):
                return None
        return outputs


def write_segment(
    store: Store,
    stage: str,
    kind: FeatureKind,
    entries: Mapping[bytes, Outputs],
    made: RunInfo | None,
) -> References:
    """The file is final. `made` is the run that put the entries through the model."""
    lengths = np.array([[len(one[name]) for name in kind.names] for one in entries.values()])
    assert not (lengths % kind.row_sizes).any(), "an entry ends within a row"
    rows = lengths // kind.row_sizes
    starts = np.vstack([np.zeros_like(rows[0]), rows.cumsum(axis=0)])
    checksums = np.array(
        [[kind.checksum(n, key, one[n]) for n in kind.names] for key, one in entries.items()]
    )
    counts = RowType("I64", (len(kind.names),))
    tensors: dict[str, tuple[RowType, Sequence[Bytes]]] = {
        "starts": (counts, [starts.tobytes()]),
        "checksums": (counts, [checksums.tobytes()]),
        "keys": (KEY, list(entries)),
    }
    # The widest first, so that each is aligned.
    for name in sorted(kind.names, key=lambda name: -kind.outputs[name].numpy.itemsize):
        tensors[f"outputs.{name}"] = kind.outputs[name], [one[name] for one in entries.values()]
    metadata = {
        "contract": kind.contract,
        "made": made.model_dump_json() if made else "null",
        # Or a copy of entries could take the name of the segment that is then deleted.
        "salt": uuid.uuid4().hex,
    }
    # A file for a bucket is read again at once, to be uploaded.
    direct = not store.copy and lengths.sum() >= BLOCK_BYTES
    file, extents = keep_tensors(store, stage, ".safetensors", tensors, metadata, direct)
    keys = np.frombuffer(b"".join(entries), np.uint8).reshape(-1, *KEY.shape)
    outputs = {name: extents[f"outputs.{name}"] for name in kind.names}
    return index_of(file, kind.contract, outputs, keys, starts, checksums)


def index_of(
    file: FileRef,
    contract: str,
    outputs: Mapping[str, Extent],
    keys: np.ndarray,
    starts: np.ndarray,
    checksums: np.ndarray,
) -> References:
    """From a segment's tensors. Raises `ValueError` if their shapes disagree."""
    kind = FeatureKind(contract, {name: extent.row_type for name, extent in outputs.items()})
    rows = np.diff(starts, axis=0)
    offsets = [outputs[name].start for name in kind.names] + starts[:-1] * kind.row_sizes
    shape = len(keys), len(outputs)
    if not rows.shape == checksums.shape == shape or keys.shape[1:] != KEY.shape:
        raise ValueError("its tensors count other entries or outputs")
    return References(kind, [file], keys, rows, checksums, np.zeros_like(rows), offsets)


def open_segment(store: Store, file: FileRef) -> References | None:
    """Its own index. None if it has gone, or cannot be parsed as a segment."""
    read = partial(store.files.read, file.name)
    try:
        metadata, extents = read_header(read, file.size)
        # They lie side by side, so one request fetches the three.
        parts = [extents.pop(name) for name in ("starts", "checksums", "keys")]
        index = read(0, min(parts[-1].stop, file.size))
        starts, checksums, keys = (part.view(index) for part in parts)
        outputs = {name.removeprefix("outputs."): extent for name, extent in extents.items()}
        return index_of(file, metadata["contract"], outputs, keys, starts, checksums)
    except (FileNotFoundError, ValueError, KeyError):
        return None


def made_by(store: Store, segment: FileRef) -> RunInfo | None:
    """The run that computed its entries. None for formats 1 and 2, whose receipts tell."""
    with suppress(FileNotFoundError, ValueError, KeyError):
        metadata, _ = read_header(partial(store.files.read, segment.name), segment.size)
        return RunInfo.model_validate_json(metadata["made"])
    return None
