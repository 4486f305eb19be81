"""Local copies of a remote store's files: named by digest, bounded, and shared by processes.

A copy is never changed in place, only unlinked, so a map of it outlives its eviction. Its
modification time is set to a mark once it has been checked, which any later write wipes out, and
its access time says when it was last asked for.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from mm_assets.errors import SettingsError, StoreError
from mm_assets.io.digests import digest_file
from mm_assets.store.files.local import flush
from mm_assets.store.records import FileRef

DEFAULT_GB = 100.0
_CHECKED_NS = 1_000_000_000 * 1_000_000_000
# Evicting a little more than is needed makes a scan of the folder rare.
_AFTER_EVICTION = 0.9
_thread = threading.local()


def user_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME", "")
    return (Path(home) if os.path.isabs(home) else Path.home() / ".cache") / "mm-assets"


class _Pin:
    """A shared lock that keeps a file from eviction for as long as this object lives."""

    def __init__(self, path: Path, flags: int = os.O_RDONLY) -> None:
        self.descriptor = os.open(path, flags, 0o666)
        weakref.finalize(self, os.close, self.descriptor)
        fcntl.flock(self.descriptor, fcntl.LOCK_SH)


@dataclass(frozen=True)
class LocalCopy:
    folder: Path
    limit: int
    """In bytes. Only files that are being fetched or opened can take the folder beyond it."""

    @classmethod
    def at(
        cls, folder: str | os.PathLike[str] | None = None, gb: float = DEFAULT_GB
    ) -> "LocalCopy":
        if not 0 < gb < 1e9:
            raise SettingsError(f"local_copy_gb must be a positive number, not {gb}.")
        place = Path(folder).expanduser().absolute() if folder else user_folder() / "copies"
        return cls(place, int(gb * 1e9))

    def fetch(self, file: FileRef, download: Callable[[], Iterable[bytes]]) -> Path | None:
        """None if the download is not `file`. The path lasts until this thread fetches again."""
        path = self._path(file.sha256)
        _thread.pin = None
        try:
            if not self._pin(path, file):
                with self._locked(file.sha256[:2]):
                    if not self._pin(path, file) and not self._download(path, file, download):
                        return None
        except OSError as error:
            if error.errno is None:
                raise
            raise StoreError(
                f"Cannot keep a copy of {file.name} in {self.folder}: {error.strerror}. Choose "
                "another folder (local_copy, XDG_CACHE_HOME), or a lower local_copy_gb."
            ) from error
        return path

    def keep(self, sha256: str, uploaded: Path) -> None:
        """Moves in a file that this machine has uploaded, if it lies on the same disk."""
        with contextlib.suppress(OSError):
            # A build may write far more than the disk holds, so copies get half of its room.
            room = min(self.limit, shutil.disk_usage(uploaded).free)
            with self._locked("room"):
                replace(self, limit=room)._make_room(uploaded.stat().st_size)
            self._admit(uploaded, self._path(sha256))

    def read(self, name: str, start: int, length: int | None) -> bytes | None:
        """From a store's data file, if a checked copy of it is here."""
        with contextlib.suppress(OSError), self._path(Path(name).stem).open("rb") as file:
            if name.startswith("data/") and os.fstat(file.fileno()).st_mtime_ns == _CHECKED_NS:
                file.seek(start)
                return file.read(length)
        return None

    def evict(self, name: str) -> None:
        """Removes the copy of a store's data file, unless another thread is about to open it."""
        _thread.pin = None
        _evict(self._path(Path(name).stem))

    def forget(self, sha256: str) -> None:
        self._path(sha256).unlink(missing_ok=True)
        self._path(sha256).with_suffix(".partial-copy").unlink(missing_ok=True)

    def doubt(self, sha256: str) -> None:
        """Has a copy hashed again before it is next used."""
        with contextlib.suppress(OSError):
            os.utime(self._path(sha256))

    def _path(self, sha256: str) -> Path:
        return self.folder / f"{sha256}.copy"

    def _pin(self, path: Path, file: FileRef) -> bool:
        try:
            pin = _Pin(path)
            status = path.stat()
            if status.st_ino != os.fstat(pin.descriptor).st_ino or status.st_size != file.size:
                return False
            if status.st_mtime_ns != _CHECKED_NS and digest_file(path) != file.sha256:
                return False
        except FileNotFoundError:
            return False
        with contextlib.suppress(OSError):  # Another user's copy, or a read-only folder.
            os.utime(pin.descriptor, ns=(time.time_ns(), _CHECKED_NS))
        _thread.pin = pin
        return True

    def _download(self, path: Path, file: FileRef, download: Callable[[], Iterable[bytes]]) -> bool:
        part, digest = path.with_suffix(".partial-copy"), hashlib.sha256()
        try:
            with self._locked("room"):
                part.unlink(missing_ok=True)
                self._make_room(file.size)
                pin = _Pin(part, os.O_RDWR | os.O_CREAT)
                os.ftruncate(pin.descriptor, file.size)
            with open(pin.descriptor, "wb", closefd=False) as target:
                for chunk in download():
                    digest.update(chunk)
                    target.write(chunk)
            if digest.hexdigest() != file.sha256:
                return False
            self._admit(part, path)
        finally:
            part.unlink(missing_ok=True)
        _thread.pin = pin
        return True

    def _admit(self, checked: Path, path: Path) -> None:
        flush(checked)
        os.utime(checked, ns=(time.time_ns(), _CHECKED_NS))
        with self._locked("room"):
            os.replace(checked, path)

    def _make_room(self, size: int) -> None:
        """The running total errs only upwards, and is counted afresh when it passes the limit."""
        total = self.folder / "locks" / "total"
        try:
            used = int(total.read_text()) + size
        except (FileNotFoundError, ValueError):
            used = self.limit + 1
        if used > self.limit:
            paths = [*self.folder.glob("*.copy"), *self.folder.glob("*.partial-copy")]
            found = sorted(filter(None, map(_last_use, paths)))
            used = size + sum(length for _, length, _ in found)
            goal = self.limit * _AFTER_EVICTION if used > self.limit else used
            for _, length, path in found:
                if used > goal and _evict(path):
                    used -= length
        total.write_text(str(used))

    @contextlib.contextmanager
    def _locked(self, name: str) -> Iterator[None]:
        (self.folder / "locks").mkdir(parents=True, exist_ok=True)
        with (self.folder / "locks" / name).open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                # Closing is not enough: a child forked meanwhile shares the descriptor.
                fcntl.flock(lock, fcntl.LOCK_UN)


def _last_use(path: Path) -> tuple[int, int, Path] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_atime_ns, status.st_size, path


def _evict(path: Path) -> bool:
    try:
        with path.open("rb+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
    except (BlockingIOError, PermissionError, FileNotFoundError):
        return False
    return True
