"""Partitions that no source has: a real one's tokens and features, under random digests."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.recorded import recorded_partitions
from mm_assets.settings import Settings
from mm_assets.sources.identity import sample_id
from mm_assets.store.contents import Contents
from mm_assets.store.formats.digests import WHOLE, as_hex
from mm_assets.store.formats.tables import keep_table, read_table
from mm_assets.store.releases import find_id
from mm_assets.store.store import Store
from mm_assets_tests.kit.chats import MODELS, said
from mm_assets_tests.kit.corpus import png
from mm_assets_tests.kit.project import Project

ROWS = 4000
"""Of each partition. Every row has a prompt and a picture of its own."""
_MADE_BY = {"rows": "validated_rows", "samples": "tokenized_rows", "requests": "tokenized_rows"}
_DIGESTS = ("content_id", "group_id", "images_group_id", "content_key", "fields_id", "pixels_id")


def project_in(folder: Path) -> Project:
    return Project(folder, MODELS / "qwen3_vl")


def inputs_of(folder: Path) -> Inputs:
    return Inputs(Settings(**project_in(folder).settings(partition_rows=100 * ROWS)))


def build_original(folder: Path) -> None:
    project = project_in(folder)
    project.source.mkdir(parents=True)
    (project.source / "0.png").write_bytes(png(0))
    rows = (
        said(f"<image>Question {n}?", "An answer" + "." * (n % 99), image="0.png")
        for n in range(ROWS)
    )
    (project.source / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    # As a trial, so that it places nothing and is no release to compare with.
    project.build(max_source_shards=1, partition_rows=100 * ROWS)
    (folder / "original").write_text(find_id(Store(project.store), None))


def forge(folder: Path, name: str, seeds: Sequence[int]) -> None:
    """A partition for each seed, which decides its content."""
    store = inputs_of(folder).store
    (original,) = recorded_partitions(Contents(store, (folder / "original").read_text()))
    tables = {table: read_table(store, original.file(table)) for table in _MADE_BY}
    keys = {}
    for number, seed in enumerate(seeds):
        path = f"part-{number:05}.jsonl"
        made = _tables(tables, original.shard.config, path, np.random.default_rng(seed))
        files = {table: keep_table(store, _MADE_BY[table], made[table]) for table in made}
        place = {"path": path, "sha256": f"{seed:064x}"}
        changed = {"path": path, "shard": place["sha256"]}
        changed |= {table: file.sha256 for table, file in files.items()}
        keys[path] = {}
        for stage, receipt in original.receipts.items():
            spec = receipt.spec.reading(
                **{k: v for k, v in changed.items() if k in receipt.spec.inputs}
            )
            outputs = {output: files.get(output, file) for output, file in receipt.outputs.items()}
            summary = receipt.summary | (place if stage == "source_shards" else {})
            store.commit(
                type(receipt)(
                    spec=spec, outputs=outputs, summary=summary, run_info=receipt.run_info
                )
            )
            keys[path][stage] = spec.key
    (folder / f"{name}.json").write_text(json.dumps(keys))


def forged_partitions(folder: Path, name: str, store: Store) -> list[PartitionState]:
    return [
        PartitionState.recorded(
            path, {stage: store.receipt(stage, key) for stage, key in keys.items()}
        )
        for path, keys in json.loads((folder / f"{name}.json").read_text()).items()
    ]


def _tables(
    original: dict[str, pa.Table], config: str, path: str, random: np.random.Generator
) -> dict[str, pa.Table]:
    def digests() -> pa.Array:
        return as_hex(np.frombuffer(random.bytes(ROWS * WHOLE.itemsize), WHOLE))

    def with_columns(table: pa.Table, columns: dict[str, pa.Array]) -> pa.Table:
        own = [columns[n] if n in columns else table[n] for n in table.column_names]
        return pa.table(own, schema=table.schema)

    new = {name: digests() for name in _DIGESTS}
    new |= {"prompt_id": new["group_id"], "images_prompt_id": new["images_group_id"]}
    new["sample_id"] = pa.array([sample_id(config, path, row) for row in range(ROWS)])
    # A hash, and a few means, which is enough to keep pictures from looking alike.
    sketches = np.frombuffer(random.bytes(ROWS * 16), "S16").astype("S264")
    facts = {"sha256": digests(), "pixels_sha256": digests(), "sketch": as_hex(sketches)}
    pictures = pa.Table.from_struct_array(original["rows"]["media"].combine_chunks().flatten())
    pictures = with_columns(pictures, facts).to_struct_array().combine_chunks()
    keys, offsets = digests(), np.arange(ROWS + 1, dtype=np.int32)
    new["media"] = pa.ListArray.from_arrays(offsets, pictures)
    new["feature_keys"] = pa.ListArray.from_arrays(offsets, keys)
    requests = original["requests"].take(np.zeros(ROWS, np.int32))
    requests = with_columns(requests, {"key": keys, "input_digest": facts["sha256"]})
    return {
        "rows": with_columns(original["rows"], new),
        "samples": with_columns(original["samples"], new),
        "requests": requests.sort_by("key"),
    }
