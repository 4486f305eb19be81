"""What a store needs from the place where its files lie."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from mm_assets.io.folder import Entry
from mm_assets.store.files.memo import StoreMemo
from mm_assets.store.records import FileRef


class Files(Protocol):
    """Names are relative and use `/`. Every write is atomic and durable."""

    @property
    def local_folder(self) -> Path:
        """Holds Dagster's history and this machine's scratch files."""

    @property
    def memo(self) -> StoreMemo: ...

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        """Raises `FileNotFoundError`."""

    def write(self, name: str, data: bytes) -> None: ...

    def swap(self, name: str, expected: bytes | None, data: bytes) -> bool:
        """Writes only if the file holds `expected`, where None stands for no file."""

    def adopt(self, name: str, temporary: Path, sha256: str | None = None) -> None:
        """Moves a finished local file in."""

    def touch(self, name: str) -> None:
        """Gives an empty file the present time. It is neither durable nor tried twice."""

    def delete(self, name: str) -> None: ...

    def list(self, folder: str) -> dict[str, Entry]:
        """Every file below a folder, by full name, sorted."""

    def walk(self, folder: str = "") -> Iterator[str]:
        """Names, for a caller that stops early. A folder's name ends in `/`."""

    def digest(self, name: str) -> str | None:
        """Reads the whole file now; None if it is missing. `holds` learns from the result."""

    def holds(self, file: FileRef) -> bool:
        """Whether the file is intact, as far as can be told without reading it once more."""

    def surveying(self) -> AbstractContextManager[None]:
        """For reading many receipts, and asking `holds` of many files, as they are now."""

    def fetch(self, file: FileRef) -> Path:
        """A local path to map or open at once. Raises `Damaged`."""

    def lock(
        self, holder: str, timeout: float, on_wait: Callable[[str], None]
    ) -> AbstractContextManager[None]:
        """The build lock, which a dead process does not keep. Raises `StoreError` on timeout."""

    def lock_holder(self) -> str | None: ...
