"""Finds excluded images and clips in any field of a stored shard, by content, and erases them.

What is left in a file's place names its exclusion. A row that does not read that field stays a
sample. One that does is rejected, is known by that mark, and is then blanked whole.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from mm_assets.io.digests import Memo, digest_bytes, digest_json
from mm_assets.settings import Settings
from mm_assets.sources.carried import carried_files, pixels_ids, with_marks
from mm_assets.sources.containers.base import ERASED
from mm_assets.sources.memory.shards import PackedRow, read_shard, write_changed
from mm_assets.sources.pictures.values import is_clip
from mm_assets.store.exclusions import Exclusion, Exclusions
from mm_assets.threads import core_count, map_ahead


class Eraser:
    def __init__(self, excluded: Mapping[str, Exclusion], settings: Settings, memo: Memo) -> None:
        """`excluded` is as `Exclusions.by_digest` gives it."""
        self._excluded = {d: one for d, one in excluded.items() if one.kind != "sample"}
        self._kinds = {one.kind for one in self._excluded.values()}
        self._settings, self._memo = settings, memo
        self._sought = digest_json(
            [sorted(self._excluded), settings.decode, settings.max_image_pixels]
        )

    def __bool__(self) -> bool:
        return bool(self._excluded)

    def find(self, sha256: str, fetch: Callable[[], Path]) -> dict[str, Exclusion]:
        """The excluded files that a shard holds, by their digests. `sha256` is of the shard's."""
        if not self or self._memo.get(key := ["holds none", sha256, self._sought]):
            return {}
        threads, files = core_count(), (one for row in read_shard(fetch()) for one in _files(row))
        judged = map_ahead(self._judge, files, threads, 4 * threads)
        if not (found := {digest: one for digest, one in judged if one}):
            self._memo.put(key, True)
        return found

    def _judge(self, data: bytes) -> tuple[str, Exclusion | None]:
        if (sha256 := digest_bytes(data)) in self._excluded:
            return sha256, self._excluded[sha256]
        is_sought = ("video" if is_clip(data) else "image") in self._kinds
        ids = pixels_ids(data, self._settings) if is_sought else []
        return sha256, next(filter(None, map(self._excluded.get, ids)), None)


def write_erased(
    path: Path, old: Path, found: Mapping[str, Exclusion], exclusions: Exclusions
) -> None:
    """Of what `Eraser.find` has found in `old`. The exclusions learn their marks first."""
    marks = {sha256: ERASED + one.digest.encode() for sha256, one in found.items()}
    exclusions.add_purge(one.knowing([digest_bytes(marks[at])]) for at, one in found.items())
    exclusions.save()
    write_changed(path, old, partial(_erased, marks))


def _erased(marks: Mapping[str, bytes], row: PackedRow) -> PackedRow:
    if row.fields is None:
        return row
    files = [marks.get(digest_bytes(file), file) for file in row.files or ()]
    return replace(row, fields=with_marks(row.fields, marks), files=files)


def _files(row: PackedRow) -> Iterator[bytes]:
    yield from row.files or ()
    yield from carried_files(row.fields or "")
