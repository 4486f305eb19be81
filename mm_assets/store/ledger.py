"""The append-only record of which split each unit was placed in.

A ledger is the one thing in a store that cannot be made again from the source, so each entry
is written twice and a build mends either copy from the other.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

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
        self._folder = f"ledgers/{digest_json(split_settings)[:16]}"
        self.files: list[FileRef] = []
        self.placements: dict[str, str] = {}
        names = [*store.files.list(self._folder), *(file.name for file in expected)]
        pattern = re.compile(rf"{self._folder}/\w+/(\d+-([0-9a-f]{{64}})\.parquet)")
        entries = {match.groups() for name in names if (match := pattern.fullmatch(name))}
        for entry, sha256 in sorted(entries):
            copies = [store.read(f"{self._folder}/{copy}/{entry}") for copy in _COPIES]
            good = [data for data in copies if data and digest_bytes(data) == sha256]
            if not good:
                raise StoreError(
                    f"Both copies of the ledger entry {self._folder}/entries/{entry} are missing "
                    "or damaged, so trained-on groups could move to a held-out split. "
                    "Restore one from a backup, or build into a new store."
                )
            self._take(entry, good[0])

    def append(self, placements: Mapping[str, str]) -> None:
        """Records the units that have no place yet."""
        new = sorted(item for item in placements.items() if item[0] not in self.placements)
        if new:
            rows = [{"unit": unit, "split": split} for unit, split in new]
            data = table_bytes(pa.Table.from_pylist(rows, PLACEMENTS))
            self._take(f"{len(self.files) // len(_COPIES):06}-{digest_bytes(data)}.parquet", data)

    def _take(self, entry: str, data: bytes) -> None:
        for copy in _COPIES:
            name = f"{self._folder}/{copy}/{entry}"
            if self._store.read(name) != data:
                self._store.files.write(name, data)
            self.files.append(FileRef(name=name, sha256=digest_bytes(data), size=len(data)))
        for unit, split in read_placements(data).items():
            self.placements.setdefault(unit, split)


def read_placements(data: bytes) -> dict[str, str]:
    table = table_from_bytes(data)
    return dict(zip(table["unit"].to_pylist(), table["split"].to_pylist(), strict=True))
