"""Writes a partition's samples, and the distinct requests for features that they make."""

from mm_assets.bursts import in_bursts
from mm_assets.conversation import Request
from mm_assets.encoders.interface import SIZING_SETTINGS
from mm_assets.errors import RowRejected
from mm_assets.pipeline.executors.worker import Worker
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.row_counts import RowCounts
from mm_assets.pipeline.samples import SampleMaker
from mm_assets.pipeline.steps.stage import CpuStage, Product
from mm_assets.sources.validation import Reject, ValidRow
from mm_assets.store.formats.tables import (
    IMAGES,
    REJECTS,
    REQUESTS,
    SAMPLES,
    TableWriter,
    stream_rows,
)
from mm_assets.store.formats.tokens import TokensWriter

NAME = "tokenized_rows"


def reads(inputs: Inputs, partition: PartitionState) -> dict[str, str]:
    # Outside the contract, which caches that were made without them must still match.
    stops = ",".join(map(str, inputs.model.family.checkpoint.stop_ids))
    return {"path": partition.shard.path, "stop_tokens": stops}


def size(partition: PartitionState) -> int:
    return partition.receipts["validated_rows"].summary["accepted"]


def tokenize(worker: Worker, partition: PartitionState) -> Product:
    store, shard = worker.inputs.store, partition.shard.path
    maker = SampleMaker(worker.inputs)
    geometry = maker.geometry.describe()
    distinct: dict[str, Request] = {}
    totals = dict.fromkeys(("tokens", "image_uses", "visual_positions"), 0)
    with (
        store.temporary() as path,
        TokensWriter(path) as tokens,
        TableWriter(store, NAME, SAMPLES) as samples,
        TableWriter(store, NAME, REJECTS) as rejects,
        TableWriter(store, NAME, REQUESTS) as requests,
        TableWriter(store, NAME, IMAGES) as images,  # TRANSITION
    ):
        counts = RowCounts(rejects)
        rows = in_bursts(map(ValidRow.from_stored, stream_rows(store, partition.file("rows"))))
        for row, sample in maker.make_all(rows, shard):
            worker.advance(1)
            if isinstance(sample, RowRejected):
                counts.reject(Reject(row.sample_id, shard, row.row, sample.reason, sample.detail))
                continue
            other = sample.rejected.warnings if sample.rejected else ()
            counts.accept(row.row, [*sample.rendered.warnings, *other])
            tokens.add(**sample.tensors(), record=sample.record(geometry))
            samples.add(described := sample.table_row())
            distinct.update(zip(sample.feature_keys, sample.requests, strict=True))
            totals["tokens"] += described["sequence_length"]
            totals["image_uses"] += len(sample.sizings)
            totals["visual_positions"] += described["visual_positions"]
        # Sorted, so that neither the order of rows nor their text can change the list.
        keys = sorted(distinct)
        for key in keys:
            requests.add(distinct[key].stored())
            one = distinct[key]  # TRANSITION
            steps = list(map(tuple, one.parameters["steps"]))  # TRANSITION
            images.add(one.stored() | {"sha256": one.input_digest, "steps": steps})  # TRANSITION
        tokens.finish_with(keys)
        outputs = {
            "tokens": store.keep(NAME, path, ".safetensors"),
            "samples": samples.keep(),
            "requests": requests.keep(),
            "images": images.keep(),  # TRANSITION
            "token_rejects": rejects.keep(),
        }
        return Product(outputs, {**counts.summary(), "distinct_images": len(keys), **totals})


STAGE = CpuStage(
    name=NAME,
    version=5,
    after="validated_rows",
    settings=tuple(sorted({"decode", "max_sequence_length", *SIZING_SETTINGS})),
    contract="tokenizer",
    takes=("rows",),
    reads=reads,
    run=tokenize,
    size=size,
    in_processes=True,
)
