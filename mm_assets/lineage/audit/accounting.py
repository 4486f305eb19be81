"""Checks that every source row is accounted for once, and that manifest and ledger agree."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from mm_assets.io.digests import digest_json
from mm_assets.lineage.audit.evidence import Evidence
from mm_assets.lineage.audit.faults import Faults
from mm_assets.pipeline.splits import SPLIT_SETTINGS
from mm_assets.pipeline.steps import split_manifest
from mm_assets.sources import identity
from mm_assets.store.formats.tables import MANIFEST, REJECTS, SAMPLES, SPLITS, read_table
from mm_assets.store.ledger import read_placements
from mm_assets.store.records import FileRef
from mm_assets.store.releases import Partition, Provenance, Release, provenance_name

Rows = list[dict[str, Any]]

_IDENTITY = ["sample_id", "row", "group_id", "images_group_id"]
_COPIED = [name for name in MANIFEST.names if name in SAMPLES.names]


def check_accounting(evidence: Evidence, faults: Faults) -> None:
    release, provenance = evidence.release, evidence.provenance
    if release is None:
        return
    manifest = _table(evidence, release.manifest, MANIFEST.names, faults)
    rejects = _table(evidence, release.rejects, REJECTS.names, faults)
    listed, refused = _by_shard(manifest, release), _by_shard(rejects, release)
    unit_column = split_manifest.UNIT_COLUMNS[
        provenance.settings["split_unit"] if provenance else "group"
    ]
    units: dict[str, str] = {}
    for number, partition in enumerate(release.partitions):
        samples, own_rejects = _check_rows(evidence, partition, faults)
        if samples is not None:
            units.update((sample["sample_id"], sample[unit_column]) for sample in samples)
            if manifest is not None:
                rows = manifest.take(listed.pop(partition.shard)).to_pylist()
                _check_listing(release.manifest.name, number, partition, samples, rows, faults)
        if own_rejects is not None and rejects is not None:
            faults.require(
                rejects.take(refused.pop(partition.shard)).to_pylist() == own_rejects,
                release.rejects.name,
                f"does not list the rejects of {partition.shard}",
            )
    shards = {partition.shard for partition in release.partitions}
    for file, left in ((release.manifest, listed), (release.rejects, refused)):
        faults.add_each(
            file.name, "has shards that the release lacks", sorted(left.keys() - shards)
        )
    if manifest is not None:
        _check_splits(evidence, release, manifest, units, faults)
    if provenance and manifest is not None and rejects is not None:
        faults.require(
            [provenance.summary.get("rows"), provenance.summary.get("rejected")]
            == [manifest.num_rows, rejects.num_rows],
            provenance_name(evidence.release_id),
            "counts other rows than the manifest and the rejects hold",
        )


def _table(
    evidence: Evidence, file: FileRef, columns: Sequence[str], faults: Faults
) -> pa.Table | None:
    if not evidence.has(file):
        return None
    # Parquet's reader passes over a column that the file lacks, and `select` does not.
    return faults.parse(
        file.name, lambda: read_table(evidence.store, file, columns).select(columns)
    )


def _by_shard(table: pa.Table | None, release: Release) -> dict[str, pa.Array]:
    indexes: dict[str, list[int]] = {partition.shard: [] for partition in release.partitions}
    for index, shard in enumerate(table["shard"].to_pylist() if table is not None else ()):
        indexes.setdefault(str(shard), []).append(index)
    return {shard: pa.array(some, pa.int64()) for shard, some in indexes.items()}


def _check_rows(
    evidence: Evidence, partition: Partition, faults: Faults
) -> tuple[Rows | None, Rows | None]:
    """Returns the shard's samples and its rejects in row order, if they can be read."""
    files, shard = partition.files, partition.shard

    def read(name: str, columns: Sequence[str]) -> Rows | None:
        table = _table(evidence, files[name], columns, faults)
        return None if table is None else table.to_pylist()

    valid, invalid = read("rows", _IDENTITY), read("row_rejects", REJECTS.names)
    samples, unfit = read("samples", SAMPLES.names), read("token_rejects", REJECTS.names)
    if valid is not None and invalid is not None:
        _check_once(files["rows"].name, shard, range(partition.rows), valid + invalid, faults)
        for name, rows in (("rows", valid), ("row_rejects", invalid)):
            expected = partial(identity.sample_id, partition.config, shard)
            wrong = [str(r["sample_id"]) for r in rows if r["sample_id"] != expected(r["row"])]
            faults.add_each(files[name].name, "has ids that are not those of their rows", wrong)
    if valid is not None and samples is not None and unfit is not None:
        name, known = files["samples"].name, {row["row"]: row for row in valid}
        _check_once(name, shard, list(known), samples + unfit, faults)
        wrong = [
            str(sample["sample_id"])
            for sample in samples
            if not known.get(sample["row"], {}).items() <= sample.items()
        ]
        faults.add_each(name, "gives samples other ids or groups than their rows", wrong)
    if invalid is None or unfit is None:
        return samples, None
    return samples, sorted(invalid + unfit, key=lambda reject: reject["row"])


