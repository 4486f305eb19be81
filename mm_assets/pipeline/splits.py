"""What samples are placed in splits by.

A *unit* is what is counted and ordered within a config: a group, or its pictures alone. A *prompt*
is the same thing by content alone. The two differ only where a layout's groups name their config.
The ledger holds both, so a placement survives the renaming of a config.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from mm_assets.pipeline.inputs import Inputs
from mm_assets.settings import Settings
from mm_assets.sources.facts import Shard
from mm_assets.sources.identity import held_out_split
from mm_assets.store.formats.digests import WHOLE, as_digests, ranks
from mm_assets.store.formats.tables import NO_SPLIT, SPLITS, TRAIN

UNIT_COLUMNS = {
    "group": ("group_id", "prompt_id"),
    "images": ("images_group_id", "images_prompt_id"),
}


def follows_names(facts: Shard, settings: Settings) -> bool:
    """Whether a name in the source can put a partition's rows in a split."""
    return settings.of(facts.dataset).source_splits is not False


def named_split(inputs: Inputs, shard: Shard) -> str | None:
    """The held-out split that a shard's name puts its rows in."""
    split, chosen = held_out_split(shard.own_path), inputs.settings.of(shard.dataset).source_splits
    if split and chosen is None:
        chosen = shard.path not in inputs.drawn_shards
    return split if chosen else None


@dataclass(frozen=True)
class Units:
    """Of each sample."""

    unit: np.ndarray
    prompt: np.ndarray
    worded: np.ndarray
    """Its `prompt_id`, by which a row follows its copy under a held-out name."""
    config: np.ndarray
    follows: np.ndarray
    named: np.ndarray
    """The code of its `named_split`."""


def as_units(partitions: Iterable[tuple[pa.Table, int, bool, str | None]]) -> Units:
    """Each has a table, its config's number, `follows_names` and `named_split`.

    The table holds `UNIT_COLUMNS`, and then `prompt_id` if any row is under a held-out name.
    """
    # A column that repeats the one before it, as in most sources, takes no memory.
    digests: dict[int, bytearray] = {0: bytearray()}
    facts = []
    for samples, config, follows, named in partitions:
        for number in range(1, samples.num_columns):
            if number not in digests and samples[number] != samples[number - 1]:
                digests[number] = digests[max(n for n in digests if n < number)].copy()
        for number, data in digests.items():
            data += as_digests(samples[number], WHOLE).tobytes()
        facts.append((len(samples), config, follows, SPLITS.index(named) if named else NO_SPLIT))
    sizes, *columns = np.array(facts, np.int32).reshape(-1, 4).T
    typed = (one.astype(kind) for one, kind in zip(columns, ("i4", "?", "i1"), strict=True))
    arrays = {number: np.frombuffer(data, WHOLE) for number, data in digests.items()}
    prompt = arrays.get(1, arrays[0])
    return Units(arrays[0], prompt, arrays.get(2, prompt), *(one.repeat(sizes) for one in typed))


def either(codes: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    return np.where(codes == NO_SPLIT, otherwise, codes)


class Ranked:
    """Units and placements, with each digest's rank in its place. A *table* has a code a rank."""

    def __init__(self, units: Units, ledger: np.ndarray, *others: np.ndarray) -> None:
        own = {id(one): one for one in (units.unit, units.prompt, units.worded)}
        found, self.count = ranks(*own.values(), ledger["unit"], *others)
        by_array = dict(zip(own, found, strict=False))
        self.unit, self.prompt = by_array[id(units.unit)], by_array[id(units.prompt)]
        self.worded = by_array[id(units.worded)]
        self.entries, *self.others = found[len(own) :]
        self.drawn, self.once_named = (
            self.first(self.entries[chosen], ledger["split"][chosen])
            for chosen in (~ledger["named"], ledger["named"])
        )
        # The one move that the ledger allows: what has been in `train` stays there.
        self.drawn[self.entries[~ledger["named"] & (ledger["split"] == TRAIN)]] = TRAIN
        self.by_name = self.highest(self.worded, units.named)[self.worded]
        """Of each sample whose prompt lies under a held-out name; `test` if under both."""

    def ever_named(self) -> np.ndarray:
        """The split that a name gave each sample in an earlier release."""
        return either(self.once_named[self.worded], self.once_named[self.prompt])

    def first(self, numbers: np.ndarray, codes: np.ndarray) -> np.ndarray:
        table = np.full(self.count, NO_SPLIT, np.int8)
        table[numbers[::-1]] = codes[::-1]
        return table

    def highest(self, numbers: np.ndarray, codes: np.ndarray) -> np.ndarray:
        table = np.full(self.count, NO_SPLIT, np.int8)
        np.maximum.at(table, numbers, codes)
        return table

    def lowest(self, *placed: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        """Where they disagree on a unit, it counts as trained on."""
        table = np.full(self.count, NO_SPLIT, np.int8)
        for numbers, codes in placed:
            np.minimum.at(table.view(np.uint8), numbers, codes.view(np.uint8))
        return table
