"""Partitions whose pictures are all in the store, each in a random segment."""

import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.many_rows.forging import ROWS, inputs_of, project_in
from mm_assets.pipeline.executors.pool import LocalPool
from mm_assets.pipeline.executors.scheduling import run_model_stage
from mm_assets.pipeline.inputs import PartitionState
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.run_info import run_info
from mm_assets.pipeline.steps import encoded_cache
from mm_assets.sources.facts import Shard
from mm_assets.store.formats.digests import WHOLE, as_hex
from mm_assets.store.formats.segments import write_segment
from mm_assets.store.formats.tables import keep_table
from mm_assets.store.formats.tensors import RowType
from mm_assets.store.receipts import Receipt, TaskSpec
from mm_assets.store.records import FileRef

# One output, of four bytes a picture, so that the store stays small.
_STAGE = replace(encoded_cache.STAGE, outputs=lambda _: {"codes": RowType("I32")})


def prepare(folder: Path, partitions: int) -> None:
    source = project_in(folder).source
    source.mkdir()
    (source / "rows.jsonl").write_text('{"question": "Why?", "answer": "So."}')
    inputs, random, files = inputs_of(folder), np.random.default_rng(0), []
    store, kind = inputs.store, _STAGE.kind(inputs)
    store.mark()
    keys = np.frombuffer(random.bytes(partitions * ROWS * WHOLE.itemsize), WHOLE)
    for old, new in zip(
        *(one.reshape(-1, ROWS) for one in (keys, random.permutation(keys))), strict=True
    ):
        own = map(bytes.fromhex, as_hex(old).to_pylist())
        write_segment(store, _STAGE.name, kind, {key: {"codes": key[:4]} for key in own}, None)
        # It serves as both `requests` and `samples`.
        column = as_hex(np.sort(new))
        table = pa.table({"key": column, "feature_keys": column, "positions": [1] * ROWS})
        files.append(keep_table(store, "tokenized_rows", table).model_dump())
    (folder / "tables.json").write_text(json.dumps(files))


def refer(folder: Path) -> None:
    inputs, jobs = inputs_of(folder), []
    for number, file in enumerate(json.loads((folder / "tables.json").read_text())):
        spec = TaskSpec(stage="tokenized_rows", version=0, settings={}, inputs={})
        outputs = dict.fromkeys(("requests", "samples"), FileRef(**file))
        receipt = Receipt(spec=spec, outputs=outputs, summary={}, run_info=run_info("benchmark", 0))
        partition = PartitionState(Shard(path=f"{number}.jsonl", config="", size=0)).extended(
            receipt
        )
        jobs.append((partition, _STAGE.spec(inputs, partition)))
    with closing(LocalPool(inputs, "benchmark", Progress())) as pool:
        for outcome in run_model_stage(inputs, _STAGE, jobs, pool, Progress(), "benchmark"):
            assert outcome.result.summary["reused"] == ROWS
