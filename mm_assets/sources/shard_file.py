"""One file of a source or an overlay, held to the bytes that it had when it was opened."""

import gzip
import hashlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from operator import itemgetter
from typing import Any

from mm_assets.conversation import Stretch
from mm_assets.errors import ShardChanged, ShardError, working_on
from mm_assets.io.digests import Memo, digest_json
from mm_assets.io.folder import LFS_POINTER, Folder
from mm_assets.io.ranges import BLOCK_BYTES, open_ranges
from mm_assets.sources import outline as outlines
from mm_assets.sources.captions import CaptionLines
from mm_assets.sources.clips import files as clip_files
from mm_assets.sources.containers import container_of, is_always_a_shard
from mm_assets.sources.containers.base import (
    GZIP_DAMAGE,
    Broken,
    Container,
    Piece,
    Record,
    Unreadable,
)
from mm_assets.sources.identity import partition_key
from mm_assets.sources.layouts import LAYOUT_SETTINGS, RECOGNITION_SETTINGS, Layouts
from mm_assets.sources.layouts.base import Layout
from mm_assets.sources.memory.folder import StoredFolder
from mm_assets.sources.outline import Head, Outline, Survey
from mm_assets.sources.pictures.files import PictureFiles
from mm_assets.sources.pictures.roots import PictureRoot, find_root
from mm_assets.sources.side_files import Descriptions
from mm_assets.threads import once

_OUTLINE_VERSION = 7
_LARGEST_LFS_POINTER = 1024


