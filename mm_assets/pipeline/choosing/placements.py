"""Reads what places a store's samples: its ledger, to which nothing is added, and its tables."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from mm_assets.pipeline import splits
from mm_assets.pipeline.choosing.inherited import inherited_placements
from mm_assets.pipeline.choosing.placing import Links, Placements, place
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.matching.copies import find_copies, picture_uses
from mm_assets.pipeline.splits import UNIT_COLUMNS
from mm_assets.settings.fields import SPLIT_SETTINGS
from mm_assets.store.formats.tables import read_table
from mm_assets.store.ledger import Ledger, open_ledger
from mm_assets.store.releases import readable_provenances


def place_samples(
    inputs: Inputs, partitions: Sequence[PartitionState], in_draw: np.ndarray
) -> tuple[Ledger, Placements]:
    store, settings = inputs.store, inputs.settings
    earlier = readable_provenances(store)
    expected = [file for provenance in earlier for file in provenance.ledger]
    ledger, placements = open_ledger(store, settings.pick(*SPLIT_SETTINGS), expected)
    inherited = inherited_placements(inputs, partitions, earlier)
    named = [splits.named_split(inputs, partition.shard) for partition in partitions]
    by_names = any(named) or placements["named"].any() or inherited["named"].any()
    columns = [*UNIT_COLUMNS[settings.split_unit], *["prompt_id"] * bool(by_names)]
    configs = {name: n for n, name in enumerate(sorted({one.shard.config for one in partitions}))}
    units = splits.as_units(
        (
            read_table(store, partition.file("samples"), list(set(columns))).select(columns),
            configs[partition.shard.config],
            splits.follows_names(partition.facts, settings),
            split,
        )
        for partition, split in zip(partitions, named, strict=True)
    )
    links = None
    if settings.split_unit == "images":
        search = partial(find_copies, inputs, partitions) if inputs.new_rows else _no_copies
        links = Links(*picture_uses(inputs, partitions), search)
    return ledger, place(units, placements, inherited, settings, in_draw, links)


def _no_copies(samples: np.ndarray) -> np.ndarray:
    return np.empty((2, 0), samples.dtype)
