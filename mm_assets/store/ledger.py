"""The append-only record of which split each unit was placed in."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.io.digests import digest_json
from mm_assets.store.formats.digests import WHOLE, as_digests, as_hex
from mm_assets.store.formats.tables import (
    PLACEMENTS,
    split_codes,
    split_names,
    table_bytes,
    table_from_bytes,
)
from mm_assets.store.journal import Journal
from mm_assets.store.records import FileRef
from mm_assets.store.store import Store

NAMED = "named:"
"""Starts the entry for a split that a name gave, which `source_splits = false` ignores."""
PLACEMENT = np.dtype([("unit", WHOLE), ("split", np.int8), ("named", np.bool_)])
_ENTRY_UNITS = 250_000


class Ledger:
    def __init__(self, folder: str, journal: Journal) -> None:
        self.folder, self._journal = folder, journal

    @property
    def files(self) -> list[FileRef]:
        return self._journal.files

    def append(self, placements: np.ndarray) -> None:
        """A kill may leave only the first of them, which no release has relied on yet."""
        for start in range(0, len(placements), _ENTRY_UNITS):
            some = placements[start : start + _ENTRY_UNITS]
            prefixes = pc.if_else(pa.array(some["named"]), NAMED, "")
            units = pc.binary_join_element_wise(prefixes, as_hex(some["unit"]), "")
            table = pa.table([units, split_names(some["split"])], schema=PLACEMENTS)
            self._journal.append(table_bytes(table))


def open_ledger(
    store: Store, split_settings: Mapping[str, Any], expected: Iterable[FileRef]
) -> tuple[Ledger, np.ndarray]:
    """With its placements. Where a unit is among them twice, the first counts."""
    folder, found = ledger_folder(split_settings), bytearray()

    def take(_: str, data: bytes) -> None:
        found.extend(as_placements(table_from_bytes(data)).tobytes())

    danger = "trained-on groups could move to a held-out split"
    journal = Journal(store.files, folder, ".parquet", expected, danger, take)
    journal.mend()
    return Ledger(folder, journal), np.frombuffer(found, PLACEMENT)


def as_placements(table: pa.Table) -> np.ndarray:
    """Of a table of units and their splits."""
    placements = np.empty(table.num_rows, PLACEMENT)
    placements["named"] = pc.starts_with(table[0], NAMED).to_numpy()
    units = pc.replace_substring(table[0], NAMED, "") if placements["named"].any() else table[0]
    placements["unit"], placements["split"] = as_digests(units, WHOLE), split_codes(table[1])
    return placements


def ledger_folder(split_settings: Mapping[str, Any]) -> str:
    return f"ledgers/{digest_json(split_settings)[:16]}"
