"""Gives samples their splits, in keeping with the ledger, to which nothing is added."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.pipeline import splits
from mm_assets.pipeline.inputs import Chain, Inputs
from mm_assets.pipeline.splits import SPLIT_SETTINGS, UNIT_COLUMNS
from mm_assets.store.contents import Contents
from mm_assets.store.formats.tables import PLACEMENTS, read_table
from mm_assets.store.ledger import Ledger
from mm_assets.store.records import Damaged
from mm_assets.store.releases import Provenance, read_release, readable_provenances
from mm_assets.store.store import Store


@dataclass(frozen=True)
class Placed:
    ledger: Ledger
    splits: pa.Array
    """Of each sample. One that is not in the draw has a split only if its group has."""
    entries: pa.Table
    """What a release adds to the ledger."""
    followers: int
    """Samples that are held out because another row of their group is under such a name."""


def place_samples(inputs: Inputs, chains: Sequence[Chain], in_draw: np.ndarray) -> Placed:
    store, settings = inputs.store, inputs.settings
    earlier = readable_provenances(store)
    ledger = Ledger(store, settings.pick(*SPLIT_SETTINGS), [f for p in earlier for f in p.ledger])
    inherited = _inherited(store, ledger, earlier, UNIT_COLUMNS[settings.split_unit][1])
    configs = sorted({chain.shard.config for chain in chains})
    units = pa.concat_tables(
        splits.as_units(
            read_table(store, chain.file("samples"), UNIT_COLUMNS[settings.split_unit]),
            configs.index(chain.shard.config),
            splits.follows_names(chain.facts, settings),
            splits.source_split(chain.facts, settings),
        )
        for chain in chains
    )
    found, entries = splits.place(
        units, pa.concat_tables([ledger.placements, inherited]), settings, in_draw
    )
    following = pc.not_equal(splits.by_name(units), units["named"].fill_null(""))
    if inherited.num_rows:
        entries = splits.one_split_each([entries, inherited])
    return Placed(ledger, found, entries, pc.sum(following).as_py() or 0)


def placements_of(contents: Contents, column: str) -> pa.Table:
    """Each sample's value in `column`, and its split."""
    listed = (table.select([column, "split"]) for _, table in contents.listed([column]))
    return pa.table(pa.concat_tables(listed).columns, schema=PLACEMENTS)


def _inherited(
    store: Store, ledger: Ledger, earlier: Sequence[Provenance], column: str
) -> pa.Table:
    """Format 1 placed groups but not prompts, so the first upgrade reads those off releases."""
    found = []
    for provenance in earlier:
        if any(file.name.startswith(ledger.folder) for file in provenance.ledger):
            with suppress(Damaged):
                release = read_release(store, provenance.release)
                if not release.partial and release.format > 1:
                    return PLACEMENTS.empty_table()
                if not release.partial:
                    found.append(placements_of(Contents(store, release.id), column))
    return splits.one_split_each([PLACEMENTS.empty_table(), *found])
