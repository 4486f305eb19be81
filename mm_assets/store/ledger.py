"""The append-only record of which split each unit was placed in."""

from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.io.digests import digest_json
from mm_assets.store.formats.tables import PLACEMENTS, table_bytes, table_from_bytes
from mm_assets.store.journal import Journal
from mm_assets.store.records import FileRef
from mm_assets.store.store import Store


class Ledger:
    def __init__(
        self, store: Store, split_settings: Mapping[str, Any], expected: Iterable[FileRef]
    ) -> None:
        self.folder = ledger_folder(split_settings)
        danger = "trained-on groups could move to a held-out split"
        self._journal = Journal(store, self.folder, ".parquet", expected, danger)
        self._journal.mend()
        tables = map(table_from_bytes, self._journal.entries.values())
        self.placements = pa.concat_tables([PLACEMENTS.empty_table(), *tables])
        """Where a unit is in it twice, the first counts."""

    @property
    def files(self) -> list[FileRef]:
        return self._journal.files

    def append(self, placements: pa.Table) -> None:
        """Records the units that have no place yet. `placements` has no unit twice."""
        placed = pc.is_in(placements["unit"], self.placements["unit"])
        new = placements.filter(pc.invert(placed)) if pc.any(placed).as_py() else placements
        if new.num_rows:
            self._journal.append(table_bytes(new := new.cast(PLACEMENTS)))
            self.placements = pa.concat_tables([self.placements, new])


def ledger_folder(split_settings: Mapping[str, Any]) -> str:
    return f"ledgers/{digest_json(split_settings)[:16]}"


def split_of(units: pa.ChunkedArray | pa.Array, placements: pa.Table) -> pa.ChunkedArray:
    """The first placement of each unit, or null."""
    return placements["split"].take(pc.index_in(units, placements["unit"]))
