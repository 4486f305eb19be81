"""Checks that no group straddles splits, and that each is where the ledger or its file puts it."""

from collections import defaultdict
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.lineage.audit.accounting import checked_table
from mm_assets.lineage.audit.evidence import Evidence
from mm_assets.lineage.audit.faults import Faults
from mm_assets.pipeline.splits import UNIT_COLUMNS, as_units, by_earlier_name, by_name
from mm_assets.store.formats.tables import PLACEMENTS, read_table
from mm_assets.store.ledger import ledger_folder, split_of
from mm_assets.store.records import FileRef
from mm_assets.store.releases import Provenance, Release, provenance_name


def check_placements(evidence: Evidence, faults: Faults) -> None:
    release, provenance = evidence.release, evidence.provenance
    if release is None:
        return
    name = release.manifest.name
    ledger = _read_ledger(evidence, release, provenance, faults) if provenance else None
    manifest = checked_table(evidence, release.manifest, ["sample_id", "split"], faults)
    unit, prompt = UNIT_COLUMNS[provenance.settings["split_unit"] if provenance else "group"]
    # Format 1 has no prompts, and so no split that a name gave.
    prompt = prompt if prompt in release.description.tables["samples"] else unit
    parts = []
    for partition in release.partitions:
        columns = list(dict.fromkeys([unit, prompt, "sample_id"]))
        samples = checked_table(evidence, partition.files["samples"], columns, faults)
        if samples is not None:
            units = as_units(samples.select([unit, prompt]), 0, True, partition.source_split)
            parts.append(units.append_column("sample_id", samples["sample_id"]))
    if manifest is None or not parts:
        return
    units = pa.concat_tables(parts)
    split = manifest["split"]
    if units["sample_id"] != manifest["sample_id"]:
        split = split.take(pc.index_in(units["sample_id"], manifest["sample_id"]))

    # A name counts wherever it stands, and a split only of a sample that is listed.
    named, listed = by_name(units), split.is_valid()
    units, split, named = units.filter(listed), split.filter(listed), named.filter(listed)

    def require(holds: Any, fault: str) -> None:
        faults.add_each(name, fault, units["sample_id"].filter(pc.invert(holds)).to_pylist())

    # Ranks, since a hash table would hold another copy of every unit.
    rank = pc.rank(units["unit"], tiebreaker="min")
    placed = pa.table({"unit": rank, "split": split})
    whole = pc.invert(pc.is_in(rank, pc.filter(rank, pc.not_equal(split, split_of(rank, placed)))))
    require(
        whole, f"has {'groups' if unit == 'group_id' else 'split units'} in more than one split"
    )
    require(pc.equal(split, named), "puts rows in another split than their shard's name")
    if ledger is None:
        return
    drawn, once_named = (
        split_of(units["unit"], ledger),
        by_earlier_name(units, ledger),
    )
    by_a_name = pc.or_(named.is_valid(), pc.equal(split, once_named).fill_null(False))
    require(
        pc.or_(by_a_name, pc.equal(split, drawn)), "puts units in another split than the ledger"
    )
    if not release.partial:
        require(pc.or_(by_a_name, drawn.is_valid()), "has units that the ledger lacks")


def _read_ledger(
    evidence: Evidence, release: Release, provenance: Provenance, faults: Faults
) -> pa.Table | None:
    """The placements as of this release. None if some entry has no good copy left."""
    names = release.description.ledger_settings
    folder = ledger_folder({name: provenance.settings.get(name) for name in names})
    copies: dict[str, list[FileRef]] = defaultdict(list)
    for file in provenance.ledger:
        copies[file.name.rpartition("/")[2]].append(file)
    faults.require(
        all(file.name.startswith(f"{folder}/") for file in provenance.ledger)
        and all(len(set(both)) == 2 for both in copies.values()),
        provenance_name(evidence.release_id),
        "does not name both copies of the ledger of its split settings",
    )
    placements = PLACEMENTS.empty_table()
    for _, both in sorted(copies.items()):
        good = next(filter(evidence.has, both), None)
        entry = faults.parse(good.name, partial(read_table, evidence.store, good)) if good else None
        if good is None or entry is None:
            return None
        moved = entry["unit"].filter(
            pc.not_equal(entry["split"], split_of(entry["unit"], placements))
        )
        faults.add_each(good.name, "moves units that an earlier entry placed", moved.to_pylist())
        placements = pa.concat_tables([placements, entry])
    return placements
