"""The counts of a report, from the store's tables alone."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.lineage.leaks import Leak, find_leaks
from mm_assets.pipeline.choosing.selection import select
from mm_assets.pipeline.inputs import Chain
from mm_assets.pipeline.rejects import count_by_config, reject_rate
from mm_assets.report.subject import Subject
from mm_assets.store.contents import Contents
from mm_assets.store.formats.tables import SPLITS, read_table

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
    only_exact_leaks: bool
    left_out: pa.Table


def take_census(subject: Subject) -> Census:
    samples, left_out = _samples(subject)
    counted = count_by_config(subject.chains)
    parts, partitions = defaultdict(list), []
    edges = np.searchsorted(samples["chain"], range(len(subject.chains) + 1))
    for chain, (start, stop) in zip(subject.chains, pairwise(edges), strict=True):
        parts[chain.shard.config].append(samples[start:stop])
        partitions.append((chain, samples[start:stop].select(["sample_id", "row", "split"])))
    configs = [
        _count(name, pa.concat_tables(tables), counted[name]["reasons"])
        for name, tables in parts.items()
    ]
    reasons = sum((Counter(config.reasons) for config in configs), Counter())
    search = find_leaks(subject.inputs, partitions)
    leaks = search.found
    total = _count("Total", samples, reasons)
    leaked = with_ids(samples, [leak.sample_id for leak in leaks])["chain"].to_pylist()
    by_config = Counter(subject.chains[number].shard.config for number in leaked).most_common()
    return Census(
        samples,
        total,
        configs,
        _reuse(subject, samples),
        leaks,
        dict(by_config),
        search.unconfirmed,
        left_out,
    )


def with_ids(samples: pa.Table, ids: Sequence[str]) -> pa.Table:
    return samples.filter(pc.is_in(samples["sample_id"], pa.array(ids, pa.string())))


def _samples(subject: Subject) -> tuple[pa.Table, pa.Table]:
    """Those that are listed, and those left out."""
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
    samples, sizes = pa.concat_tables(tables), [table.num_rows for table in tables]
    samples = samples.append_column("chain", [np.repeat(np.arange(len(sizes)), sizes)])
    samples = samples.append_column("index", [np.concatenate(list(map(np.arange, sizes)))])
    if subject.provenance:
        contents = Contents(store, subject.provenance.release)
        splits, left_out = contents.manifest(["split"])[0], contents.left_out()
    else:
        selection = select(subject.inputs, subject.chains)
        splits, left_out = selection.placed.splits.filter(selection.kept), selection.left_out
    if left_out.num_rows:
        samples = samples.filter(pc.invert(pc.is_in(samples["sample_id"], left_out["sample_id"])))
    return samples.append_column("split", splits), left_out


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
    def used(number: int, chain: Chain) -> pa.Table:
        images = read_table(subject.store, chain.file("images"), ["key", "positions"])
        own = samples["index"][edges[number] : edges[number + 1]]
        if len(own) == chain.receipts["tokenized_rows"].summary["accepted"]:
            return images
        keys = read_table(subject.store, chain.file("samples"), ["image_keys"])[0].take(own)
        return images.filter(pc.is_in(images["key"], pc.list_flatten(keys)))

    edges = np.searchsorted(samples["chain"], range(len(subject.chains) + 1))
    images = pa.concat_tables(starmap(used, enumerate(subject.chains)))
    keys = images["key"].combine_chunks().dictionary_encode()
    positions = np.zeros(len(keys.dictionary), np.int64)
    positions[keys.indices.to_numpy()] = images["positions"].to_numpy()
    return Reuse(int(samples["images"].to_numpy().sum()), len(positions), int(positions.sum()))
