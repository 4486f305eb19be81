"""Places samples in splits.

A *unit* is what is counted and ordered within a config: a group, or its pictures alone. A *prompt*
is the same thing by content alone. The two differ only for Zebra-CoT, whose groups name their
config. The ledger holds both, so a placement survives the renaming of a config.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from mm_assets.settings import Settings
from mm_assets.sources.facts import PartitionFacts
from mm_assets.sources.identity import held_out_split
from mm_assets.sources.layouts.zebra import Zebra
from mm_assets.store.formats.digests import WHOLE, as_digests, ranks
from mm_assets.store.formats.tables import NO_SPLIT, SPLITS
from mm_assets.store.ledger import PLACEMENT

SPLIT_SETTINGS = (
    "split_unit",
    "test_fraction",
    "min_test_groups",
    "max_test_groups",
    "validation_fraction",
    "min_validation_groups",
    "max_validation_groups",
)
"""Their values name the ledger. Adding one would start a new ledger in every store."""

UNIT_COLUMNS = {
    "group": ("group_id", "prompt_id"),
    "images": ("images_group_id", "images_prompt_id"),
}
_STEP = 1 << 20


def follows_names(facts: PartitionFacts, settings: Settings) -> bool:
    """Whether a name in the source can put a partition's rows in a split."""
    chosen = settings.of(facts.dataset).source_splits
    return facts.layout not in (Zebra.name, None) if chosen is None else chosen


def source_split(facts: PartitionFacts, settings: Settings) -> str | None:
    return held_out_split(facts.own_path) if follows_names(facts, settings) else None


@dataclass(frozen=True)
class Units:
    """Of each sample."""

    unit: np.ndarray
    prompt: np.ndarray
    config: np.ndarray
    follows: np.ndarray
    named: np.ndarray
    """The code of its `source_split`."""


def as_units(partitions: Iterable[tuple[pa.Table, int, bool, str | None]]) -> Units:
    """Each has its `UNIT_COLUMNS`, its config's number, `follows_names` and `source_split`."""
    units, prompts, facts = bytearray(), None, []
    for samples, config, follows, named in partitions:
        if prompts is None and samples[0] != samples[1]:
            prompts = units.copy()
        units += as_digests(samples[0], WHOLE).tobytes()
        if prompts is not None:
            prompts += as_digests(samples[1], WHOLE).tobytes()
        facts.append((len(samples), config, follows, SPLITS.index(named) if named else NO_SPLIT))
    sizes, *columns = np.array(facts, np.int32).reshape(-1, 4).T
    typed = (one.astype(kind) for one, kind in zip(columns, ("i4", "?", "i1"), strict=True))
    unit = np.frombuffer(units, WHOLE)
    prompt = unit if prompts is None else np.frombuffer(prompts, WHOLE)
    return Units(unit, prompt, *(one.repeat(sizes) for one in typed))


