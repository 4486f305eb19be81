"""Gives samples their splits, in keeping with the ledger, to which nothing is added."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from mm_assets.pipeline import splits
from mm_assets.pipeline.inputs import Chain, Inputs
from mm_assets.pipeline.splits import SPLIT_SETTINGS, UNIT_COLUMNS, Placing
from mm_assets.store.contents import Contents
from mm_assets.store.formats.digests import joined
from mm_assets.store.formats.tables import read_table
from mm_assets.store.ledger import PLACEMENT, Ledger, as_placements, open_ledger
from mm_assets.store.records import Damaged
from mm_assets.store.releases import Provenance, read_release, readable_provenances
from mm_assets.store.store import Store


def place_samples(
    inputs: Inputs, chains: Sequence[Chain], in_draw: np.ndarray
) -> tuple[Ledger, Placing]:
    store, settings = inputs.store, inputs.settings
    earlier, columns = readable_provenances(store), UNIT_COLUMNS[settings.split_unit]
    expected = [file for provenance in earlier for file in provenance.ledger]
    ledger, placements = open_ledger(store, settings.pick(*SPLIT_SETTINGS), expected)
    configs = {name: n for n, name in enumerate(sorted({one.shard.config for one in chains}))}
    units = splits.as_units(
        (
            read_table(store, chain.file("samples"), columns),
            configs[chain.shard.config],
            splits.follows_names(chain.facts, settings),
            splits.source_split(chain.facts, settings),
        )
        for chain in chains
    )
    inherited = _inherited(store, ledger, earlier, columns[1])
    return ledger, splits.place(units, placements, inherited, settings, in_draw)


def placements_of(contents: Contents, column: str) -> np.ndarray:
    """Each sample's value in `column`, and its split."""
    return joined((as_placements(table) for _, table in contents.listed([column])), PLACEMENT)


def _inherited(
    store: Store, ledger: Ledger, earlier: Sequence[Provenance], column: str
) -> np.ndarray:
    """Format 1 placed groups but not prompts, so the first upgrade reads those off releases."""
    found = []
    for provenance in earlier:
        if any(file.name.startswith(ledger.folder) for file in provenance.ledger):
            with suppress(Damaged):
                release = read_release(store, provenance.release)
                if not release.partial and release.format > 1:
                    return np.empty(0, PLACEMENT)
                if not release.partial:
                    found.append(placements_of(Contents(store, release.id), column))
    return joined(found, PLACEMENT)
