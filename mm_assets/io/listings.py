"""Listings of folders in buckets, which one build shares among its partitions and its workers."""

from __future__ import annotations

import pickle
import sys
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from mm_assets.io.folder import FileState
from mm_assets.io.s3 import open_bucket

if TYPE_CHECKING:
    import pyarrow as pa

_lent: ContextVar[Listings | None] = ContextVar("listings", default=None)


class Listings:
    """A folder is listed when first asked about, and then not again until `expire`."""

    def __init__(self) -> None:
        self._tables: dict[str, pa.Table | None] = {}
        """By the folder's URL, with its last slash."""
        self._lock = threading.Lock()

    @classmethod
    def lent_or_new(cls) -> Listings:
        return _lent.get() or cls()

    @contextmanager
    def lent(self) -> Iterator[None]:
        """For the checks and the report of a build, which open its source for themselves."""
        before = _lent.get()
        _lent.set(self)
        try:
            yield
        finally:
            _lent.set(before)

    def states(self, url: str, paths: Collection[str] | None = None) -> dict[str, FileState]:
        """Of the files below `url`, or of those among `paths`, which count from there."""
        import pyarrow as pa
        import pyarrow.compute as pc

        url = f"{url.rstrip('/')}/"
        with self._lock:
            top = min(filter(url.startswith, self._tables), key=len, default=url)
            if (table := self._tables.get(top)) is None:
                table = self._tables[top] = _list(top)
        start = url.removeprefix(top)
        if paths is None:
            table = _between(table, start, f"{start}{chr(sys.maxunicode)}")
        else:
            wanted = [start + path for path in paths]
            table = _between(table, min(wanted), max(wanted))
            table = table.filter(pc.is_in(table["path"], pa.array(wanted, pa.large_string())))
        rows = zip(*table.to_pydict().values(), strict=True)
        return {path.removeprefix(start): FileState(*state) for path, *state in rows}

    def expire(self) -> None:
        with self._lock:
            self._tables = dict.fromkeys(self._tables)

    def packed(self) -> bytes:
        """For a worker's `adopt`."""
        with self._lock:
            return pickle.dumps(self._tables)

    def adopt(self, packed: bytes) -> None:
        self._tables = pickle.loads(packed)


def _between(table: pa.Table, first: str, last: str) -> pa.Table:
    """A listing is sorted, so a row's folder of frames is found without a look at all others."""
    paths = table["path"]
    return table[bisect_left(paths, first, key=str) : bisect_right(paths, last, key=str)]


def _list(url: str) -> pa.Table:
    import pyarrow as pa

    text = pa.large_string()
    schema = pa.schema({"path": text, "size": pa.int64(), "stamp": text, "at": pa.float64()})
    found = open_bucket(url, is_source=True).list("")
    fields = (
        [getattr(s, name) for s in found.values()] for name in ("size", "stamp", "changed_at")
    )
    return pa.table([list(found), *fields], schema=schema)
