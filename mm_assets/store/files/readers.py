"""Lets `gc` see which releases are being read, and when each last was.

A shared lock on a release's record needs no write access, and the kernel drops it when the reader
ends. A store at a URL, or on a file system without locks, shows no locks. A reader that may write
also leaves a file, whose time outlasts the reader.
"""

import fcntl
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from mm_assets.errors import StoreError
from mm_assets.settings import is_url
from mm_assets.store.contents import Contents
from mm_assets.store.records import Damaged
from mm_assets.store.releases import CURRENT, current_id, release_name
from mm_assets.store.store import Store

_OPENED = "scratch/opened"
_RENEWAL_SECONDS = 600.0
_due: dict[tuple[str, str], float] = {}


def open_release(
    store: Store, release_id: str, reader: object, check: Callable[[Contents], None]
) -> Contents:
    """A release that `check` refuses does not count as read."""
    try:
        contents = Contents(store, release_id)
    except Damaged as damage:  # The fault may be in the id that `current` holds.
        if store.read(damage.name) is None and current_id(store) == release_id:
            raise Damaged(damage.name, f"is missing, though the file {CURRENT} names it") from None
        raise
    check(contents)
    hold_release(store, release_id, reader)
    _note(store, release_id)
    return contents


def still_reading(store: Store, release_id: str) -> None:
    """Cheap enough for every sample. It is what a reader that is killed leaves behind."""
    if monotonic() >= _due.get((store.location, release_id), 0.0):
        _note(store, release_id)


def hold_release(store: Store, release_id: str, reader: object) -> None:
    """For as long as `reader` lives."""
    if is_url(store.location):
        return
    with suppress(OSError):
        descriptor = os.open(store.files.local_folder / release_name(release_id), os.O_RDONLY)
        weakref.finalize(reader, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)


def is_held(store: Store, release_id: str) -> bool:
    if is_url(store.location):
        return False
    try:
        # NFS grants an exclusive lock only on a file that is open for writing.
        with (store.files.local_folder / release_name(release_id)).open("r+b") as record:
            fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def read_since(store: Store, when: float) -> set[str]:
    """The releases that were read after that time, in epoch seconds."""
    notes = store.files.list(_OPENED).items()
    return {name.removeprefix(f"{_OPENED}/") for name, note in notes if note.modified > when}


def _note(store: Store, release_id: str) -> None:
    _due[store.location, release_id] = monotonic() + _RENEWAL_SECONDS
    with suppress(OSError, StoreError):  # A store that may only be read still opens.
        store.files.touch(f"{_OPENED}/{release_id}")
