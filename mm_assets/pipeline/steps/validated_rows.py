"""Sorts a partition's rows into conversations, with their ids and pictures' facts, and rejects."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa

from mm_assets.errors import ShardError
from mm_assets.pipeline.choosing.signs import SignReader, text_of
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.matching.questions import sketch_of
from mm_assets.pipeline.row_counts import RowCounts
from mm_assets.pipeline.steps.stage import CpuStage, Product
from mm_assets.pipeline.worker import Worker
from mm_assets.sources.containers.base import BLANKED
from mm_assets.sources.excluded import exclusion_of
from mm_assets.sources.identity import is_held_out
from mm_assets.sources.memory.folder import GIVE_AGAIN
from mm_assets.sources.validation import VALIDATION_SETTINGS, Reject, ValidRow, validate_rows
from mm_assets.store.excluded import REJECT_SIGNS, rows_of
from mm_assets.store.exclusions import Exclusion, Exclusions
from mm_assets.store.formats.tables import REJECTS, ROWS, TableWriter, keep_table
from mm_assets.store.receipts import Receipt, TaskSpec
from mm_assets.store.store import Store

NAME = "validated_rows"


def reads(inputs: Inputs, partition: PartitionState) -> dict[str, str]:
    """A row of a held-out file needs no reply."""
    shard = partition.shard
    held_out = is_held_out(shard.own_path, inputs.settings.of(shard.dataset).source_splits)
    return {"held_out": "true"} if held_out else {}


def size(partition: PartitionState) -> int:
    return partition.facts.rows


def variant(inputs: Inputs, spec: TaskSpec) -> TaskSpec:
    """What was made before a purge still serves, since it removed all that held its content."""
    specs = [spec.reading(purged=digest) for digest in inputs.exclusions.purges()]
    return next(filter(inputs.store.done, specs if len(specs) > 1 else ()), specs[0])


def validate(worker: Worker, partition: PartitionState) -> Product:
    inputs, facts, signs = worker.inputs, partition.facts, SignReader(worker.inputs, partition)

    def checked() -> Iterator[ValidRow | Reject]:
        rows, signs_of = partition.rows(inputs.source), lambda row: signs.of(row).stored()
        judged = validate_rows(rows, facts, inputs.settings, worker.threads, signs_of)
        yield from worker.counting(judged)

    return write_rows(inputs.store, inputs.exclusions, facts.path, checked(), [], facts.rows)


def without_purged(store: Store, exclusions: Exclusions, old: Receipt) -> Product:
    """What `validate` would give once these are purged, from an earlier receipt's tables."""
    stored = partial(rows_of, store, old.outputs)
    signs, purged = {one["row"]: one for one in stored("reject_signs")}, list(stored("purged"))
    rejects = (Reject(**one, signs=signs.get(one["row"])) for one in stored("row_rejects"))
    rows = chain[ValidRow | Reject](map(ValidRow.from_stored, stored("rows")), rejects)
    total = old.summary["accepted"] + old.summary["rejected"] + len(purged)
    return write_rows(store, exclusions, old.spec.inputs["path"], rows, purged, total)


def write_rows(
    store: Store,
    exclusions: Exclusions,
    shard: str,
    rows: Iterable[ValidRow | Reject],
    purged: list[dict[str, Any]],
    total: int,
) -> Product:
    """Of a purged row it keeps only the place, with those that are in `purged` already."""
    gone, names = exclusions.by_sign(purged=True), exclusions.purged()
    with (
        TableWriter(store, NAME, ROWS) as accepted,
        TableWriter(store, NAME, REJECTS) as rejects,
        TableWriter(store, NAME, REJECT_SIGNS) as signs,
    ):
        counts, kinds = RowCounts(rejects), Counter[str]()
        for row in rows:
            if gone and (found := _exclusion(row, gone)):
                purged.append(vars(Reject(row.sample_id, shard, row.row, "excluded", found.digest)))
            elif isinstance(row, Reject) and row.reason == BLANKED:
                raise ShardError(
                    f"{shard}, row {row.row} was purged from the store's copy, and is no longer "
                    f"excluded. {GIVE_AGAIN}"
                )
            elif isinstance(row, Reject):
                counts.reject(replace(row, detail=names.without_names(row.detail)))
                if row.signs:
                    signs.add(row.signs)
            else:
                accepted.add(row.stored() | {"question_sketch": sketch_of(row.conversation)})
                counts.accept(row.row, row.conversation.warnings)
                for media in row.conversation.media:
                    kinds[media.kind] += 1
        assert accepted.rows + rejects.rows + len(purged) == total, shard
        outputs = {"rows": accepted.keep(), "row_rejects": rejects.keep()}
        if signs.rows:
            outputs["reject_signs"] = signs.keep()
    if purged:
        table = pa.Table.from_pylist(purged, REJECTS).sort_by("row")
        outputs["purged"] = keep_table(store, NAME, table)
    own = {"videos": kinds["video"], "text_only": not kinds}
    return Product(outputs, counts.summary() | {name: one for name, one in own.items() if one})


def _exclusion(row: ValidRow | Reject, gone: Mapping[str, Exclusion]) -> Exclusion | None:
    if isinstance(row, Reject):
        return next(filter(None, map(gone.get, row.signs["signs"] if row.signs else ())), None)
    # A purged row whose picture's field has been emptied would pass for one of text alone.
    bare = None if row.conversation.media else gone.get(text_of(row.conversation))
    return bare or exclusion_of(row.stored(), gone)


STAGE = CpuStage(
    name=NAME,
    version=9,
    after="graph_overlay",
    settings=VALIDATION_SETTINGS,
    reads=reads,
    variant=variant,
    run=validate,
    size=size,
    in_processes=True,
)
