"""Reading the URL of a source or a store. Each request is retried, and fails with one message."""

import logging
import os
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from mm_assets.errors import MMAssetsError, SourceError, StoreError
from mm_assets.io.folder import FileState
from mm_assets.io.retries import BUGS, T, describe, retrying, waiting
from mm_assets.threads import map_ahead
from mm_assets.wording import plain

PASSING_STATUSES = {408, 425, 429, 500, 502, 503, 504}
_PAUSES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0)
"""Seconds between attempts: a minute in all, which outlasts the restart of a server."""
_CHUNK_BYTES = 16 << 20
_CHUNKS_AT_ONCE = 4
# What the file systems of fsspec call these in a listing, the most telling first.
_VERSION_FIELDS = ("ETag", "etag", "generation", "md5Hash")
_TIME_FIELDS = ("LastModified", "last_modified", "mtime", "updated", "created")

_log = logging.getLogger(__name__)


class Bucket:
    """Reads from any fsspec URL. Writing takes `S3Bucket`, which has a conditional write."""

    read_only = False

    def __init__(self, url: str, *, is_source: bool = False) -> None:
        """A source's request fails with an `OSError`, which its reader explains for the shard."""
        self.url = url.rstrip("/")
        self.protocol = url.partition("://")[0]
        self._is_source = is_source
        # By process. A forked child keeps its parent's client unused: closing it would close
        # the parent's connections.
        self._clients: dict[int, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_clients": {}}

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        if length == 0:  # HTTP has no empty range.
            return b""
        end = None if length is None else start + length
        return self._ask(lambda: self._read(self._url_of(name), start, end), "reading", name)

    def read_version(self, name: str, stamp: str, start: int, end: int) -> bytes | None:
        """None if the answer shows that the object no longer has that stamp.

        Only S3's shows it. Elsewhere a stamp never comes back, so the next listing tells.
        """
        return self.read(name, start, end - start)

    def chunks(self, name: str, size: int) -> Iterator[bytes]:
        """The object, of about `size` bytes. One that is longer shows by a byte too many."""

        def read(start: int) -> bytes:
            return self.read(name, start, min(_CHUNK_BYTES, size + 1 - start))

        return map_ahead(read, range(0, size + 1, _CHUNK_BYTES), _CHUNKS_AT_ONCE, _CHUNKS_AT_ONCE)

    def state(self, name: str) -> FileState:
        info = self._ask(lambda: self._client.info(self._url_of(name)), "looking at", name)
        if info["type"] != "file":
            raise FileNotFoundError(self._url_of(name))
        return as_state(info["size"], info)

    def marked_state(self, name: str) -> FileState:
        """With the digest that mm-assets noted, if it wrote the object."""
        return self.state(name)

    def list(self, folder: str) -> dict[str, FileState]:
        url = self._url_of(folder)
        found = self._ask(lambda: self._client.find(url, detail=True), "listing", folder)
        root = self._client._strip_protocol(self.url).rstrip("/") + "/"
        return {
            name.removeprefix(root): as_state(info["size"], info)
            for name, info in sorted(found.items())
            if name.startswith(f"{root}{folder}".rstrip("/") + "/") and info["type"] == "file"
        }

    def _read(self, url: str, start: int, end: int | None) -> bytes:
        return self._client.cat_file(url, start=start, end=end)

    @property
    def _client(self) -> Any:
        if os.getpid() not in self._clients:
            self._clients[os.getpid()] = self._connect()
        return self._clients[os.getpid()]

    def _connect(self) -> Any:
        try:
            import fsspec

            # A remembered listing would hide a file that has changed.
            return fsspec.filesystem(self.protocol, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise self._unreadable(describe(error)) from None

    def _unreadable(self, way_out: str) -> MMAssetsError:
        kind = SourceError if self._is_source else StoreError
        return kind(f"Nothing installed can read {self.url}. {way_out}.")

    def _url_of(self, name: str) -> str:
        return f"{self.url}/{name}"

    def _ask(self, request: Callable[[], T], verb: str, name: str) -> T:
        """`request` must be safe to repeat."""
        what = f"{verb} {self._url_of(name)}"
        try:
            with waiting():
                return retrying(request, lambda error, pauses: self._pause(error, pauses, what))
        except (MMAssetsError, FileNotFoundError, *BUGS):
            raise
        except Exception as error:
            # Each client has exceptions of its own, and their chain can hold a signed URL.
            if self._is_source:
                raise OSError(describe(error)) from None
            raise StoreError(self._explain(error, what)) from None

    def _pause(self, error: Exception, pauses: Sequence[float], what: str) -> float:
        if len(pauses) >= len(_PAUSES) or not self._may_pass(error):
            raise error
        _log.warning(plain(f"Trying again after a failure in {what}: {describe(error)}"))
        return _PAUSES[len(pauses)] * random.uniform(0.8, 1.2)

    def _may_pass(self, error: Exception) -> bool:
        broken: tuple[type[Exception], ...] = (ConnectionError, TimeoutError)
        with suppress(ImportError):  # Most of fsspec's file systems speak through it.
            import aiohttp

            broken += (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError)
        return isinstance(error, broken) or getattr(error, "status", None) in PASSING_STATUSES

    def _explain(self, error: Exception, what: str) -> str:
        return f"Failed in {what}: {describe(error).rstrip('.')}. Check the URL and the access."


def as_state(size: int, info: dict[str, Any]) -> FileState:
    """The stamp is empty where the file system tells too little for one."""
    moment = next(filter(None, map(info.get, _TIME_FIELDS)), 0)
    if isinstance(moment, str):
        moment = datetime.fromisoformat(moment)
    seconds = moment.timestamp() if isinstance(moment, datetime) else float(moment)
    # In seconds, since a listing and a look at one file may write the same time differently.
    version = next(filter(None, map(info.get, _VERSION_FIELDS)), seconds)
    return FileState(size, f"{size}:{version}" if version and size is not None else "", seconds)
