"""A release of any number of rows, made of synthetic tables around one real shard's samples."""

import os

import numpy as np
import pyarrow as pa

from mm_assets.store import releases
from mm_assets.store.formats.tables import keep_table, read_table
from mm_assets.store.formats.tokens import Tokens, TokensWriter
from mm_assets.store.store import Store


def inflate(project, shards, rows, configs=18):
    """Publishes `shards` of `rows` samples and `rows // 20` rejects each.

    Its ids and digests are random, so it is fit for a report and for nothing else.
    """
    store, random = Store(project.store), np.random.default_rng(0)
    release, provenance = releases.readable_current(store)
    first = release.partitions[0]
    keys = provenance.partition_receipts[first.shard]
    receipts = {stage: store.receipt(stage, key) for stage, key in keys.items()}
    counts = {"rows": rows, "samples": rows, "requests": 5 * rows, "row_rejects": rows // 20}
    tables = {name: read_table(store, first.files[name]) for name in counts}
    tables = {name: t.take(np.arange(counts[name]) % t.num_rows) for name, t in tables.items()}
    tokens = _repeated_tokens(store, first.files["tokens"], rows)

    def digests(count, digits):
        return pa.array(
            np.frombuffer(random.bytes(count * digits // 2).hex().encode(), f"S{digits}")
        )

    partitions, partition_receipts = [], {}
    for number in range(shards):
        config = f"Config {number % configs:02}"
        shard, ids = f"{config}/train-{number:05}.parquet", digests(rows, 24)
        (project.source / config).mkdir(exist_ok=True)
        os.link(project.source / first.shard, project.source / shard)
        changes = {
            "rows": {"sample_id": ids},
            "samples": {
                "sample_id": ids,
                "media_names": [["picture"] * 5] * rows,
                "content_key": digests(rows, 64),
                "sequence_length": random.lognormal(7.8, 0.7, rows).clip(max=32768).astype(int),
                "selected_cap": random.choice([960, 768, 512], rows, p=[0.97, 0.02, 0.01]),
            },
            "requests": {"key": digests(counts["requests"], 64)},
            "row_rejects": {"shard": [shard] * counts["row_rejects"]},
        }
        files = {n: keep_table(store, "x", _with(tables[n], c)) for n, c in changes.items()}
        files["tokens"] = tokens
        summaries = {
            "source_shards": {"path": shard, "config": config},
            "validated_rows": {"rejected": rows // 20, "reasons": {"empty_text": rows // 20}},
            "tokenized_rows": {"accepted": rows},
        }
        partition_receipts[shard] = {}
        for stage, receipt in receipts.items():
            spec = type(receipt.spec)(stage=stage, version=0, inputs={"path": shard})
            outputs = {name: files.get(name, file) for name, file in receipt.outputs.items()}
            summary = receipt.summary | summaries.get(stage, {})
            store.commit(
                type(receipt)(
                    spec=spec, outputs=outputs, summary=summary, run_info=receipt.run_info
                )
            )
            partition_receipts[shard][stage] = spec.key
        partitions.append(first.model_copy(update={"key": shard, "shard": shard, "config": config}))

    splits = random.choice(["train", "validation", "test"], shards * rows, p=[0.98, 0.01, 0.01])
    numbers, indexes = np.divmod(np.arange(shards * rows), rows)
    listed = {"cache_shard": numbers, "cache_index": indexes, "split": splits}
    manifest = keep_table(store, "x", pa.table(listed))
    large = releases.Release(
        **release.model_dump() | {"partitions": partitions, "manifest": manifest}
    ).identified()
    changed = {"release": large.id, "partition_receipts": partition_receipts}
    releases.publish(store, large, provenance.model_copy(update=changed))


def _with(table, columns):
    return pa.table(
        {name: columns.get(name, table[name]) for name in table.column_names}, table.schema
    )


def _repeated_tokens(store, file, rows):
    tokens = Tokens(store.files.fetch(file), {})
    with store.temporary() as draft, TokensWriter(draft) as writer:
        for index in np.arange(rows) % len(tokens):
            span, images = tokens.spans(index)
            arrays = (tokens.input_ids[span], tokens.labels[span], tokens.generated_mask[span])
            grids = tokens.grids[images]
            writer.add(*arrays, grids, ["key"] * len(grids), tokens.record(index))
        writer.finish_with(["key"])
        return store.keep("x", draft, ".safetensors")
