"""Where a row stands, in words that let a user find it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Self

from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.store.contents import Contents
from mm_assets.store.records import Damaged
from mm_assets.store.source import is_stored, read_list
from mm_assets.store.store import Store


class RowPlaces:
    """A row from memory is known by its index in its split, since its shard's name is a digest."""

    def __init__(self, store: Store, source: str | None, rows: Mapping[str, int]) -> None:
        """`rows` has the number of rows in each shard."""
        self._starts: dict[str, tuple[str, int]] = {}
        if not source or not is_stored(source):
            return
        before = Counter[str]()
        # An export has no list, and a stopped build has not counted every shard's rows.
        with suppress(Damaged, KeyError):
            for shard, _ in read_list(store, source).shards:
                split = shard.partition("-")[0]
                self._starts[shard] = split, before[split]
                before[split] += rows[shard]

    @classmethod
    def in_work(cls, inputs: Inputs, partitions: Iterable[PartitionState]) -> Self:
        rows = {one.shard.path: one.facts.rows for one in partitions}
        return cls(inputs.store, inputs.settings.source, rows)

    @classmethod
    def in_release(cls, contents: Contents) -> Self:
        rows = {one.shard: one.first_row + one.rows for one in contents.release.partitions}
        return cls(contents.store, contents.provenance.settings["source"], rows)

    def of(self, shard: str, row: int) -> str:
        if shard not in self._starts:
            return f"{shard}, row {row}"
        split, start = self._starts[shard]
        return f"row {start + row} of {split} ({shard}, row {row})"