class Ranked:
    """Units and placements, with each digest's rank in its place. A *table* has a code a rank."""

    def __init__(self, units: Units, ledger: np.ndarray, others: np.ndarray) -> None:
        own = [units.unit] if units.prompt is units.unit else [units.unit, units.prompt]
        (*found, self.entries, self.others), self.count = ranks(*own, ledger["unit"], others)
        self.unit, self.prompt = found[0], found[-1]
        self.drawn, self.once_named = (
            self.first(self.entries[chosen], ledger["split"][chosen])
            for chosen in (~ledger["named"], ledger["named"])
        )
        named = np.full(self.count, NO_SPLIT, np.int8)
        np.maximum.at(named, self.prompt, units.named)
        self.by_name = named[self.prompt]
        """Of each sample whose prompt lies under a held-out name; `test` if under both."""

    def first(self, numbers: np.ndarray, codes: np.ndarray) -> np.ndarray:
        table = np.full(self.count, NO_SPLIT, np.int8)
        table[numbers[::-1]] = codes[::-1]
        return table

    def lowest(self, *placed: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        """Where they disagree on a unit, it counts as trained on."""
        table = np.full(self.count, NO_SPLIT, np.int8)
        for numbers, codes in placed:
            np.minimum.at(table.view(np.uint8), numbers, codes.view(np.uint8))
        return table


@dataclass(frozen=True)
class Placing:
    splits: np.ndarray
    """Each sample's code. One that is not in the draw has a split only if its group has."""
    entries: np.ndarray
    """The placements that make them stick, and that the ledger lacks."""
    by_a_name: bool
    """Whether a name gave any its split, now or earlier."""
    followers: int
    """Samples that are held out because another row of their group is under such a name."""


def place(
    units: Units, ledger: np.ndarray, inherited: np.ndarray, settings: Settings, in_draw: np.ndarray
) -> Placing:
    """`inherited` are further placements, which count after the ledger's, and join it."""
    ranked = Ranked(units, ledger, inherited["unit"])
    unit, prompt, handed_down = ranked.unit, ranked.prompt, (ranked.others, inherited["split"])
    given = _either(ranked.by_name, np.where(units.follows, ranked.once_named[prompt], NO_SPLIT))
    known = _either(ranked.drawn, ranked.lowest(handed_down))
    codes = _either(given, _either(known[unit], known[prompt]))
    _draw(units, ranked, codes, in_draw, settings)
    codes = _either(codes, ranked.first(prompt[in_draw], codes[in_draw])[prompt])

    own = np.where(given == NO_SPLIT, codes, NO_SPLIT)
    tables = [
        ranked.lowest((unit, own), (prompt, own), handed_down),
        ranked.lowest((prompt, given)),
    ]
    tables[0][ranked.drawn != NO_SPLIT] = tables[1][ranked.once_named != NO_SPLIT] = NO_SPLIT
    sources = [(unit, units.unit), (prompt, units.prompt), (ranked.others, inherited["unit"])]
    followers = ((ranked.by_name != NO_SPLIT) & (ranked.by_name != units.named)).sum()
    entries = _as_entries(tables, sources[prompt is unit :])
    return Placing(codes, entries, bool((given != NO_SPLIT).any()), int(followers))


def _either(codes: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    return np.where(codes == NO_SPLIT, otherwise, codes)


def _as_entries(
    tables: list[np.ndarray], sources: list[tuple[np.ndarray, np.ndarray]]
) -> np.ndarray:
    """The tables are of drawn splits and of named ones. Each source has ranks and their digests."""
    sizes = [int((table != NO_SPLIT).sum()) for table in tables]
    entries = np.empty(sum(sizes), PLACEMENT)
    for named, (table, own) in enumerate(zip(tables, np.split(entries, sizes[:1]), strict=True)):
        has = table != NO_SPLIT
        own["split"], own["named"], places = table[has], named, has.cumsum(dtype=np.uint32) - 1
        for numbers, digests in sources if len(own) else ():
            for part in (slice(start, start + _STEP) for start in range(0, len(numbers), _STEP)):
                chosen = has[numbers[part]]
                own["unit"][places[numbers[part][chosen]]] = digests[part][chosen]
    return entries


def _draw(
    units: Units, ranked: Ranked, codes: np.ndarray, in_draw: np.ndarray, settings: Settings
) -> None:
    """Fills in `codes`: in each config, new units make up what `test`, then `validation`, lack."""
    unit, prompt = ranked.unit, ranked.prompt
    # A unit's digest starts with its score, so this is score order.
    order = np.argsort(units.config.astype(np.int64) << 32 | unit, kind="stable").astype(np.uint32)
    order, drawn = order[in_draw[order]], np.full(ranked.count, NO_SPLIT, np.int8)
    provided = [split for code, split in enumerate(SPLITS) if code in units.named]
    for rows in filter(len, np.split(order, np.flatnonzero(np.diff(units.config[order])) + 1)):
        codes[rows] = _either(codes[rows], drawn[prompt[rows]])
        groups = rows[np.append(True, np.diff(unit[rows]) != 0)]
        held = np.bincount(codes[groups] + 1, minlength=len(SPLITS) + 1)[1:]
        new = prompt[groups[codes[groups] == NO_SPLIT]]
        if prompt is not unit:
            new = new[np.sort(np.unique(new, return_index=True)[1])]
        drawn[new], spare, taken = 0, max(0, len(new) - (held[0] == 0)), 0
        for split in ("test", "validation"):
            code = SPLITS.index(split)
            wanted = 0 if split in provided else _target(split, len(groups), settings)
            count = min(max(0, wanted - held[code]), spare - taken)
            drawn[new[taken : taken + count]] = code
            taken += count
        codes[rows] = _either(codes[rows], drawn[prompt[rows]])


def _target(split: str, units: int, settings: Settings) -> int:
    fraction, least, most = settings.pick(
        f"{split}_fraction", f"min_{split}_groups", f"max_{split}_groups"
    ).values()
    return min(max(round(units * fraction), least), most) if fraction else 0
