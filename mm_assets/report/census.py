"""The counts of a report, from the store's tables alone."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.lineage.leaks import Leak, find_leaks
from mm_assets.pipeline.rejects import count_by_config, reject_rate
from mm_assets.pipeline.steps.split_manifest import place_samples
from mm_assets.report.subject import Subject
from mm_assets.store.formats.tables import SPLITS, read_table
from mm_assets.store.releases import read_release

_COLUMNS = [
    "sample_id",
    "row",
    "content_key",
    "sequence_length",
    "supervised_tokens",
    "visual_positions",
    "selected_cap",
    "image_columns",
    "trace_problem_image_columns",
]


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
    """Lengths and counts, and each sample's `split`, `chain` and `index` within that chain."""
    total: Counts
    configs: Sequence[Counts]
    reuse: Reuse
    leaks: Sequence[Leak]
    leaks_by_config: Mapping[str, int]
    """Most first."""


def take_census(subject: Subject) -> Census:
    samples = _samples(subject)
    counted = count_by_config(subject.chains)
    parts, partitions, start = defaultdict(list), [], 0
    for chain in subject.chains:
        rows = chain.receipts["tokenized_rows"].summary["accepted"]
        parts[chain.shard.config].append(samples.slice(start, rows))
        partitions.append((chain.file("rows"), samples.slice(start, rows)))
        start += rows
    configs = [
        _count(name, pa.concat_tables(tables), counted[name]["reasons"])
        for name, tables in parts.items()
    ]
    reasons = sum((Counter(config.reasons) for config in configs), Counter())
    leaks = find_leaks(subject.store, partitions)
    total = _count("Total", samples, reasons)
    leaked = with_ids(samples, [leak.sample_id for leak in leaks])["chain"].to_pylist()
    by_config = Counter(subject.chains[number].shard.config for number in leaked).most_common()
    return Census(samples, total, configs, _reuse(subject, samples), leaks, dict(by_config))


def with_ids(samples: pa.Table, ids: Sequence[str]) -> pa.Table:
    return samples.filter(pc.is_in(samples["sample_id"], pa.array(ids, pa.string())))


def _samples(subject: Subject) -> pa.Table:
    store = subject.store

    def slim(table: pa.Table) -> pa.Table:
        # Enough of the key to count repeats by, and lists as their lengths.
        changes = {
            "content_key": pc.utf8_slice_codeunits(table["content_key"], 0, 16),
            "images": pc.list_value_length(table["image_columns"]),
            "misplaced": pc.list_value_length(table["trace_problem_image_columns"]),
        }
        return pa.table({name: table[name] for name in _COLUMNS[:-2]} | changes)

    tables = [slim(read_table(store, chain.file("samples"), _COLUMNS)) for chain in subject.chains]
    if subject.provenance:
        manifest = read_release(store, subject.provenance.release).manifest
        splits = read_table(store, manifest, ["split"])["split"]
    else:
        splits = place_samples(subject.inputs, subject.chains).splits
    samples, sizes = pa.concat_tables(tables), [table.num_rows for table in tables]
    return pa.table(
        {
            **{name: samples[name] for name in samples.column_names},
            "split": splits,
            "chain": np.repeat(np.arange(len(sizes)), sizes),
            "index": np.concatenate([np.arange(size) for size in sizes]),
        }
    )


def _count(name: str, samples: pa.Table, reasons: Mapping[str, int]) -> Counts:
    lengths = samples["sequence_length"].to_numpy()
    splits = Counter(
        {one["values"]: one["counts"] for one in samples["split"].value_counts().to_pylist()}
    )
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


def _reuse(subject: Subject, samples: pa.Table) -> Reuse:
    images = pa.concat_tables(
        read_table(subject.store, chain.file("images"), ["key", "positions"])
        for chain in subject.chains
    )
    keys = images["key"].combine_chunks().dictionary_encode()
    positions = np.zeros(len(keys.dictionary), np.int64)
    positions[keys.indices.to_numpy()] = images["positions"].to_numpy()
    return Reuse(int(samples["images"].to_numpy().sum()), len(positions), int(positions.sum()))
