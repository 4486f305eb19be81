"""The folder or bucket of an export. Its marker says what is being written, or that it is whole."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mm_assets.errors import StoreError
from mm_assets.pipeline.build import holder_label
from mm_assets.pipeline.progress import Progress
from mm_assets.store.marker import MARKER, WHOLE, NotAStore, export_marker, export_state, is_empty
from mm_assets.store.releases import readable_current
from mm_assets.store.store import Store

_SCRATCH = "scratch"
_WAIT_SECONDS = 120.0
"""Longer than the lease that a killed export leaves in a bucket."""


class Destination:
    def __init__(self, location: str, origin: Store, key: str) -> None:
        """Refuses a place that holds anything but the export with this key, whole or in part."""
        self._key = key
        if location.startswith("hf://"):
            raise StoreError(
                f'{location} cannot be written. Export to a folder, and send that with "hf upload".'
            )
        try:
            self.store = Store(location, exporting=True)
        except NotAStore:
            raise _occupied(location, "other files") from None
        if _place(self.store).is_relative_to(_place(origin)):
            raise StoreError(f"{location} is within the store. Export to a place outside it.")
        self.is_whole = self._look()

    @contextmanager
    def writing(self, progress: Progress) -> Iterator[None]:
        files = self.store.files
        files.swap(MARKER, None, export_marker(self._key))
        self._look()  # Another program may have been first.
        with files.lock(holder_label("export"), _WAIT_SECONDS, lambda by: progress.say(_waits(by))):
            yield
        # The lock names this user and this host.
        for name in files.list(_SCRATCH):
            files.delete(name)
        files.write(MARKER, export_marker(WHOLE))
        if not self.store.copy:
            with suppress(OSError):
                shutil.rmtree(files.local_folder / _SCRATCH)

    def _look(self) -> bool:
        store, marker = self.store, self.store.read(MARKER)
        state = export_state(marker)
        if state == WHOLE:
            current = readable_current(store)
            if current and current[1].spec.inputs.get("export") == self._key:
                return True
            raise _occupied(store.location, "another export")
        if state not in (None, self._key):
            what = "an unfinished export of another release, or from before an exclusion"
            raise _occupied(store.location, what)
        if state is None and not is_empty(store.files):
            raise _occupied(store.location, "a store" if marker else "other files")
        return False


def _place(store: Store) -> Path:
    return Path(store.location) if store.copy else Path(store.location).expanduser().resolve()


def _waits(holder: str) -> str:
    return f"Waiting for {holder} to end."


def _occupied(location: str, what: str) -> StoreError:
    return StoreError(
        f"{location} holds {what}, so nothing was written. Export to a new or empty place."
    )