class ShardFile:
    """What the memo knows of it is not read again. Every failure is a `ShardError`."""

    def __init__(
        self,
        folder: Folder,
        path: str,
        name: str,
        layouts: Layouts,
        memo: Memo,
        image_root: Folder | None = None,
        descriptions: Descriptions | None = None,
        captions: CaptionLines | None = None,
    ) -> None:
        """`name` is what messages call the file. `captions` stand for one that is a folder."""
        self.name = name
        self._folder, self._path, self._memo = folder, path, memo
        self._image_root, self._holder = image_root, captions or folder
        with self._naming_failures():
            state = self._holder.entry(path)
            if state is None:
                raise Unreadable(
                    f"is missing from {folder.location}, or is a broken link. "
                    "Download or copy it there."
                )
            entry = descriptions.of(path) if descriptions else None
            self.layouts = layouts.described(entry)
        self.description = None if entry is None else digest_json(entry)
        """The digest of its entry in a `dataset_info.json`."""
        self._state, self.size = state, state.size
        self._identity = [folder.location, path, state.stamp]
        chosen = layouts.settings.pick(*RECOGNITION_SETTINGS)
        content = [path, state.sha256] if state.sha256 else self._identity
        self._head_key = ["head", _OUTLINE_VERSION, *content, chosen, self.description]

    @once
    def head(self) -> Head:
        def look() -> Head:
            folder = self._folder.location
            small = 0 < self.size < _LARGEST_LFS_POINTER
            if small and self._read(0, self.size).startswith(LFS_POINTER):
                pointer = f'is a Git LFS pointer, not data. Run "git lfs pull" in {folder}.'
                return Head(fault=pointer, damaged=True)
            try:
                with working_on(self.name), self._container(in_blocks=False) as container:
                    return outlines.read_head(
                        container,
                        self.name,
                        self.layouts,
                        patient=is_always_a_shard(self._path),
                        trust_footer=self._folder.is_remote,
                    )
            except Unreadable as fault:
                return Head(fault=str(fault), damaged=isinstance(fault, Broken))

        return Head(**self._memo.remember(self._head_key, lambda: asdict(look())))

    @once
    def layout(self) -> Layout | None:
        """None for a file with no rows."""
        with self._naming_failures():
            if (head := self.head()).fault:
                raise Unreadable(head.fault)
            return None if head.columns is None else self.layouts.recognise(head.columns)

    @once
    def sha256(self) -> str:
        def read_through() -> str:
            digest = hashlib.sha256()
            step = 4 * BLOCK_BYTES if self._folder.is_remote else 2**20
            for start in range(0, self.size, step):
                digest.update(self._read(start, min(start + step, self.size)))
            return digest.hexdigest()

        return self._state.sha256 or self._memo.remember(["shard", *self._identity], read_through)

    @once
    def outline(self) -> Outline:
        if (layout := self.layout()) is None:
            return Outline({}, [[0, 0, None]])
        if (head := self.head()).columns and head.rows is not None:
            with self._naming_failures():
                layout.check(head.columns, in_every_row=True)
            return Outline(head.columns, [[0, head.rows, None]], embeds=True)

        def scan() -> dict[str, Any]:
            streamed = not self._path.lower().endswith((".parquet", ".pq"))
            with self._container(self._folder.is_remote and streamed) as container:
                surveyed = outlines.surveys(container, self.name, layout)
                return vars(outlines.make_outline(container.schema(), surveyed, layout))

        with self._naming_failures(), working_on(self.name):
            return Outline(**self._memo.remember(self._outline_key(), scan))

    def pieces(self) -> Iterator[Piece]:
        """For other processes to `survey`, if it is local JSON Lines with no outline yet."""
        suits = not self._folder.is_remote and self._path.lower().endswith((".jsonl", ".ndjson"))
        if suits and not self.is_outlined() and self.layout():
            with self._naming_failures(), self._container(in_blocks=False) as container:
                yield from container.pieces()

    def survey(self, sha256: str, piece: Piece) -> list[Survey]:
        """`sha256` is that of the file in which the piece was found."""
        if self.sha256() != sha256 or not (layout := self.layout()):
            raise ShardChanged(self.name)
        with self._naming_failures(), self._container(in_blocks=False) as container:
            return list(outlines.surveys(container, self.name, layout, piece))

    def remember_outline(self, surveyed: Iterable[Survey]) -> None:
        """From the surveys of all its pieces."""
        layout = self.layout()
        assert layout
        with self._naming_failures():
            outline = outlines.make_outline(None, surveyed, layout)
        self._memo.put(self._outline_key(), vars(outline))

    def rows_without_layout(self) -> int:
        """How many rows it has if its fields fit no layout, and otherwise 0."""
        columns = self.head().columns
        # A tar of nothing but pictures is an archive.
        if not columns or columns.keys() <= {"image", "images"}:
            return 0
        if self.layouts.fitting(columns) and not self.layouts.lack_replies(columns):
            return 0

        def count() -> int:
            rows = 0
            with suppress(Unreadable), self._container(self._folder.is_remote) as container:
                for _ in container.records(None, None, ()):
                    rows += 1
            return rows

        return self._memo.remember(["rows", _OUTLINE_VERSION, *self._identity], count)

    def is_outlined(self) -> bool:
        """Whether `layout` and `outline` would read nothing."""
        if self._memo.get(self._head_key) is None:
            return False
        if self.layout() is None or self.head().rows is not None:
            return True
        hashed = self._state.sha256 or self._memo.get(["shard", *self._identity])
        return bool(hashed and self._memo.get(self._outline_key()))

    def partition_digest(self, number: int) -> str:
        ranges = self.outline().ranges
        return ranges[number][2] if len(ranges) > 1 else self._state.rows_sha256 or self.sha256()

    @once
    def root(self) -> PictureRoot:
        outline = self.outline()
        with self._naming_failures():
            if isinstance(self._folder, StoredFolder):
                return self._folder.root(self._image_root, outline.some_paths, not outline.embeds)
            return find_root(
                self._folder, self._path, self._image_root, outline.some_paths, not outline.embeds
            )

    def pictures(self, number: int) -> PictureFiles:
        """Of the partition `number`."""
        layout, outline = self.layout(), self.outline()
        first, count, _ = rows = outline.ranges[number]
        paths = []
        if layout and outline.some_paths:
            paths = self._memo.remember(
                self._outline_key(rows),
                lambda: outlines.paths_of(self.records(range(first, first + count)), layout),
            )
        with self._naming_failures():
            return PictureFiles(self.root(), partition_key(self._path, number), paths, self._memo)

    def records(self, wanted: Sequence[int], skipped: Sequence[str] = ()) -> Iterator[Record]:
        """`wanted` is sorted, and has no number twice."""
        layout, outline = self.layout(), self.outline()
        if not wanted or layout is None:
            return
        before = bisect_right(outline.marks, wanted[0], key=itemgetter(0))
        mark = outline.marks[before - 1] if before else None
        with self._naming_failures(), self._container(self._folder.is_remote) as container:
            records = container.records(wanted, mark, skipped)
            for number in wanted:
                with working_on(f"{self.name}, row {number}"):
                    while (record := next(records)).number != number:
                        pass
                yield record

    def is_unchanged(self) -> bool:
        with self._naming_failures():
            now = self._holder.entry(self._path)
        return now is not None and now.stamp == self._state.stamp

    def check_unchanged(self) -> None:
        if not self.is_unchanged():
            raise ShardChanged(self.name)

    def _outline_key(self, *more: Any) -> list[Any]:
        layout, chosen = (
            self.layout(),
            self.layouts.settings.pick(*LAYOUT_SETTINGS, "partition_rows"),
        )
        assert layout
        reading = [layout.name, chosen, self.description, layout.held_out]
        container = [self._path.partition(".")[2], self._folder.is_remote]
        return ["outline", _OUTLINE_VERSION, self.sha256(), container, reading, *more]

    @contextmanager
    def _container(self, in_blocks: bool) -> Iterator[Container]:
        is_stored = isinstance(self._folder, StoredFolder)
        kind = StoredFolder.container() if is_stored else container_of(self._path)
        assert kind
        with open_ranges(self.size, self._read, in_blocks=in_blocks) as file:
            try:
                is_packed = self._path.lower().endswith(".gz")
                container = kind(gzip.GzipFile(fileobj=file) if is_packed else file)
                container.stretch = None if is_packed else self._stretch
                yield container
            except GZIP_DAMAGE as error:
                raise Broken(f"is damaged gzip ({error}). Download or copy it again.") from error
            except UnicodeError as error:
                raise Unreadable("is damaged text. Save it again as UTF-8.") from error

    def _stretch(self, start: int, size: int) -> Stretch:
        is_remote = self._folder.is_remote
        read = clip_files.in_blocks(self._read, start, start + size) if is_remote else self._read
        return Stretch(read, start, size)

    def _read(self, start: int, end: int) -> bytes:
        """Checks after each read, so that no byte of a newer file ever reaches a row."""
        with self._naming_failures():
            try:
                data = self._holder.read(self._path, start, end)
            finally:
                self.check_unchanged()
            if len(data) != end - start:
                raise OSError(f"{len(data):,} bytes came where {end - start:,} were asked for")
            return data

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except Unreadable as error:
            raise ShardError(f"{self.name} {error}") from error
        except OSError as error:
            raise ShardError(
                f"{self.name} cannot be read: {str(error).rstrip('.')}. Check the access to "
                f"{self._folder.location}, and try again."
            ) from error
