"""A source at an fsspec URL, such as s3://bucket/prefix."""

import posixpath
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cached_property

from mm_assets.errors import SourceError
from mm_assets.io.bucket import Bucket
from mm_assets.io.folder import FileState, wanted_sizes
from mm_assets.io.s3 import open_bucket


class RemoteFolder:
    is_remote = True

    def __init__(self, url: str) -> None:
        # Failures name the location, so it must be known without asking the server.
        self.location = url.rstrip("/")

    @cached_property
    def only_file(self) -> str | None:
        parent, _, name = self.location.rpartition("/")
        if "." in name and not parent.endswith("/"):
            with suppress(FileNotFoundError):
                open_bucket(parent, is_source=True).state(name)
                return name
        return None

    def sizes(self, wanted: Callable[[str], bool], leaving_out: Collection[str]) -> dict[str, int]:
        if name := self.only_file:
            return {name: self._bucket.state(name).size}
        return wanted_sizes(self._bucket.list(""), wanted, self.location, leaving_out)

    def entry(self, path: str) -> FileState | None:
        try:
            return self._stamped(self._bucket.state(path))
        except FileNotFoundError:
            return None

    def pictures(self, base: str, paths: Iterable[str]) -> dict[str, FileState | None]:
        paths = list(paths)
        folders = [posixpath.dirname(path) for path in paths]
        listing = self._bucket.list(posixpath.commonpath(folders)) if paths else {}
        return {path: self._stamped(listing[path]) if path in listing else None for path in paths}

    def children(self, path: str) -> list[str]:
        below = map(posixpath.split, self._bucket.list(path))
        return [name for folder, name in below if folder == path]

    def read(self, path: str, start: int, end: int) -> bytes:
        return self._bucket.read(path, start, end - start)

    @cached_property
    def _bucket(self) -> Bucket:
        root = posixpath.dirname(self.location) if self.only_file else self.location
        return open_bucket(root, is_source=True)

    def _stamped(self, state: FileState) -> FileState:
        if not state.stamp:
            raise SourceError(
                f"{self.location} tells neither a version nor a time for its files, so a change "
                "would go unnoticed. Copy the files to a folder or a bucket."
            )
        return state
