"""Lets `gc` see which releases are being read, through a shared lock on each one's record.

It needs no write access, and the kernel drops it when the reader ends. A store at a URL, or on a
file system without locks, shows no readers.
"""

import fcntl
import os
import weakref
from contextlib import suppress

from mm_assets.settings import is_url
from mm_assets.store.releases import release_name
from mm_assets.store.store import Store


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
