"""Checks that no group straddles splits, and that each is where the ledger or its file puts it."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from mm_assets.lineage.audit.accounting import checked_table
from mm_assets.lineage.audit.evidence import Evidence
from mm_assets.lineage.audit.faults import Faults
from mm_assets.pipeline.splits import UNIT_COLUMNS, Ranked, as_units
from mm_assets.store.formats.digests import as_hex
from mm_assets.store.formats.tables import NO_SPLIT, TRAIN, read_table, split_codes
from mm_assets.store.ledger import PLACEMENT, as_placements, ledger_folder
from mm_assets.store.records import FileRef
from mm_assets.store.releases import Provenance, Release, provenance_name


def check_placements(evidence: Evidence, faults: Faults) -> None:
    release, provenance = evidence.release, evidence.provenance
    if release is None:
        return
    name, read = release.manifest.name, _read_ledger(evidence, release, provenance, faults)
    ledger, entries = read or (np.empty(0, PLACEMENT), {})
    unit, prompt = UNIT_COLUMNS[provenance.settings["split_unit"] if provenance else "group"]
    # Format 1 has no prompts, and so no split that a name gave.
    stored = release.description.tables["samples"]
    names = [name if name in stored else unit for name in (unit, prompt, "prompt_id")]
    # Only a name needs the wording, which takes memory.
    by_names = ledger["named"].any() or any(one.source_split for one in release.partitions)
    names = names if by_names else names[:2]
    sizes: list[int] = []

    def partitions() -> Iterator[tuple[pa.Table, int, bool, str | None]]:
        for partition in release.partitions:
            columns = list(dict.fromkeys(names))
            samples = checked_table(evidence, partition.files["samples"], columns, faults)
            sizes.append(0 if samples is None else samples.num_rows)
            if samples is not None:
                yield samples.select(names), 0, True, partition.source_split

    ranked = Ranked(as_units(partitions()), ledger)
    first = ranked.first(ranked.entries[~ledger["named"]], ledger["split"][~ledger["named"]])
    first = np.where(ledger["named"], ranked.once_named[ranked.entries], first[ranked.entries])
    moves = (first != ledger["split"]) & (ledger["split"] != TRAIN)
    for entry, span in entries.items():
        moved = ledger["unit"][span][moves[span]]
        faults.add_each(
            entry, "moves units that an earlier entry placed", as_hex(moved).to_pylist()
        )
    starts = np.cumsum([0, *sizes])
    if (split := _splits(evidence, release, starts, faults)) is None:
        return
    # A name counts wherever it stands, and a split only of a sample that is listed.
    listed, named = split != NO_SPLIT, ranked.by_name != NO_SPLIT

    def refuse(wrong: np.ndarray, fault: str) -> None:
        places, ids = np.flatnonzero(wrong & listed), []
        for partition, start, own in zip(
            release.partitions,
            starts,
            np.split(places, places.searchsorted(starts[1:])),
            strict=False,
        ):
            if len(own):
                table = read_table(evidence.store, partition.files["samples"], ["sample_id"])
                ids += table[0].take(own - start).to_pylist()
        faults.add_each(name, fault, ids)

    # A name takes only rows of the same wording with it, and so may part a unit.
    unnamed = listed & ~named & (split != ranked.ever_named())
    lowest = ranked.lowest((ranked.unit[unnamed], split[unnamed]))
    straddles = np.zeros(ranked.count, np.bool_)
    straddles[ranked.unit[unnamed & (split != lowest[ranked.unit])]] = True
    noun = "groups" if unit == "group_id" else "split units"
    refuse(straddles[ranked.unit], f"has {noun} in more than one split")
    refuse(named & (split != ranked.by_name), "puts rows in another split than their shard's name")
    if read:
        drawn = ranked.drawn[ranked.unit]
        lacking = drawn == NO_SPLIT
        refuse(unnamed & ~lacking & (split != drawn), "puts units in another split than the ledger")
        if not release.partial:
            refuse(unnamed & lacking, "has units that the ledger lacks")


def _splits(
    evidence: Evidence, release: Release, starts: np.ndarray, faults: Faults
) -> np.ndarray | None:
    """Of every sample. The accounting names a row of the manifest whose place is none's."""
    columns = ["cache_shard", "cache_index", "split"]
    if (manifest := checked_table(evidence, release.manifest, columns, faults)) is None:
        return None
    split, sizes = np.full(starts[-1], NO_SPLIT, np.int8), np.diff(starts)
    for batch in manifest.to_batches():
        number, index = (batch[name].fill_null(-1).to_numpy() for name in columns[:2])
        real = (number >= 0) & (number < len(sizes))
        real &= (index >= 0) & (index < sizes[number * real])
        split[starts[number[real]] + index[real]] = split_codes(batch["split"])[real]
    return split


def _read_ledger(
    evidence: Evidence, release: Release, provenance: Provenance | None, faults: Faults
) -> tuple[np.ndarray, dict[str, slice]] | None:
    """The placements as of this release, and each entry's. None if one has no good copy left."""
    if provenance is None:
        return None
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
    data, spans = bytearray(), {}
    for _, both in sorted(copies.items()):
        good = next(filter(evidence.has, both), None)
        entry = faults.parse(good.name, partial(_read_entry, evidence, good)) if good else None
        if good is None or entry is None:
            return None
        spans[good.name] = slice(start := len(data) // PLACEMENT.itemsize, start + len(entry))
        data += entry.tobytes()
    return np.frombuffer(data, PLACEMENT), spans


def _read_entry(evidence: Evidence, file: FileRef) -> np.ndarray:
    return as_placements(read_table(evidence.store, file).select(["unit", "split"]))
