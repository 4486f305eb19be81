"""A store's files in a local or network folder."""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from mm_assets.errors import StoreError
from mm_assets.io.folder import Entry
from mm_assets.store.files.memo import MEMO, StoreMemo
from mm_assets.store.records import Damaged, FileRef

TEMPORARY = "scratch/drafts"
_LOCK = "scratch/locks/build"
_HOLDER = "scratch/locks/build-holder"
# Longer than `lock_holder` keeps the lock to see whether it is free.
_GLANCE_SECONDS = 0.2


class LocalFiles:
    def __init__(self, folder: Path) -> None:
        self.local_folder = folder
        self.memo = StoreMemo(folder / MEMO)

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        try:
            with (self.local_folder / name).open("rb") as file:
                file.seek(start)
                return file.read(-1 if length is None else length)
        except NotADirectoryError:
            raise StoreError(f"{self.local_folder} is a file. A store is a folder.") from None

    def write(self, name: str, data: bytes) -> None:
        with self._written(data) as temporary:
            self.adopt(name, temporary)

    def swap(self, name: str, expected: bytes | None, data: bytes) -> bool:
        path = self.local_folder / name
        if expected is None:
            # Workers race for a receipt, and a hard link lets exactly one of them win.
            with self._written(data) as temporary:
                flush(temporary)
                path.parent.mkdir(parents=True, exist_ok=True)
                try:
                    os.link(temporary, path)
                except OSError:
                    pass  # Another was first, or this disk has no hard links.
                else:
                    flush(path.parent)
                    return True
        if (path.read_bytes() if path.exists() else None) != expected:
            return False
        self.write(name, data)
        return True

    def adopt(self, name: str, temporary: Path, sha256: str | None = None) -> None:
        path = self.local_folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        flush(temporary)
        os.replace(temporary, path)
        flush(path.parent)
        if sha256:
            self.memo.vouch(path, sha256)

    def touch(self, name: str) -> None:
        path = self.local_folder / name
        # Not with all its parents, which would bring back a store that has been deleted.
        for folder in (path.parent.parent, path.parent):
            folder.mkdir(exist_ok=True)
        path.touch()

    def delete(self, name: str) -> None:
        path = self.local_folder / name
        path.unlink(missing_ok=True)
        if name.count("/") > 2:
            with contextlib.suppress(OSError):
                path.parent.rmdir()

    def list(self, folder: str) -> dict[str, Entry]:
        def refuse(error: OSError) -> None:
            # Exclusions that this user may not read must not pass for none.
            if isinstance(error, PermissionError):
                raise StoreError(f"{error.filename} cannot be listed. Mend its permissions.")

        entries = {}
        for parent, _, names in os.walk(self.local_folder / folder, onerror=refuse):
            prefix = Path(parent).relative_to(self.local_folder).as_posix()
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    status = os.stat(os.path.join(parent, name))
                    entries[f"{prefix}/{name}"] = Entry(status.st_size, status.st_mtime)
        return dict(sorted(entries.items()))

    def walk(self, folder: str = "") -> Iterator[str]:
        for parent, folders, names in os.walk(self.local_folder / folder):
            prefix = Path(parent).relative_to(self.local_folder)
            yield from ((prefix / name).as_posix() for name in sorted(names))
            yield from (f"{(prefix / name).as_posix()}/" for name in sorted(folders))

    def digest(self, name: str) -> str | None:
        try:
            return self.memo.file_digest(self.local_folder / name, reread=True)
        except FileNotFoundError:
            return None

    def holds(self, file: FileRef) -> bool:
        try:
            return self.memo.file_digest(self.local_folder / file.name) == file.sha256
        except FileNotFoundError:
            return False

    def surveying(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def fetch(self, file: FileRef) -> Path:
        path = self.local_folder / file.name
        try:
            size = path.stat().st_size
        except FileNotFoundError:
            raise Damaged(file.name, "is missing") from None
        if size != file.size:
            raise Damaged(file.name, f"has {size} bytes, not {file.size}")
        return path

    @contextlib.contextmanager
    def lock(self, holder: str, timeout: float, on_wait: Callable[[str], None]) -> Iterator[None]:
        lock = FileLock(self.local_folder / _LOCK, thread_local=False)
        try:
            try:
                lock.acquire(timeout=_GLANCE_SECONDS)
            except Timeout:
                on_wait(self._holder())
                lock.acquire(timeout=timeout)
        except Timeout:
            raise StoreError(
                f"{self.local_folder} is held by {self._holder()}. "
                "Wait for it to end, or raise lock_timeout."
            ) from None
        try:
            # Only a build that died leaves temporary files, and they may be what fills the disk.
            clear_drafts(self.local_folder)
            try:
                self.write(_HOLDER, holder.encode())
            except OSError:  # On a full disk the lock must still be had, for `gc`.
                (self.local_folder / _HOLDER).unlink(missing_ok=True)
            yield
        finally:
            lock.release()

    def lock_holder(self) -> str | None:
        if not (self.local_folder / _LOCK).parent.exists():
            return None
        try:
            with FileLock(self.local_folder / _LOCK, timeout=0):
                return None
        except Timeout:
            return self._holder()

    def _holder(self) -> str:
        try:
            return self.read(_HOLDER).decode()
        except FileNotFoundError:
            return "another build"

    @contextlib.contextmanager
    def _written(self, data: bytes) -> Iterator[Path]:
        with temporary_path(self.local_folder) as temporary:
            temporary.write_bytes(data)
            yield temporary


@contextlib.contextmanager
def temporary_path(local_folder: Path) -> Iterator[Path]:
    """A new path for a file or a folder. What is still there at the end is removed."""
    path = local_folder / TEMPORARY / uuid.uuid4().hex
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield path
    finally:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def drafts(local_folder: Path) -> list[Path]:
    """Those that `temporary_path` has named, and no file that a user has put among them."""
    found = sorted((local_folder / TEMPORARY).glob("*"))
    return [path for path in found if re.fullmatch("[0-9a-f]{32}", path.name)]


def clear_drafts(local_folder: Path) -> None:
    for path in drafts(local_folder):
        with contextlib.suppress(OSError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
