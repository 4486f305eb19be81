"""Lists a partition's rows that repeat a picture or a question of an evaluation set."""

from collections.abc import Iterable, Set
from functools import partial
from typing import Any

import numpy as np

from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.matching.evaluation import EvalRow
from mm_assets.pipeline.matching.stored import pictures_in, questions_in, sketches_in, thumbnails_in
from mm_assets.pipeline.steps.stage import CpuStage, Product
from mm_assets.pipeline.worker import Worker
from mm_assets.store.formats.tables import OVERLAPS, TableWriter, read_table, stream_rows
from mm_assets.store.receipts import Receipt
from mm_assets.store.store import Store

NAME = "eval_overlap"


def reads(inputs: Inputs, partition: PartitionState) -> dict[str, str]:
    return {"eval_sets": inputs.eval_sets.digest()}


def size(partition: PartitionState) -> int:
    return partition.receipts["validated_rows"].summary["accepted"]


def find_overlaps(worker: Worker, partition: PartitionState) -> Product:
    inputs, file = worker.inputs, partition.file("rows")
    store, index = inputs.store, inputs.eval_sets.index()

    def place(row: EvalRow) -> dict[str, Any]:
        number, facts = inputs.eval_sets.parts()[row.part]
        return {"eval_set": number, "eval_shard": facts.path, "eval_row": row.row}

    found: dict[int, dict[str, Any]] = {}
    pictures = pictures_in(store, file)
    copies = index.pictures.copies(
        sketches_in(pictures), partial(thumbnails_in, inputs, partition, pictures)
    )
    for picture in pictures.select(["row", "key", "pixels"]).to_pylist() if copies else ():
        if picture["pixels"] in copies:
            row, key = index.places[copies[picture["pixels"]][0]]
            pair = {"image": picture["key"], "eval_image": key, **place(row)}
            found.setdefault(picture["row"], pair)
    bare = np.setdiff1d(read_table(store, file, ["row"])[0], pictures["row"])
    asked = questions_in(store, file, bare) if index.questions and len(bare) else {}
    for number, same in zip(asked, index.questions.find(list(asked.values())), strict=True):
        if same:
            found[number] = place(index.rows[same[0]])
    worker.advance(size(partition))
    rows = ({"row": number, **found[number]} for number in sorted(found))
    return _write(store, rows, {"eval_rows": len(index.rows), "eval_pictures": len(index.places)})


def without_rows(store: Store, old: Receipt, gone: Set[int]) -> Product:
    rows = stream_rows(store, old.outputs["overlaps"])
    return _write(store, (row for row in rows if row["row"] not in gone), old.summary)


def _write(store: Store, rows: Iterable[dict[str, Any]], summary: dict[str, Any]) -> Product:
    with TableWriter(store, NAME, OVERLAPS) as overlaps:
        for row in rows:
            overlaps.add(row)
        return Product({"overlaps": overlaps.keep()}, summary | {"overlaps": overlaps.rows})


STAGE = CpuStage(
    name=NAME,
    version=2,
    after="validated_rows",
    takes=("rows",),
    switch="eval_sets",
    reads=reads,
    run=find_overlaps,
    size=size,
)
