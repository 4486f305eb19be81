"""The counts of a report, from the store's tables alone."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.pipeline.choosing.selection import left_out, select, spans
from mm_assets.pipeline.media_counts import MediaCounts
from mm_assets.pipeline.rejects import all_reasons, count_by_config, reject_rate
from mm_assets.report.subject import Subject
from mm_assets.store.contents import Contents, Listed
from mm_assets.store.formats.tables import REJECTS, SAMPLES, SPLITS, read_table, split_names, tally
from mm_assets.threads import core_count, map_ahead

_MEDIA = ("image_uses", "distinct_images", "video_uses", "distinct_videos")
_COUNTS = ["sequence_length", "supervised_tokens", "visual_positions", "selected_cap", "videos"]
_COLUMNS = ["sample_id", "row", "media_names", "video_seconds", *_COUNTS]


class Counts:
    """Of one config, or of all."""

    def __init__(
        self, name: str, samples: pa.Table, reasons: Mapping[str, int], left_out: int
    ) -> None:
        self.name = name
        self.samples = samples
        """Lengths and counts, and each sample's `split`, `partition` and `index` within it."""
        self.reasons = dict(Counter(reasons).most_common())
        self.rows, self.rejected = samples.num_rows, sum(reasons.values())
        self.left_out, self.source_rows = left_out, self.rows + self.rejected + left_out
        self.reject_rate = reject_rate(self.rows + left_out, self.rejected)
        self.splits = dict.fromkeys(SPLITS, 0) | tally(samples["split"])
        lengths = samples["sequence_length"].to_numpy()
        self.tokens, self.longest = int(lengths.sum()), int(lengths.max(initial=0))
        self.median_length = round(np.median(lengths)) if len(lengths) else 0

    def sum(self, column: str) -> int:
        return int(self.samples[column].to_numpy().sum())


@dataclass(frozen=True)
class Census:
    total: Counts
    configs: Sequence[Counts]
    media: Mapping[str, int]
    """As `MediaCounts.summary`."""
    duplicates: int | None
    """As the build counts them, whether or not they are left out. Format 1 did not count."""
    left_out: pa.Table


def take_census(subject: Subject) -> Census:
    listed, absent, duplicates = _listed(subject)
    partitions, summary = subject.partitions, subject.summary
    # First, so that what it sorts has gone before the samples are read.
    media = summary if summary.keys() >= {*_MEDIA} else _media(subject, listed)

    def samples(number: int) -> pa.Table:
        table = read_table(subject.store, partitions[number].file("samples"), _COLUMNS)
        return _samples(table, number, *listed[number])

    tables = list(map_ahead(samples, range(len(partitions)), core_count(), 2 * core_count()))
    counted, parts, out = count_by_config(partitions), defaultdict(list), Counter[str]()
    by_shard = tally(absent["shard"])
    for partition, table in zip(partitions, tables, strict=True):
        parts[partition.shard.config].append(table)
        out[partition.shard.config] += by_shard.pop(partition.shard.path, 0)
    configs = [
        Counts(name, pa.concat_tables(own), counted[name]["reasons"], out[name])
        for name, own in parts.items()
    ]
    none = _samples(SAMPLES.empty_table(), 0, np.empty(0, np.int32), np.empty(0, np.int8))
    total = Counts("Total", pa.concat_tables(tables or [none]), all_reasons(counted), out.total())
    return Census(total, configs, {name: media[name] for name in _MEDIA}, duplicates, absent)


def _listed(subject: Subject) -> tuple[Listed, pa.Table, int | None]:
    """With the rows that are left out, and the number of duplicates."""
    if provenance := subject.provenance:
        contents = Contents(subject.store, provenance.release)
        return contents.places(), contents.left_out(), provenance.summary.get("duplicates")
    if not subject.partitions:
        return [], REJECTS.empty_table(), 0
    selection = select(subject.inputs, subject.partitions)
    kept, splits = selection.kept, selection.placed.splits
    listed = [(np.flatnonzero(kept[s]), splits[s][kept[s]]) for s in spans(subject.partitions)]
    absent = left_out(subject.inputs, subject.partitions, selection)
    return listed, pa.concat_tables([REJECTS.empty_table(), *absent]), selection.duplicates


def _samples(table: pa.Table, number: int, indexes: np.ndarray, splits: np.ndarray) -> pa.Table:
    table = table if len(indexes) == table.num_rows else table.take(indexes)
    return pa.table(
        {
            **{name: table[name] for name in ("sample_id", "row")},
            **{name: table[name].cast(pa.int32()) for name in _COUNTS},
            "images": pc.subtract(pc.list_value_length(table["media_names"]), table["videos"]).cast(
                pa.int32()
            ),
            "video_seconds": table["video_seconds"].cast(pa.float32()),
            "partition": np.full(len(indexes), number, np.int32),
            "index": indexes.astype(np.int32),
            "split": split_names(splits),
        }
    )


def _media(subject: Subject, listed: Listed) -> dict[str, int]:
    counts = MediaCounts(subject.store)
    for partition, (indexes, _) in zip(subject.partitions, listed, strict=True):
        samples = read_table(subject.store, partition.file("samples"), ["feature_keys", "videos"])
        counts.add(partition, samples.take(indexes))
    return counts.summary()
