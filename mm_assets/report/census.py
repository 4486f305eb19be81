"""The counts of a report, from the store's tables alone."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.lineage.leaks import Leak, find_leaks
from mm_assets.pipeline.choosing.selection import left_out, select, spans
from mm_assets.pipeline.rejects import count_by_config, reject_rate
from mm_assets.report.subject import Subject
from mm_assets.store.contents import Contents, Listed
from mm_assets.store.formats.digests import SHORT, as_digests, count_distinct, ranks
from mm_assets.store.formats.tables import REJECTS, SPLITS, read_table, split_names, tally
from mm_assets.store.upgrade.tables import requests_name

_COUNTS = ["sequence_length", "supervised_tokens", "visual_positions", "selected_cap"]
_LISTS = {"images": "media_names", "misplaced": "trace_problem_image_columns"}


@dataclass(frozen=True)
class Counts:
    """Of one config, or of all."""

    name: str
    rows: int
    rejected: int
    reasons: Mapping[str, int]
    splits: Mapping[str, int]
    tokens: int
    supervised_tokens: int
    visual_positions: int
    median_length: int
    longest: int

    @property
    def reject_rate(self) -> float:
        return reject_rate(self.rows, self.rejected)


@dataclass(frozen=True)
class Reuse:
    uses: int
    distinct: int
    distinct_positions: int


@dataclass(frozen=True)
class Census:
    samples: pa.Table
    """Lengths and counts, and each sample's `split`, `partition` and `index` within it."""
    total: Counts
    configs: Sequence[Counts]
    reuse: Reuse
    repeats: int
    """Samples with the same ids, labels and pictures as an earlier one."""
    leaks: Sequence[Leak]
    leaks_by_config: Mapping[str, int]
    """Most first."""
    only_exact_leaks: bool
    left_out: pa.Table


def take_census(subject: Subject) -> Census:
    listed, absent = _listed(subject)
    # First, so that what it sorts has gone before the samples are read.
    reuse, repeats = _reuse_and_repeats(subject, listed)
    tables, counted = list(_samples(subject, listed)), count_by_config(subject.partitions)
    samples, parts, partitions = pa.concat_tables(tables), defaultdict(list), []
    for partition, table in zip(subject.partitions, tables, strict=True):
        parts[partition.shard.config].append(table)
        partitions.append((partition, table.select(["sample_id", "row", "split"])))
    configs = [
        _count(name, pa.concat_tables(tables), counted[name]["reasons"])
        for name, tables in parts.items()
    ]
    reasons = sum((Counter(config.reasons) for config in configs), Counter())
    search = find_leaks(subject.inputs, partitions)
    leaks = search.found
    total = _count("Total", samples, reasons)
    leaked = with_ids(samples, [leak.sample_id for leak in leaks])["partition"].to_pylist()
    by_config = Counter(subject.partitions[number].shard.config for number in leaked).most_common()
    return Census(
        samples,
        total,
        configs,
        reuse,
        repeats,
        leaks,
        dict(by_config),
        search.unconfirmed,
        absent,
    )


def with_ids(samples: pa.Table, ids: Sequence[str]) -> pa.Table:
    return samples.filter(pc.is_in(samples["sample_id"], pa.array(ids, pa.string())))


def _listed(subject: Subject) -> tuple[Listed, pa.Table]:
    """With the rows that are left out."""
    if subject.provenance:
        contents = Contents(subject.store, subject.provenance.release)
        return contents.places(), contents.left_out()
    selection = select(subject.inputs, subject.partitions)
    kept, splits = selection.kept, selection.placed.splits
    listed = [(np.flatnonzero(kept[s]), splits[s][kept[s]]) for s in spans(subject.partitions)]
    absent = left_out(subject.inputs, subject.partitions, selection)
    return listed, pa.concat_tables([REJECTS.empty_table(), *absent])


def _samples(subject: Subject, listed: Listed) -> Iterator[pa.Table]:
    columns = ["sample_id", "row", *_COUNTS, *_LISTS.values()]
    for number, (partition, (indexes, splits)) in enumerate(
        zip(subject.partitions, listed, strict=True)
    ):
        table = read_table(subject.store, partition.file("samples"), columns).take(indexes)
        yield pa.table(
            {
                **{name: table[name] for name in columns[:2]},
                **{name: table[name].cast(pa.int32()) for name in _COUNTS},
                **{name: pc.list_value_length(table[of]) for name, of in _LISTS.items()},
                "partition": np.full(len(indexes), number, np.int32),
                "index": indexes.astype(np.int32),
                "split": split_names(splits),
            }
        )


def _count(name: str, samples: pa.Table, reasons: Mapping[str, int]) -> Counts:
    lengths = samples["sequence_length"].to_numpy()
    splits = Counter(tally(samples["split"]))
    return Counts(
        name=name,
        rows=samples.num_rows,
        rejected=sum(reasons.values()),
        reasons=dict(Counter(reasons).most_common()),
        splits={split: splits[split] for split in SPLITS},
        tokens=int(lengths.sum()),
        supervised_tokens=int(samples["supervised_tokens"].to_numpy().sum()),
        visual_positions=int(samples["visual_positions"].to_numpy().sum()),
        median_length=round(np.median(lengths)) if len(lengths) else 0,
        longest=int(lengths.max(initial=0)),
    )


def _reuse_and_repeats(subject: Subject, listed: Listed) -> tuple[Reuse, int]:
    contents, keys, positions, uses = bytearray(), bytearray(), bytearray(), 0
    for partition, (indexes, _) in zip(subject.partitions, listed, strict=True):
        samples = read_table(
            subject.store, partition.file("samples"), ["content_key", "feature_keys"]
        )
        files = dict(partition.files())
        images = read_table(subject.store, files[requests_name(files)], ["key", "positions"])
        own = samples.take(indexes)
        used = pc.list_flatten(own["feature_keys"])
        if own.num_rows < samples.num_rows:
            images = images.filter(pc.is_in(images["key"], used))
        contents += as_digests(own["content_key"]).tobytes()
        keys += as_digests(images["key"]).tobytes()
        positions += images["positions"].to_numpy().astype(np.int32).tobytes()
        uses += len(used)
    repeats = len(contents) // SHORT.itemsize - count_distinct(np.frombuffer(contents, SHORT))
    (numbers,), count = ranks(np.frombuffer(keys, SHORT))
    distinct = np.zeros(count, np.int32)
    distinct[numbers] = np.frombuffer(positions, np.int32)
    return Reuse(uses, count, int(distinct.sum())), repeats
