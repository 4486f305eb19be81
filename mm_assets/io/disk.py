"""A full disk, or a place that cannot be written, as a message in place of a traceback."""

import errno
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from mm_assets.errors import MMAssetsError, StoreError

_FREE_SPACE = 'Free some space ("mm-assets gc" may help) and try again. Finished work is kept.'
_PERMISSIONS = "Mend the permissions, or choose another place."
_WAYS_OUT = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), _FREE_SPACE),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), _PERMISSIONS),
    **dict.fromkeys((errno.ENAMETOOLONG, errno.EISDIR, errno.ENOTDIR), "Choose another place."),
}


@contextmanager
def explained_disk_errors(store: str) -> Iterator[None]:
    try:
        yield
    except MMAssetsError:
        raise
    except Exception as error:
        cause: BaseException | None = error
        while cause:
            if message := _explain(cause, store):
                raise StoreError(message) from error
            cause = cause.__cause__
        raise


def _explain(error: BaseException, store: str) -> str | None:
    if isinstance(error, OSError) and error.errno in _WAYS_OUT:
        return f"{os.strerror(error.errno)}: {error.filename or store}. {_WAYS_OUT[error.errno]}"
    # Dagster's history shares the disk, and SQLite mostly calls a full one an I/O error.
    name = error.sqlite_errorname if isinstance(error, sqlite3.OperationalError) else ""
    if name.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
        return f"Dagster's history cannot be written ({error}): is the disk full? {_FREE_SPACE}"
    return None
