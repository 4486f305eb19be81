"""Lists a partition's rows that repeat a picture or a question of an evaluation set."""

from collections.abc import Iterable, Set
from typing import Any

from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.matching.prompts import Prompt
from mm_assets.pipeline.matching.stored import stored_prompts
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
    inputs, prompts = worker.inputs, worker.inputs.eval_sets.prompts()
    numbers = read_table(inputs.store, partition.file("rows"), ["row"])[0].to_numpy()
    own = stored_prompts(inputs, partition, numbers, generated=True)

    def place(prompt: Prompt) -> dict[str, Any]:
        number, facts = inputs.eval_sets.parts()[prompt.part]
        return {"eval_set": number, "eval_shard": facts.path, "eval_row": prompt.row}

    found: dict[int, dict[str, Any]] = {}
    for row, key, pixels in prompts.picture_copies(own):
        number, its_key = prompts.owners[pixels]
        found.setdefault(row, {"image": key, "eval_image": its_key, **place(prompts.rows[number])})
    for row, number in prompts.question_copies(own):
        found.setdefault(row, place(prompts.rows[number]))
    worker.advance(size(partition))
    rows = ({"row": number, **found[number]} for number in sorted(found))
    summary = {"eval_rows": len(prompts.rows), "eval_pictures": len(prompts.owners)}
    return _write(inputs.store, rows, summary)


def without_rows(store: Store, old: Receipt, gone: Set[int], into: Store | None = None) -> Product:
    rows = stream_rows(store, old.outputs["overlaps"])
    return _write(into or store, (row for row in rows if row["row"] not in gone), old.summary)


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
