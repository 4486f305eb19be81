"""Placements that a store's history has, and that its ledger lacks."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np

from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.splits import UNIT_COLUMNS
from mm_assets.settings.fields import SPLIT_SETTINGS
from mm_assets.store.contents import Contents
from mm_assets.store.formats.digests import WHOLE, as_digests, joined, places_in
from mm_assets.store.formats.tables import read_table
from mm_assets.store.ledger import PLACEMENT, as_placements, ledger_folder, open_ledger
from mm_assets.store.records import Damaged
from mm_assets.store.releases import Provenance
from mm_assets.store.store import Store
from mm_assets.store.upgrade.ledgers import ledger_has_prompts

_PICTURES = UNIT_COLUMNS["images"][1]


def inherited_placements(
    inputs: Inputs, partitions: Sequence[PartitionState], earlier: Sequence[Provenance]
) -> np.ndarray:
    """`earlier` are the store's releases, the latest first.

    Placing by pictures goes on from the ledger that placed by groups under the same fractions.
    """
    store, own = inputs.store, inputs.settings.pick(*SPLIT_SETTINGS)
    by_groups, column = own | {"split_unit": "group"}, UNIT_COLUMNS[own["split_unit"]][1]
    folders = (ledger_folder(own), ledger_folder(by_groups))
    related = [
        one
        for one in earlier
        if one.ledger and one.ledger[0].name.startswith(folders) and not one.summary["partial"]
    ]
    found = [_of_releases(store, related, folders[0], column)]
    if own != by_groups:
        expected = [file for provenance in related for file in provenance.ledger]
        found.append(_of_groups(store, partitions, open_ledger(store, by_groups, expected)[1]))
        found += [_of_reworded_rows(store, partitions, latest) for latest in related[:1]]
    return joined(chain(*found), PLACEMENT)


def _of_releases(
    store: Store, related: Sequence[Provenance], folder: str, column: str
) -> Iterator[np.ndarray]:
    """Of those since the last that wrote its prompts to this ledger."""
    for provenance in related:
        with suppress(Damaged):
            contents = Contents(store, provenance.release)
            same_ledger = provenance.ledger[0].name.startswith(folder)
            if same_ledger and ledger_has_prompts(contents.release.format):
                return
            for partition, table in contents.listed([column]):
                if not partition.source_split:
                    yield as_placements(table)


def _of_groups(
    store: Store, partitions: Sequence[PartitionState], ledger: np.ndarray
) -> Iterator[np.ndarray]:
    """The ledger of groups also knows rows whose releases `gc` has removed."""
    yield ledger[ledger["named"]]
    drawn = np.sort(ledger[~ledger["named"]], order="unit")
    units = drawn["unit"].copy()
    for partition in partitions if len(drawn) else ():
        samples = read_table(store, partition.file("samples"), [*UNIT_COLUMNS["group"], _PICTURES])
        for column in UNIT_COLUMNS["group"]:
            places = places_in(as_digests(samples[column], WHOLE), units)
            yield _placed(as_digests(samples[_PICTURES], WHOLE), places, drawn["split"])


def _of_reworded_rows(
    store: Store, partitions: Sequence[PartitionState], latest: Provenance
) -> Iterator[np.ndarray]:
    """A row of an unchanged file keeps its place, whatever a setting makes of its prompt."""
    with suppress(Damaged):
        contents, by_key = Contents(store, latest.release), {one.key: one for one in partitions}
        changed = {
            number: (before, partition)
            for number, before in enumerate(contents.release.partitions)
            if (partition := by_key.get(before.key))
            and not before.source_split
            and partition.file("samples") != before.files["samples"]
        }
        listed = contents.places() if changed else []
        for number, (before, partition) in changed.items():
            key = latest.partition_receipts[before.key]["source_shards"]
            if store.receipt("source_shards", key).summary["sha256"] == partition.facts.sha256:
                indexes, codes = listed[number]
                then = read_table(store, before.files["samples"], ["row"])[0].to_numpy()[indexes]
                now = read_table(store, partition.file("samples"), ["row", _PICTURES])
                rows = now["row"].to_numpy() - partition.facts.first_row
                places = places_in(rows, then - before.first_row)
                yield _placed(as_digests(now[_PICTURES], WHOLE), places, codes)


def _placed(prompts: np.ndarray, places: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """`places` has each prompt's place among `codes`, or -1."""
    found = np.zeros(int((has := places >= 0).sum()), PLACEMENT)
    found["unit"], found["split"] = prompts[has], codes[places[has]]
    return found
