"""A pack holds one output of a model for a list of keyed entries (images, or a teacher's samples).

It describes itself, and each entry has a checksum over the contract, the key and the bytes. So a
later build can reuse any pack that it finds, finished or left by a crash, without a receipt, and
a damaged pack loses only the entries that were hit. An entry with no rows is a *hole*: nothing that
is in the manifest needed it, so it was never computed.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from zlib_ng.zlib_ng import crc32

from mm_assets.store.formats.digests import SHORT, places_in
from mm_assets.store.formats.tensors import (
    HEADER_BYTES,
    RowType,
    TensorWriter,
    parse_header,
    read_tensor,
)
from mm_assets.store.store import Store

CHECKPOINTS = "scratch/checkpoints"

Checked = tuple[bytes, bytes, int]
"""An entry's key, bytes and checksum."""


def tensor_name(output: str) -> str:
    return output if output == "codes" else f"dto.{output}"


@dataclass(frozen=True)
class PackKind:
    contract: str
    """The fingerprint of the model that made it."""
    output: str
    row_type: RowType
    ragged: bool = field(default=False, compare=False)
    """Whether an entry may have any number of rows, and not one for each position."""
    origin: "Derivation | None" = field(default=None, compare=False)

    def checksum(self, key: bytes, data: bytes | memoryview) -> int:
        """zlib's CRC-32, which zlib-ng computes fast enough for a reader to check every entry."""
        return crc32(data, crc32(f"{self.contract}{self.output}".encode() + key))


@dataclass(frozen=True)
class Derivation:
    """Another kind of pack, whose entries can be turned into this kind's with no model."""

    kind: PackKind
    convert: Callable[[bytes], bytes]


def only_of(keys: pa.ChunkedArray, chosen: np.ndarray) -> set[bytes]:
    """The entries that no other than the chosen samples have. Each has a key, or a list of them."""
    own, other = (keys.filter(mask) for mask in (chosen, ~chosen))
    if pa.types.is_list(keys.type):
        own, other = pc.list_flatten(own), pc.list_flatten(other)
    return set(map(bytes.fromhex, own.filter(pc.invert(pc.is_in(own, other))).to_pylist()))


def write_pack(path: Path, kind: PackKind, entries: Iterable[tuple[bytes, bytes]]) -> None:
    write_checked(path, kind, ((key, data, kind.checksum(key, data)) for key, data in entries))


def write_checked(path: Path, kind: PackKind, entries: Iterable[Checked]) -> None:
    name = tensor_name(kind.output)
    tensors = {
        name: kind.row_type,
        "offsets": RowType("I64"),
        "checksums": RowType("I64"),
        "keys": RowType("U8", (32,)),
    }
    metadata = {"mm_assets_format": "1", "contract": kind.contract, "output": kind.output}
    with TensorWriter(path, tensors, metadata) as writer:
        rows = 0
        writer.append("offsets", rows)
        for key, data, checksum in entries:
            rows += len(data) // kind.row_type.size
            writer.append(name, data)
            writer.append("offsets", rows)
            writer.append("checksums", checksum)
            writer.append("keys", key)
        writer.finish()


@dataclass(frozen=True)
class Pack:
    """A pack's index. Entries are read by range, so a remote pack is never fetched whole."""

    store: Store
    name: str
    kind: PackKind
    start: int
    rows: int
    keys: np.ndarray  # (entries, 32) uint8
    offsets: np.ndarray  # (entries + 1,)
    checksums: np.ndarray  # (entries,)
    read_range: Callable[[int, int], bytes]

    def key_list(self) -> list[bytes]:
        raw = self.keys.tobytes()
        return [raw[start : start + 32] for start in range(0, len(raw), 32)]

    def places_among(self, ordered: np.ndarray) -> np.ndarray:
        """Where each entry's key is among the sorted first halves of keys, or -1."""
        return places_in(self.keys[:, : SHORT.itemsize].copy().view(SHORT)[:, 0], ordered)

    def filled(self) -> np.ndarray:
        """Whether each entry is no hole."""
        return self.offsets[1:] != self.offsets[:-1]

    def held(self) -> dict[bytes, int]:
        """The index of each entry that is no hole."""
        filled = self.filled().tolist()
        return {key: index for index, key in enumerate(self.key_list()) if filled[index]}

    def read(self, index: int) -> bytes | None:
        """None if the entry is damaged or the file has gone."""
        first, last = int(self.offsets[index]), int(self.offsets[index + 1])
        if not 0 <= first <= last <= self.rows:
            return None
        size = self.kind.row_type.size
        try:
            data = self.read_range(self.start + first * size, (last - first) * size)
        except FileNotFoundError:
            return None
        intact = self.kind.checksum(self.keys[index].tobytes(), data) == self.checksums[index]
        return data if intact else None


def open_pack(store: Store, name: str, contract: str | None = None) -> Pack | None:
    """None if the file has gone, cannot be parsed, or was made under another contract."""
    read = partial(store.files.read, name)
    try:
        metadata, extents = parse_header(read(0, HEADER_BYTES))
        if contract not in (None, metadata["contract"]):
            return None
        data = extents[tensor_name(metadata["output"])]
        keys, offsets, checksums = (
            read_tensor(read, extents[part]) for part in ("keys", "offsets", "checksums")
        )
    except (FileNotFoundError, ValueError, KeyError):
        return None
    if not len(keys) == len(checksums) == len(offsets) - 1:
        return None
    kind = PackKind(metadata["contract"], metadata["output"], data.row_type)
    return Pack(store, name, kind, data.start, data.rows, keys, offsets, checksums, read)
