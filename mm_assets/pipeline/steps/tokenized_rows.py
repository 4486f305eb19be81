"""Writes a partition's samples, and the list of distinct images that they need features for."""

from collections import Counter
from typing import Any

from mm_assets.encoders.interface import SIZING_SETTINGS
from mm_assets.errors import RowRejected, working_on
from mm_assets.pipeline.executors.worker import Worker
from mm_assets.pipeline.inputs import Chain, Inputs
from mm_assets.pipeline.row_counts import RowCounts
from mm_assets.pipeline.samples import SampleMaker
from mm_assets.pipeline.steps.stage import CpuStage, Product
from mm_assets.sources.validation import Reject, ValidRow
from mm_assets.store.formats.tables import IMAGES, REJECTS, SAMPLES, TableWriter, stream_rows
from mm_assets.store.formats.tokens import TokensWriter

NAME = "tokenized_rows"


def reads(inputs: Inputs, chain: Chain) -> dict[str, str]:
    return {"path": chain.shard.path}


def size(chain: Chain) -> int:
    return chain.receipts["validated_rows"].summary["accepted"]


def tokenize(worker: Worker, chain: Chain) -> Product:
    store, shard = worker.inputs.store, chain.shard.path
    maker = SampleMaker(worker.inputs)
    geometry = maker.geometry.describe()
    distinct: dict[str, dict[str, Any]] = {}
    totals = Counter(tokens=0, image_uses=0, visual_positions=0)
    with (
        store.temporary() as path,
        TokensWriter(path) as tokens,
        TableWriter(store, NAME, SAMPLES) as samples,
        TableWriter(store, NAME, REJECTS) as rejects,
        TableWriter(store, NAME, IMAGES) as images,
    ):
        counts = RowCounts(rejects)
        for row in map(ValidRow.from_stored, stream_rows(store, chain.file("rows"))):
            worker.advance(1)
            try:
                with working_on(f"{shard}, row {row.row}"):
                    sample = maker.make(row)
            except RowRejected as why:
                counts.reject(Reject(row.sample_id, shard, row.row, why.reason, why.detail))
                continue
            other = sample.rejected.warnings if sample.rejected else ()
            counts.accept(row.row, [*sample.rendered.warnings, *other])
            tokens.add(**sample.tensors(), record=sample.record(geometry))
            samples.add(described := sample.table_row())
            distinct.update(sample.image_rows())
            totals.update(
                tokens=described["sequence_length"],
                image_uses=len(sample.sizings),
                visual_positions=described["visual_positions"],
            )
        # Sorted, so that neither the order of rows nor their text can change the list.
        keys = sorted(distinct)
        for key in keys:
            images.add(distinct[key])
        tokens.finish_with(keys)
        outputs = {
            "tokens": store.keep(NAME, path, ".safetensors"),
            "samples": samples.keep(),
            "images": images.keep(),
            "token_rejects": rejects.keep(),
        }
        return Product(outputs, {**counts.summary(), "distinct_images": len(keys), **totals})


STAGE = CpuStage(
    name=NAME,
    version=3,
    after="validated_rows",
    settings=tuple(sorted({"decode", "max_sequence_length", *SIZING_SETTINGS})),
    contract="tokenizer",
    takes=("rows",),
    reads=reads,
    run=tokenize,
    size=size,
    in_processes=True,
)
