"""A store: immutable files named by their digest, and the receipts that name them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from mm_assets.errors import StoreError
from mm_assets.io.digests import digest_file
from mm_assets.settings import is_url
from mm_assets.store.exclusions import Exclusions
from mm_assets.store.files.exported import ExportedFiles
from mm_assets.store.files.interface import Files
from mm_assets.store.files.local import LocalFiles, temporary_path
from mm_assets.store.files.local_copy import LocalCopy
from mm_assets.store.files.remote import RemoteFiles
from mm_assets.store.marker import (
    MARKER,
    WHOLE,
    MarkerDamaged,
    NotAStore,
    export_state,
    is_marked,
    marker_bytes,
    marker_damage,
)
from mm_assets.store.purged import Purged
from mm_assets.store.receipts import Receipt, ReferencesRecord, TaskSpec
from mm_assets.store.records import Damaged, FileRef, R, seal, unseal

DATA = "data"
RECEIPTS = "receipts"
REFERENCES = "references"


def receipt_name(stage: str, key: str) -> str:
    return f"{RECEIPTS}/{stage}/{key}.json"


def references_name(entries: FileRef) -> str:
    return f"{REFERENCES}/{entries.name.split('/')[1]}/{entries.sha256}.json"


class Store:
    def __init__(
        self, location: str | Path, copy: LocalCopy | None = None, *, exporting: bool = False
    ) -> None:
        """Creates nothing. Refuses a newer format, and a place that holds other files.

        Only a store at a URL uses `copy`. An export takes no write, unless `exporting`.
        """
        self.location = str(location).removeprefix("file://")
        self.copy = (copy or LocalCopy.at()) if is_url(self.location) else None
        files = (
            RemoteFiles(self.location, self.copy)
            if self.copy
            else LocalFiles(Path(self.location).expanduser().absolute())
        )
        self.files: Files = files
        self._holds: Callable[[FileRef], bool] | None = None
        self.damage = self._look_at_marker(marker := self.read(MARKER))
        """The audit names it and a build mends it. Until then nothing is written."""
        if (state := export_state(marker)) and not exporting:
            if state != WHOLE:
                raise StoreError(
                    f"{self.location} is an export that has not finished. Run the same "
                    '"mm-assets export" again.'
                )
            self.files = ExportedFiles(files, self.location)
        self.files.memo.storable = self._storable

    def _look_at_marker(self, data: bytes | None) -> MarkerDamaged | None:
        if is_marked(data, self.location):
            return None
        try:
            damage = marker_damage(self.files, data, self.location)
        except NotAStore:
            if not self._is_marked():
                raise
            return None
        # A first build may have begun meanwhile. It writes the marker before its other files.
        return None if damage is None or self._is_marked() else damage

    def _is_marked(self) -> bool:
        return is_marked(self.read(MARKER), self.location)

    def _storable(self, value: Any) -> Any:
        if self.damage:
            return None
        return value if isinstance(value, str | int) else self.purged.storable(value)

    @cached_property
    def purged(self) -> Purged:
        """What nothing that is written here may name."""
        return Exclusions(self.files).purged()

    @classmethod
    def existing(cls, location: str | Path, copy: LocalCopy | None = None) -> "Store":
        (store := cls(location, copy)).require_marker()
        return store

    def require_marker(self) -> None:
        if self.damage:
            raise self.damage
        if not self.exists():
            raise StoreError(
                f"There is no store at {self.location}. Name one, or make one with "
                '"mm-assets build".'
            )

    def exists(self) -> bool:
        return self.read(MARKER) is not None or self.damage is not None

    def mark(self) -> None:
        if self.read(MARKER) != marker_bytes():
            self.files.write(MARKER, marker_bytes())
        self.damage = None

    def read(self, name: str) -> bytes | None:
        try:
            return self.files.read(name)
        except FileNotFoundError:
            return None

    def read_record(
        self, kind: type[R], name: str, upgrade: Callable[[dict[str, Any]], Any] | None = None
    ) -> R:
        data = self.read(name)
        if data is None:
            raise Damaged(name, "is missing")
        return unseal(kind, data, name, upgrade)

    def checked(self, file: FileRef) -> Path:
        """On a local disk, and hashed just now. It writes no memo, unless it finds damage."""
        if digest_file(path := self.files.fetch(file)) != file.sha256:
            self.files.digest(file.name)
            raise Damaged(file.name, "does not match its digest")
        return path

    def temporary(self) -> AbstractContextManager[Path]:
        return temporary_path(self.files.local_folder)

    def keep(self, stage: str, temporary: Path, suffix: str, sha256: str | None = None) -> FileRef:
        """Moves a finished draft in under its digest. This also mends a damaged copy."""
        sha256 = sha256 or digest_file(temporary)
        name = f"{DATA}/{stage}/{sha256}{suffix}"
        file = FileRef(name=name, sha256=sha256, size=temporary.stat().st_size)
        if not self.files.holds(file):
            self.files.adopt(name, temporary, sha256)
        return file

    def receipt(self, stage: str, key: str) -> Receipt:
        name = receipt_name(stage, key)
        receipt = self.read_record(Receipt, name)
        if receipt.spec.key != key:
            raise Damaged(name, "is the receipt of other work")
        return receipt

    def references(self, entries: FileRef) -> ReferencesRecord:
        record = self.read_record(ReferencesRecord, references_name(entries))
        if record.entries != entries:
            raise Damaged(references_name(entries), "holds the references of other entries")
        return record

    def files_of(self, receipt: Receipt) -> list[FileRef]:
        """Its outputs, and the files in which its entries lie. Raises `Damaged`."""
        beyond = self.references(receipt.entries).files() if receipt.entries else []
        return [*receipt.outputs.values(), *beyond]

    @contextmanager
    def surveying(self) -> Iterator[None]:
        """For asking `done` of many partitions, which may all share the same segments."""
        with self.files.surveying():
            self._holds = cache(self.files.holds)
            try:
                yield
            finally:
                self._holds = None

    def done(self, spec: TaskSpec) -> Receipt | None:
        """The receipt for this work, if it and all its files are intact."""
        try:
            receipt = self.receipt(spec.stage, spec.key)
            files = self.files_of(receipt)
        except Damaged:
            return None
        return receipt if all(map(self._holds or self.files.holds, files)) else None

    def commit(self, receipt: Receipt) -> Receipt:
        """Returns the receipt that stands: the first one wins, unless it is beyond repair."""
        name, data = receipt_name(receipt.spec.stage, receipt.spec.key), seal(receipt)
        if self.files.swap(name, None, data):
            return receipt
        if first := self.done(receipt.spec):
            return first
        self.files.write(name, data)
        return receipt
