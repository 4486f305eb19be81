"""One row for each sample that is not left out, with its split."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from mm_assets.errors import SourceError
from mm_assets.io.digests import digest_bytes, digest_json
from mm_assets.pipeline.choosing.selection import Selection, left_out, select, spans
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.media_counts import MediaCounts
from mm_assets.pipeline.rejects import count_by_config, merged_rejects, require_samples
from mm_assets.pipeline.run_info import run_info
from mm_assets.pipeline.steps.stage import Product
from mm_assets.settings.fields import SPLIT_SETTINGS
from mm_assets.sources.identity import split_score
from mm_assets.store.formats.index import IndexWriter
from mm_assets.store.formats.tables import (
    MANIFEST,
    REJECTS,
    SPLITS,
    TableWriter,
    image_counts,
    keep_table,
    read_table,
    split_names,
    tally,
)
from mm_assets.store.receipts import Receipt, TaskSpec
from mm_assets.store.records import FileRef
from mm_assets.store.store import Store

NAME = "split_manifest"
VERSION = 6
MANIFEST_INPUTS = ("samples", "row_rejects", "token_rejects")
ATTACHMENTS = ("index", "left_out")


@dataclass(frozen=True)
class Manifest:
    receipt: Receipt
    selection: Selection


def build_manifest(inputs: Inputs, partitions: Sequence[PartitionState], run_id: str) -> Manifest:
    """Reads the ledger and leaves it as it is: only a release makes a placement stick."""
    started, store = time.monotonic(), inputs.store
    require_samples(inputs, partitions)
    selection = select(inputs, partitions)
    splits, kept, reasons = selection.placed.splits, selection.kept, Counter[str]()
    with TableWriter(store, NAME, REJECTS) as absent:
        for table in left_out(inputs, partitions, selection):
            absent.add_table(table)
            reasons.update(tally(table["reason"]))
        if not kept.any():
            counts = ", ".join(f"{count:,} {reason}" for reason, count in reasons.most_common())
            raise SourceError(
                f"Every sample is left out ({counts}), so no release was published. Check where, "
                "eval_sets and the exclusions."
            )
        outputs = {"left_out": absent.keep()} if reasons else {}
    spec = manifest_spec(inputs, partitions, splits[kept], outputs.get("left_out"))
    if receipt := store.done(spec):
        return Manifest(receipt, selection)
    listed = list_samples(store, partitions, splits, kept)
    summary = listed.summary | {
        "left_out": dict(reasons.most_common()),
        "duplicates": selection.duplicates,
        "rows_following_names": selection.placed.followers,
    }
    made = run_info(run_id, time.monotonic() - started)
    receipt = Receipt(spec=spec, outputs=outputs | listed.outputs, summary=summary, run_info=made)
    return Manifest(store.commit(receipt), selection)


def manifest_spec(
    inputs: Inputs, partitions: Sequence[PartitionState], splits: np.ndarray, absent: FileRef | None
) -> TaskSpec:
    """`splits` are those of the listed samples, and `absent` is the table of the others."""
    digests = [[c.key, *(c.file(name).sha256 for name in MANIFEST_INPUTS)] for c in partitions]
    return TaskSpec(
        stage=NAME,
        version=VERSION,
        settings=inputs.settings.pick(*SPLIT_SETTINGS, "source_splits"),
        inputs={"shards": digest_json(digests), "placements": digest_bytes(splits.tobytes())},
    ).reading(left_out=absent.sha256 if absent else None)


def list_samples(
    store: Store, partitions: Sequence[PartitionState], splits: np.ndarray, kept: np.ndarray
) -> Product:
    """Writes the manifest, its index and the rejects."""
    outputs = {}
    configs, media = count_by_config(partitions), MediaCounts(store)
    datasets: dict[str, Counter[str]] = defaultdict(Counter)
    with (
        TableWriter(store, NAME, MANIFEST) as manifest,
        store.temporary() as path,
        IndexWriter(path) as index,
    ):
        for number, (partition, span) in enumerate(zip(partitions, spans(partitions), strict=True)):
            samples = read_table(store, partition.file("samples"))
            indexes = np.flatnonzero(kept[span])
            out = partition.facts.rows - len(indexes)
            out -= (rejected := count_by_config([partition])[partition.shard.config]["rejected"])
            own, counts = split_names(splits[span][indexes]), configs[partition.shard.config]
            counts["rows"] -= samples.num_rows - len(indexes)
            samples = samples.take(indexes)
            manifest.add_table(rows := _manifest_rows(number, partition, samples, own, indexes))
            index.add(rows)
            found = dict.fromkeys(SPLITS, 0) | tally(own) | ({"left_out": out} if out else {})
            counts.update((name, counts.get(name, 0) + count) for name, count in found.items())
            datasets[partition.shard.dataset].update(found, rows=len(indexes), rejected=rejected)
            media.add(partition, samples)
        index.finish()
        outputs["index"] = store.keep(NAME, path, ".safetensors", index.sha256)
        outputs["rejects"] = keep_table(store, NAME, merged_rejects(store, partitions))
        outputs["manifest"] = manifest.keep()
    summary = {
        "rows": int(kept.sum()),
        "rejected": sum(counts["rejected"] for counts in configs.values()),
        **media.summary(),
        "configs": configs,
        "datasets": {name: dict(counts) for name, counts in datasets.items()},
    }
    return Product(outputs, summary)


def _manifest_rows(
    number: int, partition: PartitionState, samples: pa.Table, own: pa.Array, indexes: np.ndarray
) -> pa.Table:
    count = samples.num_rows
    added: dict[str, Any] = {
        "split": own,
        "split_score": [split_score(group) for group in samples["group_id"].to_pylist()],
        "config": pa.repeat(partition.shard.config, count),
        "dataset": pa.repeat(partition.shard.dataset, count),
        "shard": pa.repeat(partition.shard.path, count),
        "cache_shard": pa.repeat(number, count),
        "cache_index": indexes,
        "images": image_counts(samples),
    }
    columns = {name: added[name] if name in added else samples[name] for name in MANIFEST.names}
    return pa.Table.from_pydict(columns, MANIFEST)
