"""What reading a source asks of the place where it lies: a disk, a bucket or the Hub."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class FileState:
    """A file at one moment."""

    size: int
    stamp: str
    """Changes whenever the bytes may have."""
    changed_at: float
    sha256: str | None = None
    """Where the listing already tells it."""
    rows_sha256: str | None = None
    """Of the rows of a shard that the store keeps, which a purge leaves as it is."""


@dataclass(frozen=True)
class Entry:
    size: int
    modified: float


class Folder(Protocol):
    """Paths are relative, with `/`. A failure to reach a file is an `OSError`."""

    @property
    def location(self) -> str:
        """Absolute, and free of credentials."""

    @property
    def only_file(self) -> str | None:
        """The file's name, where the user named a file rather than its folder."""

    @property
    def is_remote(self) -> bool: ...

    def sizes(self, wanted: Callable[[str], bool], leaving_out: Collection[str]) -> dict[str, int]:
        """`wanted` is asked of each path that is not hidden, nor in one of the locations."""

    def entry(self, path: str) -> FileState | None:
        """None where there is no such file."""

    def pictures(self, base: str, paths: Iterable[str]) -> dict[str, FileState | None]:
        """The `entry` of each path under `base`, less any that a link leads out of `base`."""

    def children(self, path: str) -> list[str]:
        """The names of the files in a folder. There are none where there is no such folder."""

    def read(self, path: str, start: int, end: int) -> bytes: ...


def wanted_sizes(
    listing: Mapping[str, FileState],
    wanted: Callable[[str], bool],
    url: str,
    leaving_out: Iterable[str],
) -> dict[str, int]:
    """`Folder.sizes`, from a listing of all that lies below `url`."""
    others = (other.rstrip("/") for other in leaving_out)
    closed = tuple(f"{other}/" for other in others if other.startswith(f"{url}/"))
    return {
        path: state.size
        for path, state in listing.items()
        if "/." not in f"/{path}" and not f"{url}/{path}/".startswith(closed) and wanted(path)
    }
