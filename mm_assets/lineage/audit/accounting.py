"""Checks that every source row is in the manifest, rejected or left out, exactly once."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.lineage.audit.evidence import Evidence
from mm_assets.lineage.audit.faults import Faults
from mm_assets.sources import identity
from mm_assets.store.description import ID_SCHEME
from mm_assets.store.formats.tables import REJECTS, SPLITS, read_table, stream_rows
from mm_assets.store.records import FileRef
from mm_assets.store.releases import Partition, Release, provenance_name, release_name

Rows = list[dict[str, Any]]


def check_accounting(evidence: Evidence, faults: Faults) -> None:
    release, provenance = evidence.release, evidence.provenance
    if release is None:
        return
    tables = release.description.tables
    manifest = checked_table(evidence, release.manifest, ["cache_shard", "shard"], faults)
    rejects = checked_table(evidence, release.rejects, tables["rejects"], faults)
    left_out: pa.Table | None = REJECTS.empty_table()
    if file := release.attachments.get("left_out"):
        left_out = checked_table(evidence, file, tables["left_out"], faults)
    if manifest is not None:
        counts = np.bincount(manifest["cache_shard"], minlength=len(release.partitions))
        listed = stream_rows(evidence.store, release.manifest, tables["manifest"])
        if (np.diff(manifest["cache_shard"]) < 0).any():
            # Or one misplaced row would put the blame on all that follow it.
            listed = iter(sorted(listed, key=lambda row: row["cache_shard"]))
    ends: dict[str, int] = defaultdict(int)
    for number, partition in enumerate(release.partitions):
        faults.require(
            partition.first_row == ends[partition.shard],
            release_name(release.id),
            f"has a gap or an overlap among the partitions of {partition.shard}",
        )
        ends[partition.shard] = partition.first_row + partition.rows
        samples, own_rejects, purged = _check_rows(evidence, release, partition, faults)
        rows = [] if manifest is None else list(islice(listed, counts[number]))
        row = pc.field("row")
        within = (row >= partition.first_row) & (row < ends[partition.shard])
        within &= pc.field("shard") == partition.shard
        if samples is not None and manifest is not None and left_out is not None:
            others = [*samples, *(purged or ())]
            if purged is not None and _check_once(
                release.manifest.name,
                partition,
                (one["row"] for one in others),
                rows + left_out.filter(within).to_pylist(),
                faults,
            ):
                _check_listing(release.manifest.name, number, partition, samples, rows, faults)
        if own_rejects is not None and rejects is not None:
            faults.require(
                rejects.filter(within).to_pylist() == own_rejects,
                release.rejects.name,
                f"does not list the rejects of {partition.key}",
            )
    if manifest is not None and next(listed, None):
        faults.add(release.manifest.name, "has samples of partitions that the release lacks")
    for file, table in ((release.manifest, manifest), (release.rejects, rejects)):
        named = set(map(str, table["shard"].unique().to_pylist())) if table is not None else set()
        faults.add_each(file.name, "has shards that the release lacks", sorted(named - ends.keys()))
    if provenance and manifest is not None and rejects is not None:
        faults.require(
            [provenance.summary.get("rows"), provenance.summary.get("rejected")]
            == [manifest.num_rows, rejects.num_rows],
            provenance_name(evidence.release_id),
            "counts other rows than the manifest and the rejects hold",
        )


def checked_table(
    evidence: Evidence, file: FileRef, columns: Sequence[str], faults: Faults
) -> pa.Table | None:
    if not evidence.has(file):
        return None
    # Parquet's reader passes over a column that the file lacks, and `select` does not.
    return faults.parse(
        file.name, lambda: read_table(evidence.store, file, columns).select(columns)
    )


def _check_rows(
    evidence: Evidence, release: Release, partition: Partition, faults: Faults
) -> tuple[Rows | None, Rows | None, Rows | None]:
    """Returns the partition's samples, rejects and purged rows in order, if they can be read."""
    files, tables = partition.files, release.description.tables

    def read(name: str, columns: Sequence[str] | None = None) -> Rows | None:
        table = checked_table(evidence, files[name], columns or tables[name], faults)
        return None if table is None else table.to_pylist()

    valid = read("rows", [name for name in tables["rows"] if name in tables["samples"]])
    invalid, samples, unfit = read("row_rejects"), read("samples"), read("token_rejects")
    purged = read("purged") if "purged" in files else []
    if valid is not None and invalid is not None and purged is not None:
        every = range(partition.first_row, partition.first_row + partition.rows)
        _check_once(files["rows"].name, partition, every, valid + invalid + purged, faults)
        for name, rows in (("rows", valid), ("row_rejects", invalid)):
            wrong = [
                str(r["sample_id"]) for r in rows if r["sample_id"] != _id(partition, r["row"])
            ]
            if release.description.id_scheme == ID_SCHEME:
                faults.add_each(files[name].name, "has ids that are not those of their rows", wrong)
    if valid is not None and samples is not None and unfit is not None:
        name, known = files["samples"].name, {row["row"]: row for row in valid}
        _check_once(name, partition, list(known), samples + unfit, faults)
        wrong = [
            str(sample["sample_id"])
            for sample in samples
            if not known.get(sample["row"], {}).items() <= sample.items()
        ]
        faults.add_each(name, "gives samples other ids or groups than their rows", wrong)
    if invalid is None or unfit is None:
        return samples, None, purged
    return samples, sorted(invalid + unfit, key=lambda reject: reject["row"]), purged


def _id(partition: Partition, row: int) -> str:
    return identity.sample_id(partition.config, partition.shard, row)


def _check_once(
    name: str, partition: Partition, expected: Iterable[int], rows: Rows, faults: Faults
) -> bool:
    wanted, found = Counter(expected), Counter(row["row"] for row in rows)
    for fault, wrong in (("loses", wanted - found), ("repeats or invents", found - wanted)):
        ids = [_id(partition, row) for row in wrong]
        faults.add_each(name, f"{fault} rows of {partition.key}", ids)
    return wanted == found


def _check_listing(
    name: str, number: int, partition: Partition, samples: Rows, rows: Rows, faults: Faults
) -> None:
    indexes = {sample["row"]: index for index, sample in enumerate(samples)}
    places = [indexes.get(row["row"], -1) for row in rows]
    if not faults.require(
        places == sorted(places) and -1 not in places,
        name,
        f"disagrees with the samples of {partition.key}",
    ):
        return
    wrong = []
    for index, row in zip(places, rows, strict=True):
        sample = samples[index]
        expected = {
            **sample,
            "config": partition.config,
            "dataset": partition.dataset,
            "shard": partition.shard,
            "cache_shard": number,
            "cache_index": index,
            "images": len(sample["image_keys"]),
            "split_score": identity.split_score(sample["group_id"]),
        }
        if row["split"] not in SPLITS or any(expected.get(k, v) != v for k, v in row.items()):
            wrong.append(str(sample["sample_id"]))
    faults.add_each(name, f"disagrees with the samples of {partition.key}", wrong)
