"""A source at an fsspec URL, such as s3://bucket/prefix."""

import posixpath
from collections.abc import Callable, Collection, Iterable
from datetime import datetime
from functools import cached_property
from typing import Any, TypeVar

from mm_assets.errors import SourceError
from mm_assets.io.folder import FileState, is_hidden
from mm_assets.io.retries import describe, retrying

T = TypeVar("T")

# What the file systems of fsspec call these in a listing, the most telling first.
_VERSION_FIELDS = ("ETag", "etag", "generation", "md5Hash")
_TIME_FIELDS = ("LastModified", "last_modified", "mtime", "updated", "created")


class RemoteFolder:
    is_remote = True

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")

    @cached_property
    def only_file(self) -> str | None:
        name = posixpath.basename(self._url)
        return (
            name
            if "." in name and "/" in self._url.partition("://")[2] and self._entry(self._url)
            else None
        )

    @property
    def location(self) -> str:
        # Failures name the location, so it must be known without asking the server.
        return self._url

    def sizes(self, wanted: Callable[[str], bool], leaving_out: Collection[str]) -> dict[str, int]:
        if self.only_file:
            entry = self._entry(self._url)
            return {self.only_file: entry.size} if entry else {}
        inside = f"{self._url}/"
        closed = tuple(
            f"{other.rstrip('/')}/".removeprefix(inside)
            for other in leaving_out
            if other.rstrip("/").startswith(inside)
        )
        return {
            path: info["size"]
            for path, info in self._listing("").items()
            if wanted(path) and not is_hidden(path) and not f"{path}/".startswith(closed)
        }

    def entry(self, path: str) -> FileState | None:
        return self._entry(self._url_of(path))

    def pictures(self, base: str, paths: Iterable[str]) -> dict[str, FileState | None]:
        listing = self._listing(base)
        return {path: self._as_entry(listing[path]) if path in listing else None for path in paths}

    def read(self, path: str, start: int, end: int) -> bytes:
        url = self._url_of(path)
        return self._ask(lambda: self._files.cat_file(url, start=start, end=end), f"reading {url}")

    @cached_property
    def _files(self) -> Any:
        import fsspec

        protocol = self._url.partition("://")[0]
        try:
            # A remembered listing would hide a shard that has changed.
            return fsspec.filesystem(protocol, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            way_out = "Install mm-assets[s3]." if protocol == "s3" else f"{describe(error)}."
            raise SourceError(f"Nothing installed can read {self._url}. {way_out}") from error

    def _url_of(self, path: str) -> str:
        root = posixpath.dirname(self._url) if self.only_file else self._url
        return f"{root}/{path}"

    def _listing(self, base: str) -> dict[str, dict[str, Any]]:
        url = self._url_of(base)
        found = self._ask(lambda: self._files.find(url, detail=True), f"listing {url}")
        root = self._files._strip_protocol(self._url_of("")).rstrip("/") + "/"
        return {
            name.removeprefix(root): info
            for name, info in found.items()
            if name.startswith(root) and info["type"] == "file"
        }

    def _entry(self, url: str) -> FileState | None:
        try:
            info = self._ask(lambda: self._files.info(url), f"looking at {url}")
        except FileNotFoundError:
            return None
        return self._as_entry(info) if info["type"] == "file" else None

    def _as_entry(self, info: dict[str, Any]) -> FileState:
        version = next((info[name] for name in _VERSION_FIELDS if info.get(name)), None)
        moment = next((info[name] for name in _TIME_FIELDS if info.get(name)), None)
        if info.get("size") is None or not (version or moment):
            raise SourceError(
                f"{self._url} tells neither a version nor a time for its files, so a change would "
                "go unnoticed. Copy the files to a folder or a bucket."
            )
        return FileState(info["size"], f"{info['size']}:{version or moment}", _epoch(moment))

    def _ask(self, request: Callable[[], T], what: str) -> T:
        try:
            return retrying(request, what)
        except (FileNotFoundError, SourceError, TypeError, AttributeError, MemoryError):
            raise
        except Exception as error:
            # Each client has exceptions of its own, and their chain can hold a signed URL.
            raise OSError(describe(error)) from None


def _epoch(moment: datetime | str | float | None) -> float:
    if isinstance(moment, str):
        moment = datetime.fromisoformat(moment)
    return moment.timestamp() if isinstance(moment, datetime) else float(moment or 0)
