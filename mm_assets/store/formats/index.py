"""The part of the manifest that a reader needs, in a file that all its processes can map."""

import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from mm_assets.store.formats.tables import SPLITS, split_codes
from mm_assets.store.formats.tensors import RowType, TensorWriter, map_tensors
from mm_assets.store.records import FileRef
from mm_assets.store.store import Store

COLUMNS = ["sample_id", "split", "sequence_length", "cache_shard", "cache_index"]
_ID_DIGITS = 24
# The widest first, so that each is aligned.
_TENSORS = {
    "lengths": RowType("I64"),
    "edges": RowType("I64"),
    "places": RowType("I32", (2,)),
    "rows": RowType("I32"),
    "ids": RowType("U8", (_ID_DIGITS,)),
    "splits": RowType("U8"),
}


def of_rows(manifest: pa.Table) -> dict[str, np.ndarray]:
    ids = manifest["sample_id"].cast(pa.binary(_ID_DIGITS)).combine_chunks()
    digits = np.frombuffer(ids.buffers()[1] or b"", np.uint8).reshape(-1, _ID_DIGITS)
    places = [manifest[name].to_numpy() for name in ("cache_shard", "cache_index")]
    return {
        "lengths": manifest["sequence_length"].to_numpy(),
        "places": np.column_stack(places).astype(np.int32),
        "ids": digits[ids.offset : ids.offset + len(ids)],
        "splits": split_codes(manifest["split"]).astype(np.uint8),
    }


def of_splits(splits: np.ndarray, lengths: np.ndarray) -> dict[str, np.ndarray]:
    """The numbers and lengths of all rows, and then those of each split's."""
    every = np.arange(len(splits), dtype=np.int32)
    parts = [every, *(every[splits == code] for code in range(len(SPLITS)))]
    rows, edges = np.concatenate(parts), np.cumsum([0, *map(len, parts)])
    return {"rows": rows, "lengths": lengths[rows], "edges": edges}


class IndexWriter(TensorWriter):
    def __init__(self, path: Path) -> None:
        super().__init__(path, _TENSORS, {"mm_assets_format": "2"})
        self._splits, self._lengths = bytearray(), bytearray()

    def add(self, manifest: pa.Table) -> None:
        tensors = of_rows(manifest)
        self._splits += tensors["splits"].tobytes()
        self._lengths += tensors.pop("lengths").tobytes()
        for name, rows in tensors.items():
            self.append(name, rows)

    def finish(self) -> None:
        known = np.frombuffer(self._splits, np.uint8), np.frombuffer(self._lengths, np.int64)
        for name, rows in of_splits(*known).items():
            self.append(name, rows)
        super().finish()


class Index:
    def __init__(
        self, tensors: Mapping[str, np.ndarray], origin: tuple[Store, FileRef] | None = None
    ) -> None:
        self.tensors, self._origin = tensors, origin
        self.places, self.splits = tensors["places"], tensors["splits"]
        self.ids = tensors["ids"].view(f"S{_ID_DIGITS}")[:, 0]

    @classmethod
    def mapped(cls, store: Store, file: FileRef) -> Self:
        """Checked against its digest, also in each process that it is sent to."""
        # `torch.from_numpy(cache.lengths)` wants it writable. A write stays in this process.
        return cls(map_tensors(store.checked(file), mmap.ACCESS_COPY), (store, file))

    @classmethod
    def in_memory(cls, manifest: pa.Table) -> Self:
        """For format 1, which has no such file."""
        tensors = of_rows(manifest)
        return cls(tensors | of_splits(tensors["splits"], tensors["lengths"]))

    def of(self, split: str | None) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of its rows in the manifest, and their lengths."""
        part = SPLITS.index(split) + 1 if split else 0
        span = slice(*self.tensors["edges"][part : part + 2].tolist())
        return self.tensors["rows"][span], self.tensors["lengths"][span]

    def __reduce__(self) -> tuple[Any, ...]:
        return (Index.mapped, self._origin) if self._origin else (Index, (self.tensors,))
