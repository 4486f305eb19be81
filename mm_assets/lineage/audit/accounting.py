"""Checks that every source row is in the manifest, rejected or left out, exactly once."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.lineage.audit.evidence import Evidence
from mm_assets.lineage.audit.faults import Faults, blaming
from mm_assets.sources import identity
from mm_assets.store.description import ID_SCHEME
from mm_assets.store.formats import index
from mm_assets.store.formats.tables import (
    NO_SPLIT,
    REJECTS,
    image_counts,
    in_pieces,
    read_table,
    split_codes,
    stream_tables,
)
from mm_assets.store.records import Damaged, FileRef
from mm_assets.store.releases import Partition, provenance_name, release_name
from mm_assets.threads import map_ahead

_ROW_BITS = 40
_READERS = 3


def check_accounting(evidence: Evidence, faults: Faults) -> None:
    release, summary = evidence.release, evidence.provenance.summary
    name, partitions = release.manifest.name, release.partitions
    numbers = evidence.table(release.manifest, ["cache_shard"])[0].to_numpy()
    rejects = evidence.table(release.rejects, release.description.tables["rejects"])
    file = release.attachments.get("left_out")
    left_out = evidence.table(file, ["shard", "row"]) if file else REJECTS.empty_table()
    ends: dict[str, int] = defaultdict(int)
    parts = _listed(evidence, numbers), _own(rejects, partitions), _own(left_out, partitions)
    stored = map_ahead(partial(_read_tables, evidence), partitions, _READERS, _READERS)
    for number, (partition, tables, rows, rejected, absent) in enumerate(
        zip(partitions, stored, *parts, strict=False)
    ):
        fault = f"has a gap or an overlap among the partitions of {partition.shard}"
        faults.require(
            partition.first_row == ends[partition.shard], release_name(release.id), fault
        )
        ends[partition.shard] = partition.first_row + partition.rows
        with faults.catching(release_name(release.id)):
            samples, own, purged = _check_rows(evidence, partition, tables, faults)
            if _check_once(
                name, partition, _numbers(samples, purged), _numbers(rows, absent), faults
            ):
                _check_listing(name, number, partition, samples, rows, faults)
            if rejected.num_rows != own.num_rows or _differ(rejected, own).any():
                faults.add(release.rejects.name, f"does not list the rejects of {partition.key}")
    if (numbers >= len(partitions)).any():
        faults.add(name, "has samples of partitions that the release lacks")
    strays = set(map(str, rejects["shard"].unique().to_pylist())) - ends.keys()
    faults.add_each(release.rejects.name, "has shards that the release lacks", sorted(strays))
    faults.require(
        [summary.get("rows"), summary.get("rejected")] == [len(numbers), rejects.num_rows],
        provenance_name(release.id),
        "counts other rows than the manifest and the rejects hold",
    )
    if file := release.attachments.get("index"):
        with faults.catching(file.name):
            faults.require(_index_agrees(evidence, file), file.name, "disagrees with the manifest")


def _listed(evidence: Evidence, numbers: np.ndarray) -> Iterator[pa.Table]:
    """Each partition's rows of the manifest."""
    store, release = evidence.store, evidence.release
    columns = release.description.tables["manifest"]
    tables = stream_tables(store, release.manifest, columns)
    if not len(numbers) or (numbers[1:] < numbers[:-1]).any():
        # Or one misplaced row would put the blame on all that follow it.
        tables = iter([read_table(store, release.manifest, columns).sort_by("cache_shard")])
    sizes = np.bincount(numbers, minlength=len(release.partitions))
    return in_pieces((table.select(columns) for table in tables), sizes.tolist())


def _own(table: pa.Table, partitions: Sequence[Partition]) -> Iterator[pa.Table]:
    """Each partition's rows of a table that has `shard` and `row`."""
    shards = {shard: n for n, shard in enumerate(dict.fromkeys(one.shard for one in partitions))}
    codes = pc.index_in(table["shard"], pa.array(shards, pa.string())).fill_null(-1).to_numpy()
    places = (codes.astype(np.int64) << _ROW_BITS) + table["row"].fill_null(-1).to_numpy()
    order = places.argsort(kind="stable")
    places = places[order]
    for partition in partitions:
        start = (shards[partition.shard] << _ROW_BITS) + partition.first_row
        own = np.sort(order[slice(*places.searchsorted([start, start + partition.rows]))])
        # Sliced first, since `take` joins all the chunks of a column.
        yield table[own[0] : own[-1] + 1].take(own - own[0]) if len(own) else table[:0]


def _index_agrees(evidence: Evidence, file: FileRef) -> bool:
    mapped, start = index.Index.mapped(evidence.store, file), 0
    for table in stream_tables(evidence.store, evidence.release.manifest, index.COLUMNS):
        span = slice(start, start := start + table.num_rows)
        if not all(
            np.array_equal(mapped.tensors[name][span], rows)
            for name, rows in index.of_rows(table).items()
        ):
            return False
    derived = index.of_splits(mapped.splits, mapped.tensors["lengths"][:start])
    return start == len(mapped.splits) and all(
        np.array_equal(mapped.tensors[name], rows) for name, rows in derived.items()
    )


