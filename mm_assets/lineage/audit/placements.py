"""Checks that no group straddles splits, and that each is where the ledger or its file puts it."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from mm_assets.lineage.audit.evidence import Evidence
from mm_assets.lineage.audit.faults import Faults, blaming
from mm_assets.pipeline.splits import UNIT_COLUMNS, Ranked, as_units
from mm_assets.store.formats.digests import as_hex
from mm_assets.store.formats.tables import NO_SPLIT, TRAIN, split_codes
from mm_assets.store.ledger import PLACEMENT, as_placements, ledger_folder
from mm_assets.store.records import FileRef
from mm_assets.store.releases import provenance_name
from mm_assets.store.upgrade.audits import prompt_columns


def check_placements(evidence: Evidence, faults: Faults) -> None:
    release, provenance = evidence.release, evidence.provenance
    ledger, entries = _read_ledger(evidence, faults)
    unit, prompt = UNIT_COLUMNS[provenance.settings["split_unit"]]
    names = [unit, *prompt_columns(release.format, unit, [prompt, "prompt_id"])]
    # Only a name needs the wording, which takes memory.
    by_names = ledger["named"].any() or any(one.source_split for one in release.partitions)
    names = names if by_names else names[:2]
    sizes: list[int] = []

    def partitions() -> Iterator[tuple[pa.Table, int, bool, str | None]]:
        for partition in release.partitions:
            samples = evidence.table(partition.files["samples"], list(dict.fromkeys(names)))
            sizes.append(samples.num_rows)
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
    manifest = evidence.table(release.manifest, ["cache_shard", "cache_index", "split"])
    with blaming(release.manifest.name):
        places = np.cumsum([0, *sizes])[manifest[0].to_numpy()] + manifest[1].to_numpy()
        split = np.full(sum(sizes), NO_SPLIT, np.int8)
        split[places] = split_codes(manifest[2])
    # A name counts wherever it stands, and a split only of a sample that is listed.
    listed, named = split != NO_SPLIT, ranked.by_name != NO_SPLIT

    def refuse(wrong: np.ndarray, fault: str) -> None:
        if (rows := (wrong & listed)[places]).any():
            ids = evidence.table(release.manifest, ["sample_id"])[0].filter(rows)
            faults.add_each(release.manifest.name, fault, ids.to_pylist())

    # A name takes only rows of the same wording with it, and so may part a unit.
    unnamed = listed & ~named & (split != ranked.ever_named())
    lowest = ranked.lowest((ranked.unit[unnamed], split[unnamed]))
    straddles = np.zeros(ranked.count, np.bool_)
    straddles[ranked.unit[unnamed & (split != lowest[ranked.unit])]] = True
    noun = "groups" if unit == "group_id" else "split units"
    refuse(straddles[ranked.unit], f"has {noun} in more than one split")
    refuse(named & (split != ranked.by_name), "puts rows in another split than their shard's name")
    drawn = ranked.drawn[ranked.unit]
    lacking = drawn == NO_SPLIT
    refuse(unnamed & ~lacking & (split != drawn), "puts units in another split than the ledger")
    if not release.partial:
        refuse(unnamed & lacking, "has units that the ledger lacks")


def _read_ledger(evidence: Evidence, faults: Faults) -> tuple[np.ndarray, dict[str, slice]]:
    """The placements as of this release, and each entry's."""
    release, provenance = evidence.release, evidence.provenance
    names = release.description.ledger_settings
    folder = ledger_folder({name: provenance.settings.get(name) for name in names})
    copies: dict[str, list[FileRef]] = defaultdict(list)
    for file in provenance.ledger:
        copies[file.name.rpartition("/")[2]].append(file)
    faults.require(
        all(file.name.startswith(f"{folder}/") for file in provenance.ledger)
        and all(len(set(both)) == 2 for both in copies.values()),
        provenance_name(release.id),
        "does not name both copies of the ledger of its split settings",
    )
    data, spans = bytearray(), {}
    for _, both in sorted(copies.items()):
        file = next((one for one in both if one.name not in faults.offenders), both[0])
        with blaming(file.name):
            entry = as_placements(evidence.table(file, ["unit", "split"]))
        spans[file.name] = slice(start := len(data) // PLACEMENT.itemsize, start + len(entry))
        data += entry.tobytes()
    return np.frombuffer(data, PLACEMENT), spans