def _check_once(name: str, shard: str, expected: Iterable[int], rows: Rows, faults: Faults) -> None:
    wanted, found = Counter(expected), Counter(row["row"] for row in rows)
    for fault, wrong in (("loses", wanted - found), ("repeats or invents", found - wanted)):
        faults.add_each(name, f"with its rejects, {fault} rows of {shard}", list(map(str, wrong)))


def _check_listing(
    name: str, number: int, partition: Partition, samples: Rows, rows: Rows, faults: Faults
) -> None:
    if len(rows) != len(samples):
        faults.add(name, f"lists {len(rows)} samples of {partition.shard}, not {len(samples)}")
        return
    wrong = []
    for index, (sample, row) in enumerate(zip(samples, rows, strict=True)):
        expected = {
            **{column: sample[column] for column in _COPIED},
            "config": partition.config,
            "cache_shard": number,
            "cache_index": index,
            "images": len(sample["image_keys"]),
            "split_score": identity.split_score(sample["group_id"]),
        }
        if row["split"] not in SPLITS or not expected.items() <= row.items():
            wrong.append(str(sample["sample_id"]))
    faults.add_each(name, f"disagrees with the samples of {partition.shard}", wrong)


def _check_splits(
    evidence: Evidence,
    release: Release,
    manifest: pa.Table,
    units: Mapping[str, str],
    faults: Faults,
) -> None:
    name = release.manifest.name
    ids, groups, splits = (manifest[c].to_pylist() for c in ("sample_id", "group_id", "split"))
    placed = [(units[i], split) for i, split in zip(ids, splits, strict=True) if i in units]
    straddling = _straddling(zip(groups, splits, strict=True))
    faults.add_each(name, "has groups in more than one split", straddling)
    further = sorted({*_straddling(placed)} - {*straddling})
    faults.add_each(name, "has split units in more than one split", further)
    provenance = evidence.provenance
    ledger = _read_ledger(evidence, provenance, faults) if provenance else None
    if ledger is None:
        return
    moved = {unit for unit, split in placed if ledger.get(unit, split) != split}
    faults.add_each(name, "puts units in another split than the ledger", sorted(moved))
    if not release.partial:
        unplaced = {unit for unit, _ in placed} - ledger.keys()
        faults.add_each(name, "has units that the ledger lacks", sorted(unplaced))


def _straddling(placed: Iterable[tuple[str, str]]) -> list[str]:
    splits = defaultdict(set)
    for unit, split in placed:
        splits[unit].add(split)
    return sorted(str(unit) for unit, some in splits.items() if len(some) > 1)


def _read_ledger(
    evidence: Evidence, provenance: Provenance, faults: Faults
) -> dict[str, str] | None:
    """The placements as of this release. None if some entry has no good copy left."""
    split_settings = {name: provenance.settings.get(name) for name in SPLIT_SETTINGS}
    folder = f"ledgers/{digest_json(split_settings)[:16]}/"
    copies: dict[str, list[FileRef]] = defaultdict(list)
    for file in provenance.ledger:
        copies[file.name.rpartition("/")[2]].append(file)
    faults.require(
        all(file.name.startswith(folder) for file in provenance.ledger)
        and all(len(set(both)) == 2 for both in copies.values()),
        provenance_name(evidence.release_id),
        "does not name both copies of the ledger of its split settings",
    )
    placements: dict[str, str] = {}
    for _, both in sorted(copies.items()):
        good = next(filter(evidence.has, both), None)
        if good is None:
            return None
        entry = faults.parse(good.name, partial(_read_entry, evidence, good))
        if entry is None:
            return None
        again = sorted(
            unit for unit, split in entry.items() if placements.get(unit, split) != split
        )
        faults.add_each(good.name, "moves units that an earlier entry placed", again)
        placements = entry | placements
    return placements


def _read_entry(evidence: Evidence, file: FileRef) -> dict[str, str]:
    return read_placements(evidence.store.read_checked(file))
