"""Entries that are only ever added to.

Nothing can make them again, so each is written twice, and either copy mends the other.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress

from mm_assets.errors import StoreError
from mm_assets.io.digests import digest_bytes
from mm_assets.store.files.interface import Files
from mm_assets.store.records import FileRef

_COPIES = ("entries", "copies")


class Journal:
    def __init__(
        self,
        files: Files,
        folder: str,
        suffix: str,
        expected: Iterable[FileRef],
        danger: str,
        take: Callable[[str, bytes], None],
    ) -> None:
        """`expected` are files that releases name, so that a lost entry is noticed.

        `take` gets each entry's name and bytes, in order.
        """
        self._files, self._folder, self._suffix, self._danger = files, folder, suffix, danger
        self._sizes: dict[str, int] = {}
        self._unsound: list[str] = []
        names = [*files.list(folder), *(file.name for file in expected)]
        pattern = re.compile(rf"{folder}/\w+/(\d+-[0-9a-f]{{64}}{re.escape(suffix)})")
        for entry in sorted({match[1] for name in names if (match := pattern.fullmatch(name))}):
            good = self._good_copies(entry)
            self._sizes[entry] = len(good[0])
            self._unsound += [entry] * (len(good) < len(_COPIES))
            take(entry, good[0])

    @property
    def files(self) -> list[FileRef]:
        return [
            FileRef(name=name, sha256=_digest_in(entry), size=size)
            for entry, size in self._sizes.items()
            for name in self._names(entry)
        ]

    def append(self, data: bytes) -> None:
        self.mend()
        entry = f"{len(self._sizes):06}-{digest_bytes(data)}{self._suffix}"
        self._write(entry, data)
        self._sizes[entry] = len(data)

    def mend(self) -> None:
        while self._unsound:
            entry = self._unsound.pop()
            self._write(entry, self._good_copies(entry)[0])

    def _write(self, entry: str, data: bytes) -> None:
        for name in self._names(entry):
            if self._read(name) != data:
                self._files.write(name, data)

    def _good_copies(self, entry: str) -> list[bytes]:
        copies = filter(None, map(self._read, self._names(entry)))
        if good := [data for data in copies if digest_bytes(data) == _digest_in(entry)]:
            return good
        raise StoreError(
            f"Both copies of the ledger entry {self._folder}/entries/{entry} are missing or "
            f"damaged, so {self._danger}. Restore one from a backup, or build into a new store."
        )

    def _read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._files.read(name)
        return None

    def _names(self, entry: str) -> list[str]:
        return [f"{self._folder}/{copy}/{entry}" for copy in _COPIES]


def _digest_in(entry: str) -> str:
    return entry.split("-")[1][:64]
