"""What reading a source asks of the place where it lies: a disk, a bucket or the Hub."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Protocol

LINES_SUFFIXES = (".jsonl", ".ndjson")
SHARD_SUFFIXES = (".parquet", *LINES_SUFFIXES)
LFS_POINTER = b"version https://git-lfs"

_DATA_NAME = re.compile(
    r"\.(parquet|pq|jsonl|ndjson|json|csv|tsv|arrow|feather)(\.(gz|bz2|xz|zst|zstd|lz4|zip))?$"
)
_METADATA_NAME = re.compile(r"(dataset_(infos?|dict)|state|config|metadata|croissant)\.json")


@dataclass(frozen=True)
class Entry:
    """A file at one moment."""

    size: int
    stamp: str
    """Changes whenever the bytes may have."""
    changed_at: float
    sha256: str | None = None
    """Where the listing already tells it."""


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

    def data_sizes(self, leaving_out: Collection[str]) -> dict[str, int]:
        """Every file that `is_data` and lies in none of the given locations."""

    def entry(self, path: str) -> Entry | None:
        """None where there is no such file."""

    def pictures(self, base: str, paths: Iterable[str]) -> dict[str, Entry | None]:
        """The `entry` of each path under `base`, less any that a link leads out of `base`."""

    def read(self, path: str, start: int, end: int) -> bytes: ...


def is_data(path: str) -> bool:
    """Whether its name says that a file holds rows, in a format that is read or not."""
    parts = path.lower().split("/")
    return bool(
        _DATA_NAME.search(parts[-1])
        and not _METADATA_NAME.fullmatch(parts[-1])
        and not any(part.startswith(".") for part in parts)
    )


def is_shard(path: str) -> bool:
    return is_data(path) and path.lower().endswith(SHARD_SUFFIXES)