def _numbers(*tables: pa.Table) -> np.ndarray:
    return np.concatenate([table["row"].fill_null(-1).to_numpy() for table in tables])


def _differ(one: pa.Table, other: pa.Table) -> np.ndarray:
    """For each row, whether they do in a column that both have."""
    found = np.zeros(one.num_rows, np.bool_)
    for name in set(one.column_names) & set(other.column_names):
        if not one[name].equals(other[name]):
            pairs = zip(one[name].to_pylist(), other[name].to_pylist(), strict=True)
            found |= np.array([a != b for a, b in pairs], np.bool_)
    return found


def _ids(table: pa.Table, chosen: np.ndarray) -> list[str]:
    return list(map(str, table["sample_id"].filter(chosen).to_pylist()))


def _read_tables(evidence: Evidence, partition: Partition) -> list[pa.Table] | Damaged:
    """Its valid rows, both kinds of rejects, samples and purged rows. Damage is told in turn."""
    files, tables = partition.files, evidence.release.description.tables
    try:
        with blaming(release_name(evidence.release.id)):
            shared = [name for name in tables["rows"] if name in tables["samples"]]
            purged = files.get("purged")
            return [
                evidence.table(files["rows"], shared),
                *(evidence.table(files[n], tables[n]) for n in ("row_rejects", "token_rejects")),
                evidence.table(files["samples"], list({*tables["samples"], "videos"})),
                evidence.table(purged, tables["purged"]) if purged else REJECTS.empty_table(),
            ]
    except Damaged as damage:
        return damage


def _check_rows(
    evidence: Evidence, partition: Partition, tables: list[pa.Table] | Damaged, faults: Faults
) -> tuple[pa.Table, pa.Table, pa.Table]:
    """Returns the partition's samples, rejects and purged rows, in order."""
    if isinstance(tables, Damaged):
        raise tables
    files, description = partition.files, evidence.release.description
    valid, invalid, unfit, samples, purged = tables
    every = np.arange(partition.first_row, partition.first_row + partition.rows)
    _check_once(files["rows"].name, partition, every, _numbers(valid, invalid, purged), faults)
    for name, rows in (("rows", valid), ("row_rejects", invalid)):
        ids = pa.array([_id(partition, row) for row in _numbers(rows).tolist()], pa.string())
        wrong = _ids(rows, _differ(rows, pa.table({"sample_id": ids})))
        if description.id_scheme == ID_SCHEME:
            faults.add_each(files[name].name, "has ids that are not those of their rows", wrong)
    name, places = files["samples"].name, pc.index_in(samples["row"], valid["row"])
    _check_once(name, partition, np.unique(_numbers(valid)), _numbers(samples, unfit), faults)
    differ = _differ(samples, valid.take(places)) & places.is_valid().to_numpy()
    faults.add_each(
        name, "gives samples other ids or groups than their rows", _ids(samples, differ)
    )
    return samples, pa.concat_tables([invalid, unfit]).sort_by("row"), purged


def _id(partition: Partition, row: int) -> str:
    return identity.sample_id(partition.config, partition.shard, row)


def _check_once(
    name: str, partition: Partition, expected: np.ndarray, rows: np.ndarray, faults: Faults
) -> bool:
    if np.array_equal(np.sort(expected), np.sort(rows)):
        return True
    wanted, found = Counter(expected.tolist()), Counter(rows.tolist())
    for fault, wrong in (("loses", wanted - found), ("repeats or invents", found - wanted)):
        ids = [_id(partition, row) for row in wrong]
        faults.add_each(name, f"{fault} rows of {partition.key}", ids)
    return False


def _check_listing(
    name: str, number: int, partition: Partition, samples: pa.Table, rows: pa.Table, faults: Faults
) -> None:
    places = pc.index_in(rows["row"], samples["row"]).fill_null(-1).to_numpy().astype(np.int64)
    fault = f"disagrees with the samples of {partition.key}"
    if not faults.require((np.diff(places, prepend=0) >= 0).all(), name, fault):
        return
    samples = samples.take(places)
    constant = {name: getattr(partition, name) for name in ("config", "dataset", "shard")}
    derived = {
        **{n: pa.repeat(v, len(places)) for n, v in (constant | {"cache_shard": number}).items()},
        "cache_index": places,
        "images": image_counts(samples),
        "split_score": list(map(identity.split_score, samples["group_id"].to_pylist())),
    }
    wrong = _differ(rows, samples) | _differ(rows, pa.table(derived))
    faults.add_each(name, fault, _ids(samples, wrong | (split_codes(rows["split"]) == NO_SPLIT)))
