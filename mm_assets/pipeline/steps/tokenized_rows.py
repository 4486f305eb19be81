"""Writes a partition's samples, and the distinct requests for features that they make."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any

from mm_assets.conversation import Request
from mm_assets.encoders.interface import SIZING_SETTINGS
from mm_assets.errors import RowRejected, working_on
from mm_assets.io.digests import digest_json
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.row_counts import RowCounts
from mm_assets.pipeline.samples import SampleMaker
from mm_assets.pipeline.steps.stage import CpuStage, Product
from mm_assets.pipeline.text_samples import TextSamples, Written
from mm_assets.pipeline.undecodable import Undecodable
from mm_assets.pipeline.worker import Worker
from mm_assets.sources.validation import Reject, ValidRow
from mm_assets.store.formats.tables import (
    REJECTS,
    REQUESTS,
    SAMPLES,
    TableWriter,
    stream_rows,
)
from mm_assets.store.formats.tokens import Tokens, TokensWriter
from mm_assets.store.receipts import Receipt
from mm_assets.store.store import Store
from mm_assets.store.upgrade.format_1 import upgrade_sample_row
from mm_assets.store.upgrade.tables import requests_name

NAME = "tokenized_rows"


def reads(inputs: Inputs, partition: PartitionState) -> dict[str, str]:
    # Outside the contract, which caches that were made without them must still match.
    stops = ",".join(map(str, inputs.model.family.checkpoint.stop_ids))
    found = {"path": partition.shard.path, "stop_tokens": stops}
    if partition.receipts["validated_rows"].summary.get("videos"):
        found["video"] = digest_json(inputs.model.family.video())
    return found | Undecodable(inputs.store, partition, inputs.clip_notes).inputs


def size(partition: PartitionState) -> int:
    return partition.receipts["validated_rows"].summary["accepted"]


def tokenize(worker: Worker, partition: PartitionState) -> Product:
    store, shard = worker.inputs.store, partition.shard.path
    texts = TextSamples(maker := SampleMaker(worker.inputs))
    geometry = maker.geometry.describe()
    undecodable = Undecodable(store, partition, worker.inputs.clip_notes)

    def written(row: ValidRow) -> Written:
        one = maker.make(row)
        undecodable.check(one.row.conversation.media, one.requests)
        record = one.record(geometry)
        return Written(one.table_row(), one.tensors(), record, one.requests, one.warnings)

    def results() -> Iterator[Written | Reject]:
        for row in worker.counting(stream_rows(store, partition.file("rows"), ValidRow.COLUMNS)):
            try:
                with working_on(f"{shard}, row {row['row']}"):
                    one = texts.make(row) or written(ValidRow.from_stored(row))
            except RowRejected as why:
                yield Reject(row["sample_id"], shard, row["row"], why.reason, why.detail)
            else:
                yield one

    return _write(store, results())


def without_rows(
    store: Store,
    old: Receipt,
    gone: Set[int],
    into: Store | None = None,
    tokenizer: Mapping[str, Any] | None = None,
    edit_metadata: Callable[[Any], Any] | None = None,
) -> Product:
    """What `tokenize` would give without these rows, from its outputs alone. It has no warnings.

    Only format 1 needs `tokenizer`, the identity of that contract.
    """
    files = old.outputs
    tokens = Tokens(store.checked(files["tokens"]), tokenizer or {})
    requests = list(map(Request.from_stored, stream_rows(store, files[requests_name(files)])))

    def results() -> Iterator[Written | Reject]:
        for index, columns in enumerate(stream_rows(store, files["samples"])):
            if columns["row"] not in gone:
                own = [requests[entry] for entry in tokens.entries[tokens.spans(index)[1]]]
                record = tokens.record(index)
                row, said = upgrade_sample_row(columns, record), record.get("metadata")
                if edit_metadata and (edited := edit_metadata(said)) != said:
                    record = record | {"metadata": edited}
                    row = row | {"metadata": json.dumps(edited, ensure_ascii=False)}
                yield Written(row, tokens.tensors(index), record, own)
        rejects = stream_rows(store, files["token_rejects"])
        yield from (Reject(**row) for row in rejects if row["row"] not in gone)

    return _write(into or store, results())


def _write(store: Store, results: Iterable[Written | Reject]) -> Product:
    distinct: dict[str, Request] = {}
    totals = dict.fromkeys(("tokens", "image_uses", "video_uses", "visual_positions"), 0)
    with (
        store.temporary() as path,
        TokensWriter(path) as tokens,
        TableWriter(store, NAME, SAMPLES) as samples,
        TableWriter(store, NAME, REJECTS) as rejects,
        TableWriter(store, NAME, REQUESTS) as requests,
    ):
        counts = RowCounts(rejects)
        for one in results:
            if isinstance(one, Reject):
                counts.reject(one)
                continue
            counts.accept(one.columns["row"], one.warnings)
            keys = one.columns["feature_keys"]
            tokens.add(**one.tensors, feature_keys=keys, record=one.record)
            samples.add(one.columns)
            distinct.update(zip(keys, one.requests, strict=True) if keys else ())
            totals["tokens"] += one.columns["sequence_length"]
            totals["image_uses"] += len(keys) - one.columns["videos"]
            totals["video_uses"] += one.columns["videos"]
            totals["visual_positions"] += one.columns["visual_positions"]
        # Sorted, so that neither the order of rows nor their text can change the list.
        keys = sorted(distinct)
        for key in keys:
            requests.add(distinct[key].stored())
        tokens.finish_with(keys)
        outputs = {
            "tokens": store.keep(NAME, path, ".safetensors", tokens.sha256),
            "samples": samples.keep(),
            "requests": requests.keep(),
            "token_rejects": rejects.keep(),
        }
        clips = sum(request.kind == "video" for request in distinct.values())
        totals |= {"distinct_images": len(keys) - clips, "distinct_videos": clips}
        return Product(outputs, counts.summary() | totals)


STAGE = CpuStage(
    name=NAME,
    version=7,
    after="validated_rows",
    settings=tuple(sorted({"decode", "max_sequence_length", *SIZING_SETTINGS})),
    contract="tokenizer",
    takes=("rows",),
    reads=reads,
    run=tokenize,
    size=size,
    in_processes=True,
)
