"""Checks that every source row is in the manifest, rejected or left out, exactly once."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import repeat

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.lineage.audit.evidence import Evidence
from mm_assets.lineage.audit.faults import Faults
from mm_assets.sources import identity
from mm_assets.store.description import ID_SCHEME
from mm_assets.store.formats import index
from mm_assets.store.formats.tables import (
    NO_SPLIT,
    REJECTS,
    in_pieces,
    read_table,
    split_codes,
    stream_tables,
)
from mm_assets.store.records import FileRef
from mm_assets.store.releases import Partition, Release, provenance_name, release_name

_ROW_BITS = 40


def check_accounting(evidence: Evidence, faults: Faults) -> None:
    release, provenance = evidence.release, evidence.provenance
    if release is None:
        return
    name, partitions = release.manifest.name, release.partitions
    numbers = checked_table(evidence, release.manifest, ["cache_shard"], faults)
    rejects = checked_table(
        evidence, release.rejects, release.description.tables["rejects"], faults
    )
    left_out: pa.Table | None = REJECTS.empty_table()
    if file := release.attachments.get("left_out"):
        left_out = checked_table(evidence, file, ["shard", "row"], faults)
    listed = repeat(None) if numbers is None else _listed(evidence, release, numbers[0].to_numpy())
    ends: dict[str, int] = defaultdict(int)
    shards: dict[str, set[str]] = {name: set(), release.rejects.name: _shards(rejects)}
    for number, (partition, rows, rejected, absent) in enumerate(
        zip(partitions, listed, _own(rejects, partitions), _own(left_out, partitions), strict=False)
    ):
        faults.require(
            partition.first_row == ends[partition.shard],
            release_name(release.id),
            f"has a gap or an overlap among the partitions of {partition.shard}",
        )
        ends[partition.shard] = partition.first_row + partition.rows
        samples, own_rejects, purged = _check_rows(evidence, release, partition, faults)
        shards[name] |= _shards(rows)
        if not (samples is None or rows is None or absent is None or purged is None) and (
            _check_once(name, partition, _numbers(samples, purged), _numbers(rows, absent), faults)
        ):
            _check_listing(name, number, partition, samples, rows, faults)
        if own_rejects is not None and rejected is not None:
            faults.require(
                rejected.num_rows == own_rejects.num_rows
                and not _differ(rejected, own_rejects).any(),
                release.rejects.name,
                f"does not list the rejects of {partition.key}",
            )
    if numbers is not None and (numbers[0].to_numpy() >= len(partitions)).any():
        faults.add(name, "has samples of partitions that the release lacks")
    for table, named in shards.items():
        faults.add_each(table, "has shards that the release lacks", sorted(named - ends.keys()))
    if provenance and numbers is not None and rejects is not None:
        faults.require(
            [provenance.summary.get("rows"), provenance.summary.get("rejected")]
            == [numbers.num_rows, rejects.num_rows],
            provenance_name(evidence.release_id),
            "counts other rows than the manifest and the rejects hold",
        )
    if numbers is not None and (file := release.attachments.get("index")) and evidence.has(file):
        agrees = faults.parse(file.name, lambda: _index_agrees(evidence, release, file))
        faults.require(agrees is not False, file.name, "disagrees with the manifest")


def _listed(evidence: Evidence, release: Release, numbers: np.ndarray) -> Iterator[pa.Table]:
    """Each partition's rows of the manifest."""
    store, columns = evidence.store, release.description.tables["manifest"]
    tables = stream_tables(store, release.manifest, columns)
    if not len(numbers) or (numbers[1:] < numbers[:-1]).any():
        # Or one misplaced row would put the blame on all that follow it.
        tables = iter([read_table(store, release.manifest, columns).sort_by("cache_shard")])
    sizes = np.bincount(numbers, minlength=len(release.partitions))
    return in_pieces((table.select(columns) for table in tables), sizes.tolist())


def _own(table: pa.Table | None, partitions: Sequence[Partition]) -> Iterator[pa.Table | None]:
    """Each partition's rows of a table that has `shard` and `row`."""
    if table is None:
        yield from repeat(None)
        return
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


def _index_agrees(evidence: Evidence, release: Release, file: FileRef) -> bool:
    mapped, start = index.Index.mapped(evidence.store, file), 0
    for table in stream_tables(evidence.store, release.manifest, index.COLUMNS):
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


def _shards(table: pa.Table | None) -> set[str]:
    return set() if table is None else set(map(str, table["shard"].unique().to_pylist()))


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
) -> tuple[pa.Table | None, pa.Table | None, pa.Table | None]:
    """Returns the partition's samples, rejects and purged rows in order, if they can be read."""
    files, tables = partition.files, release.description.tables

    def read(name: str, columns: Sequence[str] | None = None) -> pa.Table | None:
        return checked_table(evidence, files[name], columns or tables[name], faults)

    valid = read("rows", [name for name in tables["rows"] if name in tables["samples"]])
    invalid, samples, unfit = read("row_rejects"), read("samples"), read("token_rejects")
    purged = read("purged") if "purged" in files else REJECTS.empty_table()
    if valid is not None and invalid is not None and purged is not None:
        every = np.arange(partition.first_row, partition.first_row + partition.rows)
        _check_once(files["rows"].name, partition, every, _numbers(valid, invalid, purged), faults)
        for name, rows in (("rows", valid), ("row_rejects", invalid)):
            ids = pa.array([_id(partition, row) for row in _numbers(rows).tolist()], pa.string())
            wrong = _ids(rows, _differ(rows, pa.table({"sample_id": ids})))
            if release.description.id_scheme == ID_SCHEME:
                faults.add_each(files[name].name, "has ids that are not those of their rows", wrong)
    if valid is not None and samples is not None and unfit is not None:
        name, places = files["samples"].name, pc.index_in(samples["row"], valid["row"])
        _check_once(name, partition, np.unique(_numbers(valid)), _numbers(samples, unfit), faults)
        differ = _differ(samples, valid.take(places)) & places.is_valid().to_numpy()
        faults.add_each(
            name, "gives samples other ids or groups than their rows", _ids(samples, differ)
        )
    if invalid is None or unfit is None:
        return samples, None, purged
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
        "images": pc.list_value_length(samples["feature_keys"]).cast(pa.int64()),
        "split_score": list(map(identity.split_score, samples["group_id"].to_pylist())),
    }
    wrong = _differ(rows, samples) | _differ(rows, pa.table(derived))
    faults.add_each(name, fault, _ids(samples, wrong | (split_codes(rows["split"]) == NO_SPLIT)))
