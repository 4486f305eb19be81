"""Writes a shard's samples, and the list of distinct images that they need codes for."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from mm_assets.encoders.model import SIZING_SETTINGS
from mm_assets.errors import RowRejected
from mm_assets.pipeline.executors.worker import Worker
from mm_assets.pipeline.inputs import Chain, Inputs
from mm_assets.pipeline.samples import Sample, SampleMaker, valid_row
from mm_assets.pipeline.steps.stage import CpuStage, Product
from mm_assets.sources.records import Reject
from mm_assets.store.formats.tables import IMAGES, REJECTS, SAMPLES, TableWriter, stream_rows
from mm_assets.store.formats.tokens import TokensWriter

NAME = "tokenized_rows"


def reads(inputs: Inputs, chain: Chain) -> dict[str, str]:
    return {"path": chain.shard.path, "rows": chain.file("rows").sha256}


def size(chain: Chain) -> int:
    return chain.receipts["validated_rows"].summary["accepted"]


def tokenize(worker: Worker, chain: Chain) -> Product:
    store = worker.inputs.store
    maker = SampleMaker(worker.inputs)
    geometry = maker.geometry.describe()
    distinct: dict[str, dict[str, Any]] = {}
    reasons: Counter[str] = Counter()
    totals = Counter(tokens=0, image_uses=0, visual_positions=0)
    with (
        store.temporary() as draft,
        TokensWriter(draft) as tokens,
        TableWriter(store, NAME, SAMPLES) as samples,
        TableWriter(store, NAME, REJECTS) as rejects,
        TableWriter(store, NAME, IMAGES) as images,
    ):
        for row in map(valid_row, stream_rows(store, chain.file("rows"))):
            worker.advance(1)
            try:
                sample = maker.make(row)
            except RowRejected as why:
                reject = Reject(row.sample_id, chain.shard.path, row.row, why.reason, why.detail)
                rejects.add(asdict(reject))
                reasons[why.reason] += 1
                continue
            rendered, described = sample.rendered, _describe(sample)
            tokens.add(
                rendered.input_ids,
                rendered.labels,
                rendered.generated_mask,
                [sizing.grid for sizing in sample.sizings],
                sample.image_keys,
                sample.record(geometry),
            )
            samples.add(described)
            distinct.update(_images(sample))
            totals.update(
                tokens=described["sequence_length"],
                image_uses=len(row.images),
                visual_positions=described["visual_positions"],
            )
        # Sorted, so that neither the order of rows nor their text can change the list.
        keys = sorted(distinct)
        for key in keys:
            images.add(distinct[key])
        tokens.finish_with(keys)
        return Product(
            {
                "tokens": store.keep(NAME, draft, ".safetensors"),
                "samples": samples.keep(),
                "images": images.keep(),
                "token_rejects": rejects.keep(),
            },
            {
                "accepted": samples.rows,
                "rejected": rejects.rows,
                "reasons": dict(reasons),
                "distinct_images": len(keys),
                **totals,
            },
        )


def _describe(sample: Sample) -> dict[str, Any]:
    row = sample.row
    return {
        "sample_id": row.sample_id,
        "row": row.row,
        "group_id": row.group_id,
        "images_group_id": row.images_group_id,
        "content_key": sample.content_key,
        "sequence_length": len(sample.rendered.input_ids),
        "supervised_tokens": sample.supervised_tokens,
        "generated_images": sum(image.role == "generated_state" for image in row.images),
        "visual_positions": sum(sizing.positions for sizing in sample.sizings),
        "selected_cap": sample.cap,
        "trace_problem_image_columns": row.trace_problem_image_columns,
        "image_columns": [image.key for image in row.images],
        "image_keys": sample.image_keys,
    }


def _images(sample: Sample) -> dict[str, dict[str, Any]]:
    return {
        key: {
            "key": key,
            "sha256": image.sha256,
            "steps": [tuple(step) for step in sizing.steps],
            "grid": sizing.grid,
            "positions": sizing.positions,
        }
        for key, image, sizing in zip(
            sample.image_keys, sample.row.images, sample.sizings, strict=True
        )
    }


STAGE = CpuStage(
    name=NAME,
    version=1,
    after="validated_rows",
    settings=tuple(sorted({"decode", "max_sequence_length", *SIZING_SETTINGS})),
    contract="tokenizer",
    reads=reads,
    run=tokenize,
    size=size,
)
