"""Entries that are only ever added to.

Nothing can make them again, so each is written twice, and either copy mends the other.
"""

import re
from collections.abc import Iterable

from mm_assets.errors import StoreError
from mm_assets.io.digests import digest_bytes
from mm_assets.store.records import FileRef
from mm_assets.store.store import Store

_COPIES = ("entries", "copies")


class Journal:
    def __init__(
        self, store: Store, folder: str, suffix: str, expected: Iterable[FileRef], danger: str
    ) -> None:
        """`expected` are files that releases name, so that a lost entry is noticed."""
        self._store, self._folder, self._suffix = store, folder, suffix
        self.entries: dict[str, bytes] = {}
        self._unsound: list[str] = []
        names = [*store.files.list(folder), *(file.name for file in expected)]
        pattern = re.compile(rf"{folder}/\w+/(\d+-([0-9a-f]{{64}}){re.escape(suffix)})")
        found = {match.groups() for name in names if (match := pattern.fullmatch(name))}
        for entry, sha256 in sorted(found):
            copies = map(store.read, self._names(entry))
            if not (good := [data for data in copies if data and digest_bytes(data) == sha256]):
                raise StoreError(
                    f"Both copies of the ledger entry {folder}/entries/{entry} are missing or "
                    f"damaged, so {danger}. Restore one from a backup, or build into a new store."
                )
            self.entries[entry] = good[0]
            self._unsound += [entry] * (len(good) < len(_COPIES))

    @property
    def files(self) -> list[FileRef]:
        return [
            FileRef(name=name, sha256=entry.split("-")[1][:64], size=len(data))
            for entry, data in self.entries.items()
            for name in self._names(entry)
        ]

    def append(self, data: bytes) -> None:
        entry = f"{len(self.entries):06}-{digest_bytes(data)}{self._suffix}"
        self.entries[entry] = data
        self._unsound.append(entry)
        self.mend()

    def mend(self) -> None:
        while self._unsound:
            entry = self._unsound.pop()
            for name in self._names(entry):
                if self._store.read(name) != self.entries[entry]:
                    self._store.files.write(name, self.entries[entry])

    def _names(self, entry: str) -> list[str]:
        return [f"{self._folder}/{copy}/{entry}" for copy in _COPIES]
