"""Streams rows from memory into shards that the store keeps, and gives a build its source.

Shards are cut where a file's partitions would be, by the rows' own hashes, and are named by their
content. So an edit, even one that adds or removes rows, leaves every other shard as it was.
"""

import json
import os
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from mm_assets.encoders.model import Model
from mm_assets.errors import SourceError
from mm_assets.io.digests import digest_file
from mm_assets.pipeline.build import holder_label
from mm_assets.pipeline.progress import Progress
from mm_assets.settings import Settings
from mm_assets.sources.containers.base import type_name
from mm_assets.sources.memory.erasing import Eraser, write_erased
from mm_assets.sources.memory.shards import PackedRow, first_digest, write_shard
from mm_assets.sources.memory.splits import rows_of
from mm_assets.sources.memory.values import packed
from mm_assets.sources.outline import Cutter
from mm_assets.store.excluded import read_exclusions
from mm_assets.store.exclusions import Exclusions
from mm_assets.store.records import FileRef
from mm_assets.store.source import SHARDS, ShardList, keep_list, keep_shard, read_list, shard_files
from mm_assets.store.store import Store
from mm_assets.wording import printable


def store_rows(
    splits: Sequence[tuple[str, Iterable[Any]]], settings: Settings, progress: Progress
) -> str:
    """Returns the value of the setting `source`. It names the rows only once all are stored."""
    store = Store(settings.store)
    # An iterator can be read only once, so a wrong model should show first.
    Model(settings, store.files.memo).contract("tokenizer")

    def wait(holder: str) -> None:
        progress.say(f"Waiting: the store is held by {holder}.")

    lock = store.files.lock(holder_label("storing rows"), settings.lock_timeout, wait)
    with lock, _leaving_nothing_if_stopped(store) as known:
        store.mark()
        exclusions = read_exclusions(store)
        purged = exclusions.by_sign(purged=True)
        eraser = Eraser(exclusions.by_digest(purged=True), settings, store.files.memo)
        progress.start("storing", _stated_length(splits), "rows")
        shards, seen = list[tuple[str, str]](), Counter[str]()
        for split, given in splits:
            with ExitStack() as stack:
                if isinstance(given, Generator):  # Or a second call would build from what is left.
                    stack.callback(given.close)
                rows = _packed_rows(split, given, progress)
                for first in rows:
                    columns: dict[str, str] = {}
                    own = _one_shard(chain([first], rows), settings.partition_rows, columns)
                    kept = (PackedRow(one.digest) if one.digest in purged else one for one in own)
                    with store.temporary() as path:
                        digest = write_shard(path, kept, columns)
                        _erase(path, eraser, store, exclusions)
                        keep_shard(store, digest, path, known.pop(digest, ()))
                    seen[name := f"{split}-{digest[:16]}"] += 1
                    again = f"-{seen[name]}" if seen[name] > 1 else ""
                    shards.append((f"{name}{again}.parquet", digest))
        if not shards:
            raise SourceError("The source has no rows.")
        progress.finish()
        return keep_list(store, ShardList(shards=shards, folder=os.getcwd()))


def starts_alike(splits: Sequence[tuple[str, Iterable[Any]]], store: Store, source: str) -> bool:
    """Whether these rows start as the stored ones that `source` names do. Reads one row."""
    (_, shard), *_ = read_list(store, source).shards
    theirs = first_digest(store.files.fetch(shard_files(store.files.list(SHARDS))[shard][-1]))
    ours = (packed(row, f"Row 0 of {split}") for split, rows in splits for row in rows_of(rows))
    return next((one.digest for one in ours), None) == theirs


def _stated_length(splits: Sequence[tuple[str, Any]]) -> int | None:
    with suppress(TypeError):
        return sum(len(rows) for _, rows in splits)
    return None


def _erase(shard: Path, eraser: Eraser, store: Store, exclusions: Exclusions) -> None:
    if eraser and (found := eraser.find(digest_file(shard), lambda: shard)):
        with store.temporary() as path:
            write_erased(path, shard, found, exclusions)
            path.replace(shard)


@contextmanager
def _leaving_nothing_if_stopped(store: Store) -> Iterator[dict[str, list[FileRef]]]:
    """No list would name the new shards, and no build would look at them for purged content.

    Yields the shards that were there before.
    """
    before = shard_files(store.files.list(SHARDS))
    try:
        yield dict(before)
    except BaseException:
        for rows, files in shard_files(store.files.list(SHARDS)).items():
            for file in () if rows in before else files:
                store.files.delete(file.name)
        raise


def _packed_rows(split: str, given: Iterable[Any], progress: Progress) -> Iterator[PackedRow]:
    number = -1
    for number, row in enumerate(rows_of(given)):
        yield packed(row, f"Row {number} of {split}")
        progress.advance(1)
        progress.tick()
    if number < 0 and not isinstance(given, Sized):
        raise SourceError(
            f"The source gave no rows for {split}. A generator can be read only once: make it anew."
        )


def _one_shard(
    rows: Iterator[PackedRow], mean: int, columns: dict[str, str]
) -> Iterator[PackedRow]:
    """Takes rows up to the next cut, and notes the types of their fields in `columns`."""
    cutter = Cutter(mean)
    for row in rows:
        fields, (files, _) = json.loads(row.fields or ""), json.loads(row.places or "")
        fields.update((place[0], b"") for place in files if len(place) == 1)
        for name, value in fields.items():
            if columns.get(name := printable(name), "null") == "null":
                columns[name] = "number" if type(value) in (int, float) else type_name(value)
        yield row
        if cutter.cuts_after(bytes.fromhex(row.digest), row.size):
            return
