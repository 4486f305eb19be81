"""The append-only record of which split each unit was placed in.

A ledger is the one thing in a store that cannot be made again from the source, so each entry
is written twice and a build mends either copy from the other.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.errors import StoreError
from mm_assets.io.digests import digest_bytes, digest_json
from mm_assets.store.formats.tables import PLACEMENTS, table_bytes, table_from_bytes
from mm_assets.store.records import FileRef
from mm_assets.store.store import Store

_COPIES = ("entries", "copies")


class Ledger:
    def __init__(
        self, store: Store, split_settings: Mapping[str, Any], expected: Iterable[FileRef]
    ) -> None:
        """`expected` are ledger files that releases name, so that a lost entry is noticed."""
        self._store = store
        self.folder = ledger_folder(split_settings)
        self.files: list[FileRef] = []
        self.placements = PLACEMENTS.empty_table()
        """Where a unit is in it twice, the first counts."""
        names = [*store.files.list(self.folder), *(file.name for file in expected)]
        pattern = re.compile(rf"{self.folder}/\w+/(\d+-([0-9a-f]{{64}})\.parquet)")
        entries = {match.groups() for name in names if (match := pattern.fullmatch(name))}
        for entry, sha256 in sorted(entries):
            copies = [store.read(f"{self.folder}/{copy}/{entry}") for copy in _COPIES]
            good = [data for data in copies if data and digest_bytes(data) == sha256]
            if not good:
                raise StoreError(
                    f"Both copies of the ledger entry {self.folder}/entries/{entry} are missing "
                    "or damaged, so trained-on groups could move to a held-out split. "
                    "Restore one from a backup, or build into a new store."
                )
            self._take(entry, good[0])

    def append(self, placements: pa.Table) -> None:
        """Records the units that have no place yet. `placements` has no unit twice."""
        placed = pc.is_in(placements["unit"], self.placements["unit"])
        new = placements.filter(pc.invert(placed)) if pc.any(placed).as_py() else placements
        if new.num_rows:
            data = table_bytes(new.cast(PLACEMENTS))
            self._take(f"{len(self.files) // len(_COPIES):06}-{digest_bytes(data)}.parquet", data)

    def _take(self, entry: str, data: bytes) -> None:
        for copy in _COPIES:
            name = f"{self.folder}/{copy}/{entry}"
            if self._store.read(name) != data:
                self._store.files.write(name, data)
            self.files.append(FileRef(name=name, sha256=digest_bytes(data), size=len(data)))
        self.placements = pa.concat_tables([self.placements, table_from_bytes(data)])


def ledger_folder(split_settings: Mapping[str, Any]) -> str:
    return f"ledgers/{digest_json(split_settings)[:16]}"


def split_of(units: pa.ChunkedArray | pa.Array, placements: pa.Table) -> pa.ChunkedArray:
    """The first placement of each unit, or null."""
    return placements["split"].take(pc.index_in(units, placements["unit"]))
