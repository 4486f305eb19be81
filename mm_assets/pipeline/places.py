"""Where a row stands, in words that let a user find it."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.store.records import Damaged
from mm_assets.store.source import is_stored, read_list


class RowPlaces:
    """A row from memory is known by its index in its split, since its shard's name is a digest."""

    def __init__(self, inputs: Inputs, partitions: Iterable[PartitionState]) -> None:
        self._starts: dict[str, tuple[str, int]] = {}
        if not (source := inputs.settings.source) or not is_stored(source):
            return
        rows, before = {one.shard.path: one.facts.rows for one in partitions}, Counter[str]()
        # An export has no list, and a stopped build has not counted every shard's rows.
        with suppress(Damaged, KeyError):
            for shard, _ in read_list(inputs.store, source).shards:
                split = shard.partition("-")[0]
                self._starts[shard] = split, before[split]
                before[split] += rows[shard]

    def of(self, shard: str, row: int) -> str:
        if shard not in self._starts:
            return f"{shard}, row {row}"
        split, start = self._starts[shard]
        return f"row {start + row} of {split} ({shard}, row {row})"
