"""A source at an fsspec URL, such as s3://bucket/prefix."""

import posixpath
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cached_property

from mm_assets.errors import SourceError
from mm_assets.io.bucket import Bucket
from mm_assets.io.folder import FileState, wanted_sizes
from mm_assets.io.listings import Listings
from mm_assets.io.s3 import open_bucket


class RemoteFolder:
    is_remote = True

    def __init__(self, url: str, listings: Listings | None = None) -> None:
        """Without `listings`, each question about many files lists their folder afresh."""
        self._listings = listings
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
        listing = self._listings.states(self.location) if self._listings else self._bucket.list("")
        return wanted_sizes(listing, wanted, self.location, leaving_out)

    def entry(self, path: str) -> FileState | None:
        try:
            return self._stamped(self._bucket.state(path))
        except FileNotFoundError:
            return None

    def pictures(self, base: str, paths: Iterable[str]) -> dict[str, FileState | None]:
        paths = list(paths)
        listing = self._listed(paths) if paths else {}
        return {path: self._stamped(listing[path]) if path in listing else None for path in paths}

    def children(self, path: str) -> list[str]:
        if self._listings:
            names = self._listings.states(f"{self._bucket.url}/{path}")
            return [name for name in names if "/" not in name]
        below = map(posixpath.split, self._bucket.list(path))
        return [name for folder, name in below if folder == path]

    def read(self, path: str, start: int, end: int) -> bytes:
        return self._bucket.read(path, start, end - start)

    def read_version(self, path: str, stamp: str, start: int, end: int) -> bytes | None:
        """None if the file is seen to have changed since it had that stamp."""
        return self._bucket.read_version(path, stamp, start, end)

    def _listed(self, paths: list[str]) -> dict[str, FileState]:
        common = posixpath.commonpath(list(map(posixpath.dirname, paths)))
        if not self._listings:
            return self._bucket.list(common)
        # The folder of a file that the user named may hold any amount of other data.
        below = posixpath.join(common, "") if self.only_file else ""
        own = [path.removeprefix(below) for path in paths]
        found = self._listings.states(f"{self._bucket.url}/{below}", own)
        return {below + path: state for path, state in found.items()}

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
