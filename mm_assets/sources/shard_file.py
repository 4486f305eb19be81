"""One file of a source or an overlay, held to the bytes that it had when it was opened."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

from mm_assets.errors import CHANGED, ShardError
from mm_assets.io.digests import Memo
from mm_assets.io.folder import LFS_POINTER, Folder
from mm_assets.io.ranges import BLOCK_BYTES, RangeFile
from mm_assets.sources.columns import Columns, Unreadable
from mm_assets.sources.containers import json_lines as jsonl
from mm_assets.sources.pictures.files import PictureFiles
from mm_assets.sources.rows import Outline, RawRow, Row

_OUTLINE_VERSION = 1
_LARGEST_LFS_POINTER = 1024


class ShardFile:
    """Opening one that the memo knows reads none of it. Every failure is a `ShardError`."""

    def __init__(self, folder: Folder, path: str, name: str, columns: Columns, memo: Memo) -> None:
        """`name` is what messages call the file."""
        self.name = name
        self._folder = folder
        self._path = path
        self._columns = columns
        self._is_lines = path.lower().endswith((".jsonl", ".ndjson"))
        with self._naming_failures():
            entry = folder.entry(path)
            if entry is None:
                raise Unreadable(
                    f"is missing from {folder.location}, or is a broken link. "
                    "Download or copy it there."
                )
            self._entry = entry
            self.size = entry.size
            self.sha256: str = entry.sha256 or memo.remember(
                ["shard", folder.location, path, entry.stamp], self._hash
            )
            key = [_OUTLINE_VERSION, self.sha256, self._is_lines, folder.is_remote, columns.chosen]
            self.outline = Outline(**memo.remember(["outline", *key], self._outline))
            self._pictures = PictureFiles(folder, path, self.outline.pictures, memo)
        self.pictures_sha256 = self._pictures.sha256

    def require(self, sha256: str, pictures_sha256: str | None) -> None:
        if sha256 != self.sha256:
            raise self._changed()
        if pictures_sha256 != self.pictures_sha256:
            raise ShardError(
                f"A picture file of {self.name} changed during the build. "
                "Build again once the files are still."
            )

    def check_unchanged(self) -> None:
        with self._naming_failures():
            self._check_stamp()
            self._pictures.check_unchanged()

    def rows(self, keys: Collection[str] | None, only: Sequence[int] | None) -> Iterator[Row]:
        """The columns `keys` of the rows `only`, which is sorted. None means all."""
        if self._is_lines:
            raw_rows = jsonl.raw_rows
        else:
            from mm_assets.sources.containers.parquet import raw_rows

        with self._naming_failures(), self._open(in_blocks=self._folder.is_remote) as file:
            yield from map(self._row, raw_rows(file, self._columns, keys, only))

    def _row(self, raw: RawRow) -> Row:
        images = {
            key: self._pictures.cell(cell) if isinstance(cell, str) else cell
            for key, cell in raw.images.items()
        }
        return Row(raw.number, raw.texts, images, raw.fault)

    def _hash(self) -> str:
        digest = hashlib.sha256()
        step = 4 * BLOCK_BYTES if self._folder.is_remote else 2**20
        for start in range(0, self.size, step):
            digest.update(self._read(start, min(start + step, self.size)))
        return digest.hexdigest()

    def _outline(self) -> dict[str, object]:
        small = 0 < self.size < _LARGEST_LFS_POINTER
        if small and self._read(0, self.size).startswith(LFS_POINTER):
            raise Unreadable(
                f'is a Git LFS pointer, not data. Run "git lfs pull" in {self._folder.location}.'
            )
        remote = self._folder.is_remote
        with self._open(in_blocks=remote and self._is_lines) as file:
            if self._is_lines:
                return asdict(jsonl.outline(file, self._columns))
            # Imported late, so that a build with nothing to do never loads Arrow.
            from mm_assets.sources.containers import parquet

            return asdict(parquet.outline(file, self._columns, trust_footer=remote))

    def _open(self, *, in_blocks: bool) -> RangeFile:
        return RangeFile(self.size, self._read, in_blocks=in_blocks)

    def _read(self, start: int, end: int) -> bytes:
        """Checks after each read, so that no byte of a newer file ever reaches a row."""
        with self._naming_failures():
            try:
                data = self._folder.read(self._path, start, end)
            except OSError:
                self._check_stamp()
                raise
            self._check_stamp()
            if len(data) != end - start:
                raise OSError(f"{len(data):,} bytes came where {end - start:,} were asked for")
            return data

    def _check_stamp(self) -> None:
        now = self._folder.entry(self._path)
        if now is None or now.stamp != self._entry.stamp:
            raise self._changed()

    def _changed(self) -> ShardError:
        return ShardError(f"{self.name} {CHANGED}.")

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except Unreadable as error:
            raise ShardError(f"{self.name} {error}") from error
        except OSError as error:
            raise ShardError(
                f"{self.name} cannot be read: {str(error).rstrip('.')}. Check the access to "
                f"{self._folder.location}, and build again."
            ) from error
