"""A source on a mounted file system."""

import errno
import os
import re
import stat
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, cached_property
from pathlib import Path

from mm_assets.errors import SourceError
from mm_assets.io.digests import settled_stamp
from mm_assets.io.folder import FileState
from mm_assets.settings import is_url

_NO_SUCH_FILE = {errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP}
_FILE_NAME = re.compile(r"\.[A-Za-z]\w{0,7}$")


def is_local(location: str) -> bool:
    return location.startswith("file://") or not is_url(location)


def _absolute(location: str) -> Path:
    # Links stay unresolved: in a Hugging Face cache they are all that gives a file its name.
    return Path(os.path.abspath(os.path.expanduser(location.removeprefix("file://"))))


class LocalFolder:
    is_remote = False

    def __init__(self, location: str) -> None:
        self._named = _absolute(location)

    @cached_property
    def only_file(self) -> str | None:
        return self._named.name if os.path.isfile(self._named) else None

    @cached_property
    def location(self) -> str:
        return str(self._named.parent if self.only_file else self._named)

    def sizes(self, wanted: Callable[[str], bool], leaving_out: Collection[str]) -> dict[str, int]:
        if self.only_file:
            return {self.only_file: self._named.stat().st_size}
        if (self._named / "snapshots").is_dir() and (self._named / "blobs").is_dir():
            raise SourceError(
                f"{self._named} is a Hugging Face cache, which may hold several revisions. "
                f"Name one folder in {self._named / 'snapshots'} as the source."
            )
        closed = {os.path.realpath(_absolute(other)) for other in leaving_out if is_local(other)}
        return dict(_walk(self.location, "", wanted, closed))

    def entry(self, path: str) -> FileState | None:
        file = Path(self.location, path)
        try:
            stamp = settled_stamp(file)
            status = file.stat()
        except OSError as error:
            if error.errno in _NO_SUCH_FILE:
                return None
            raise
        if not stat.S_ISREG(status.st_mode):
            return None
        # An archive can carry a modification time in the future, which nobody should wait for.
        modified = status.st_mtime if status.st_mtime <= time.time() else 0.0
        return FileState(status.st_size, stamp, max(modified, status.st_ctime))

    def emptied_at(self, path: str) -> float:
        """When a file that is not there may last have gone: its nearest folder's change time."""
        folder = next(p for p in Path(self.location, path).parents if p.is_dir())
        return folder.stat().st_ctime

    def pictures(self, base: str, paths: Iterable[str]) -> dict[str, FileState | None]:
        folder = Path(self.location, base).resolve()
        allowed = tuple(os.path.join(home, "") for home in (folder, *_blob_folders(folder)))
        real_folder = cache(os.path.realpath)

        def stays_inside(path: str) -> bool:
            parent, name = os.path.split(os.path.join(self.location, path))
            target = os.path.join(real_folder(parent), name)
            if os.path.islink(target):
                target = os.path.realpath(target)
            return target.startswith(allowed)

        return {path: self.entry(path) for path in paths if stays_inside(path)}

    def children(self, path: str) -> list[str]:
        folder = os.path.join(self.location, path)
        return os.listdir(folder) if os.path.isdir(folder) else []

    def read(self, path: str, start: int, end: int) -> bytes:
        with open(os.path.join(self.location, path), "rb") as file:
            file.seek(start)
            return file.read(end - start)


def _walk(
    folder: str, prefix: str, wanted: Callable[[str], bool], closed: set[str]
) -> Iterator[tuple[str, int]]:
    """Follows links, but never into `closed`, which grows by the way down so that no link loops."""
    closed = closed | {os.path.realpath(folder)}
    with os.scandir(folder) as children:
        for child in children:
            if child.name.startswith(".") or child.name == "lost+found":
                continue
            is_folder = child.is_dir()
            if (
                child.is_symlink()
                and not os.path.exists(child)
                and not _FILE_NAME.search(child.name)
            ):
                raise SourceError(
                    f"{child.path} is a link that leads nowhere, so shards may be missing. "
                    "Mount what it points to, or remove it."
                )
            if not (is_folder or wanted(prefix + child.name)) or os.path.realpath(child) in closed:
                continue
            if is_folder:
                yield from _walk(child.path, f"{prefix}{child.name}/", wanted, closed)
            else:
                # A broken link stays listed, to fail by name rather than leave the cache unseen.
                yield prefix + child.name, child.stat().st_size if child.is_file() else 0


def _blob_folders(folder: Path) -> Iterator[Path]:
    """Where a Hugging Face cache keeps the bytes of a snapshot that holds `folder`."""
    for parent in folder.parents:
        if parent.name == "snapshots":
            repository = parent.parent
            yield repository / "blobs"
            if repository.name.startswith("datasets--"):
                yield repository.parent / "blobs"  # shared between repositories
