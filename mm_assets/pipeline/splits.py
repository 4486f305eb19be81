"""Places samples in splits.

A *unit* is what is counted and ordered within a config: a group, or its pictures alone. A *prompt*
is the same thing by content alone. The two differ only for Zebra-CoT, whose groups name their
config. The ledger holds both, so a placement survives the renaming of a config.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.settings import Settings
from mm_assets.sources.facts import PartitionFacts
from mm_assets.sources.identity import held_out_split
from mm_assets.sources.layouts.zebra import Zebra
from mm_assets.store.formats.tables import PLACEMENTS, SPLITS
from mm_assets.store.ledger import split_of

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
NAMED = "named:"
"""Starts the ledger's entry for a split that a name gave, which `source_splits = false` ignores."""
_NAMES = pa.array(SPLITS)


def follows_names(facts: PartitionFacts, settings: Settings) -> bool:
    """Whether a name in the source can put a partition's rows in a split."""
    chosen = settings.of(facts.dataset).source_splits
    return facts.layout not in (Zebra.name, None) if chosen is None else chosen


def source_split(facts: PartitionFacts, settings: Settings) -> str | None:
    return held_out_split(facts.own_path) if follows_names(facts, settings) else None


def as_units(samples: pa.Table, config: int, follows: bool, named: str | None) -> pa.Table:
    """`samples` has a partition's `UNIT_COLUMNS`. `named` is its `source_split`."""
    count = samples.num_rows
    return pa.table(
        {
            "unit": samples[0],
            # One copy, where the two are the same.
            "prompt": samples[0] if samples[0] == samples[1] else samples[1],
            "config": np.full(count, config, np.int32),
            "follows": np.full(count, follows),
            "named": pa.repeat(pa.scalar(named, pa.string()), count),
        }
    )


def by_name(units: pa.Table) -> Any:
    """The split of each row whose prompt lies under a held-out name; `test` if under both."""
    named = units.filter(units["named"].is_valid()).sort_by("named")
    return split_of(units["prompt"], pa.table({"unit": named["prompt"], "split": named["named"]}))


def by_earlier_name(units: pa.Table, ledger: pa.Table) -> Any:
    """The split that a name once gave each row's prompt."""
    named = ledger.filter(pc.starts_with(ledger["unit"], NAMED))
    prompts = pc.utf8_slice_codeunits(named["unit"], len(NAMED))
    return split_of(units["prompt"], pa.table({"unit": prompts, "split": named["split"]}))


def place(
    units: pa.Table, ledger: pa.Table, settings: Settings, in_draw: np.ndarray | None = None
) -> tuple[pa.Array, pa.Table]:
    """Each row's split, and the entries that make it stick. Other rows only follow their groups."""
    given = pc.coalesce(
        by_name(units), pc.if_else(units["follows"], by_earlier_name(units, ledger), None)
    )
    known = pc.coalesce(given, *(split_of(units[name], ledger) for name in ("unit", "prompt")))
    codes = pc.index_in(known, _NAMES).fill_null(-1).to_numpy().copy()
    provided = pc.unique(units["named"]).to_pylist()
    if in_draw is None or in_draw.all():
        _draw(units, codes, provided, settings)
    elif in_draw.any():
        some, own_codes = units.filter(in_draw), codes[in_draw]
        _draw(some, own_codes, provided, settings)
        codes[in_draw] = own_codes
        twins = pc.index_in(units["prompt"], some["prompt"]).fill_null(-1).to_numpy()
        codes = np.where((codes < 0) & (twins >= 0), own_codes[twins], codes)
    splits = _NAMES.take(pa.array(codes, mask=codes < 0))
    drawn = pc.and_(given.is_null(), splits.is_valid())
    differs = pc.and_(drawn, pc.not_equal(units["unit"], units["prompt"]))
    table = units.select(["unit", "prompt"]).append_column("split", splits)
    named, other = table.filter(given.is_valid()), table.filter(differs)
    own = table.select(["unit", "split"]).filter(drawn)
    entries = [
        (pc.binary_join_element_wise(NAMED, named["prompt"], ""), named["split"]),
        (own["unit"], own["split"]),
        (other["prompt"], other["split"]),
    ]
    return splits, one_split_each([pa.table(list(pair), schema=PLACEMENTS) for pair in entries])


def one_split_each(placements: Sequence[pa.Table]) -> pa.Table:
    """Sorted. Where they disagree on a unit, it counts as trained on."""
    whole = pa.concat_tables(placements)
    # Sorting, since a hash table would hold another copy of every unit.
    rank = pc.rank(whole["unit"], tiebreaker="min").to_numpy()
    order = np.lexsort((pc.index_in(whole["split"], _NAMES), rank))
    return whole.take(order[np.flatnonzero(np.diff(rank[order], prepend=0))])


def _draw(
    units: pa.Table, codes: np.ndarray, provided: Collection[str], settings: Settings
) -> None:
    """Fills in `codes`: in each config, new units make up what `test`, then `validation`, lack."""
    unit, prompt = (
        pc.rank(units[n], tiebreaker="min").to_numpy().astype(np.int64) - 1
        for n in ("unit", "prompt")
    )
    # A unit is a hex digest that starts with its score, so this is score order.
    order, drawn = np.lexsort((unit, units["config"])), np.full(len(codes), -1)
    for rows in np.split(order, np.flatnonzero(np.diff(units["config"].to_numpy()[order])) + 1):
        codes[rows] = np.where(codes[rows] < 0, drawn[prompt[rows]], codes[rows])
        groups = rows[np.flatnonzero(np.diff(unit[rows], prepend=-1))]
        held = np.bincount(codes[groups] + 1, minlength=len(SPLITS) + 1)[1:]
        new = prompt[groups[codes[groups] < 0]]
        new = new[np.sort(np.unique(new, return_index=True)[1])]
        drawn[new], spare, taken = 0, max(0, len(new) - (held[0] == 0)), 0
        for split in ("test", "validation"):
            code = SPLITS.index(split)
            wanted = 0 if split in provided else _target(split, len(groups), settings)
            count = min(max(0, wanted - held[code]), spare - taken)
            drawn[new[taken : taken + count]] = code
            taken += count
        codes[rows] = np.where(codes[rows] < 0, drawn[prompt[rows]], codes[rows])


def _target(split: str, units: int, settings: Settings) -> int:
    fraction, least, most = settings.pick(
        f"{split}_fraction", f"min_{split}_groups", f"max_{split}_groups"
    ).values()
    return min(max(round(units * fraction), least), most) if fraction else 0
