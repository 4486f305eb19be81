"""Requests to the URL of a source or a store. Each is retried, and fails with one message."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from mm_assets.errors import MMAssetsError, SourceError, StoreError
from mm_assets.io.folder import FileState
from mm_assets.io.retries import BUGS, describe, retrying, s3_answer, waiting

T = TypeVar("T")
Guard = Callable[[], None]
"""Called before each attempt at a write, which it forbids by raising."""

_CHUNK_BYTES = 16 << 20
_CHUNKS_AT_ONCE = 4
# What the file systems of fsspec call these in a listing, the most telling first.
_VERSION_FIELDS = ("ETag", "etag", "generation", "md5Hash")
_TIME_FIELDS = ("LastModified", "last_modified", "mtime", "updated", "created")


class Bucket:
    """Reads from any fsspec URL. Writing takes a subclass that has a conditional write."""

    def __init__(self, url: str, *, is_source: bool = False, patient: bool = True) -> None:
        """One that is not `patient` tries each request once.

        A source's request fails with an `OSError`, which its reader explains for the shard.
        """
        self.url = url.rstrip("/")
        self._protocol = url.partition("://")[0]
        self._is_source = is_source
        self._patient = patient
        # By process. A forked child keeps its parent's client unused: closing it would close
        # the parent's connections.
        self._clients: dict[int, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_clients": {}}

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        url, end = self._url_of(name), None if length is None else start + length
        return self._ask(lambda: self._client.cat_file(url, start=start, end=end), "reading", name)

    def chunks(self, name: str, size: int) -> Iterator[bytes]:
        """The object, of about `size` bytes. One that is longer shows by a byte too many."""

        def read(start: int) -> bytes:
            return self.read(name, start, min(_CHUNK_BYTES, size + 1 - start))

        starts = range(0, size + 1, _CHUNK_BYTES)
        with ThreadPoolExecutor(_CHUNKS_AT_ONCE) as pool:
            for first in range(0, len(starts), _CHUNKS_AT_ONCE):
                yield from pool.map(read, starts[first : first + _CHUNKS_AT_ONCE])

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

    def write(self, name: str, data: bytes, guard: Guard | None = None) -> None:
        self.refuse()

    def upload(self, name: str, path: Path, sha256: str | None, guard: Guard | None = None) -> None:
        self.refuse()

    def swap(
        self, name: str, expected: bytes | None, data: bytes, guard: Guard | None = None
    ) -> bool:
        self.refuse()

    def delete(self, name: str, guard: Guard | None = None) -> None:
        self.refuse()

    def read_with_age(self, name: str) -> tuple[bytes, float | None]:
        """The seconds since the object was written, by the server's clock alone, if it tells."""
        return self.read(name), None

    def refuse(self, why: str | None = None) -> NoReturn:
        why = why or f"mm-assets has no conditional write for {self._protocol}://"
        raise StoreError(
            f"{self.url} can be read but not built in: {why}, so two builds could overwrite each "
            "other. Build in a folder or on an S3 server that has one, and copy the store here."
        ) from None

    @property
    def _client(self) -> Any:
        if os.getpid() not in self._clients:
            try:
                self._clients[os.getpid()] = self._connect()
            except (ImportError, ValueError) as error:
                s3 = self._protocol.startswith("s3")
                way_out = 'Install "mm-assets[s3]".' if s3 else f"{describe(error)}."
                kind = SourceError if self._is_source else StoreError
                raise kind(f"Nothing installed can read {self.url}. {way_out}") from None
        return self._clients[os.getpid()]

    def _connect(self) -> Any:
        import fsspec

        # A remembered listing would hide a file that has changed.
        return fsspec.filesystem(self._protocol, use_listings_cache=False)

    def _url_of(self, name: str) -> str:
        return f"{self.url}/{name}"

    def _ask(self, request: Callable[[], T], verb: str, name: str) -> T:
        what = f"{verb} {self._url_of(name)}"
        try:
            with waiting():
                if not self._patient:
                    return request()
                if not self._is_source:
                    self._reach()
                return retrying(request, what)
        except (MMAssetsError, *BUGS):
            raise
        except Exception as error:
            # s3fs calls a missing bucket a missing file, which would pass for an empty store.
            no_store = not self._is_source and s3_answer(error)[1] == "NoSuchBucket"
            if isinstance(error, FileNotFoundError) and not no_store:
                raise
            # Each client has exceptions of its own, and their chain can hold a signed URL.
            if self._is_source:
                raise OSError(describe(error)) from None
            raise StoreError(self._explain(error, what)) from None

    def _reach(self) -> None:
        """May fail early, for a server that is more likely mistyped than restarting."""

    def _explain(self, error: Exception, what: str) -> str:
        return f"Failed in {what}: {describe(error).rstrip('.')}. Check the URL and the access."


def as_state(size: int, info: dict[str, Any]) -> FileState:
    """The stamp is empty where the file system tells too little for one."""
    version = next(filter(None, map(info.get, _VERSION_FIELDS + _TIME_FIELDS)), None)
    moment = next(filter(None, map(info.get, _TIME_FIELDS)), 0)
    if isinstance(moment, str):
        moment = datetime.fromisoformat(moment)
    seconds = moment.timestamp() if isinstance(moment, datetime) else float(moment)
    return FileState(size, f"{size}:{version}" if version and size is not None else "", seconds)
