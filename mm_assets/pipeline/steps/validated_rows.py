"""Sorts a partition's rows into conversations, with their ids and pictures' facts, and rejects."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import pyarrow as pa

from mm_assets.pipeline.choosing.signs import SignedReject, SignReader, text_of
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.row_counts import RowCounts
from mm_assets.pipeline.steps.stage import CpuStage, Product
from mm_assets.pipeline.worker import Worker
from mm_assets.sources.validation import VALIDATION_SETTINGS, Reject, ValidRow
from mm_assets.store.excluded import REJECT_SIGNS, exclusion_of
from mm_assets.store.exclusions import Exclusion, Exclusions
from mm_assets.store.formats.tables import REJECTS, ROWS, TableWriter, keep_table, stream_rows
from mm_assets.store.receipts import Receipt, TaskSpec
from mm_assets.store.store import Store

NAME = "validated_rows"


def size(partition: PartitionState) -> int:
    return partition.facts.rows


def variant(inputs: Inputs, spec: TaskSpec) -> TaskSpec:
    """What was made before a purge still serves, since it removed all that held its content."""
    specs = [spec.reading(purged=digest) for digest in inputs.exclusions.purges()]
    return next(filter(inputs.store.done, specs if len(specs) > 1 else ()), specs[0])


def validate(worker: Worker, partition: PartitionState) -> Product:
    def checked() -> Iterator[ValidRow | SignedReject]:
        for row in SignReader(worker.inputs, partition).validated(worker.threads):
            yield row
            worker.advance(1)

    store, exclusions = worker.inputs.store, worker.inputs.exclusions
    return _write(store, exclusions, partition.shard.path, checked(), [], partition.facts.rows)


def without_purged(store: Store, exclusions: Exclusions, old: Receipt) -> Product:
    """What `validate` would give once these are purged, from an earlier receipt's tables."""

    def stored(table: str) -> Iterator[dict[str, Any]]:
        return stream_rows(store, old.outputs[table]) if table in old.outputs else iter(())

    signs, purged = {one["row"]: one for one in stored("reject_signs")}, list(stored("purged"))
    rejects = ((Reject(**one), signs.get(one["row"])) for one in stored("row_rejects"))
    rows = chain[ValidRow | SignedReject](map(ValidRow.from_stored, stored("rows")), rejects)
    total = old.summary["accepted"] + old.summary["rejected"] + len(purged)
    return _write(store, exclusions, old.spec.inputs["path"], rows, purged, total)


def _write(
    store: Store,
    exclusions: Exclusions,
    shard: str,
    rows: Iterable[ValidRow | SignedReject],
    purged: list[dict[str, Any]],
    total: int,
) -> Product:
    """Of a purged row it keeps only the place, with those that are in `purged` already."""
    gone, names = exclusions.by_sign(purged=True), exclusions.purged()

    def drop(row: ValidRow | Reject, exclusion: Exclusion) -> None:
        purged.append(vars(Reject(row.sample_id, shard, row.row, "excluded", exclusion.digest)))

    with (
        TableWriter(store, NAME, ROWS) as accepted,
        TableWriter(store, NAME, REJECTS) as rejects,
        TableWriter(store, NAME, REJECT_SIGNS) as signs,
    ):
        counts = RowCounts(rejects)
        for row in rows:
            if not isinstance(row, ValidRow):
                reject, own = row
                if found := next(filter(None, map(gone.get, own["signs"] if own else ())), None):
                    drop(reject, found)
                    continue
                counts.reject(replace(reject, detail=names.without_names(reject.detail)))
                if own:
                    signs.add(own)
            elif gone and (found := _exclusion(row, gone)):
                drop(row, found)
            else:
                accepted.add(row.stored())
                counts.accept(row.row, row.conversation.warnings)
        assert accepted.rows + rejects.rows + len(purged) == total, shard
        outputs = {"rows": accepted.keep(), "row_rejects": rejects.keep()}
        if signs.rows:
            outputs["reject_signs"] = signs.keep()
    if purged:
        table = pa.Table.from_pylist(purged, REJECTS).sort_by("row")
        outputs["purged"] = keep_table(store, NAME, table)
    return Product(outputs, counts.summary())


def _exclusion(row: ValidRow, gone: Mapping[str, Exclusion]) -> Exclusion | None:
    """A purged row whose picture's field has been emptied would pass for one of text alone."""
    bare = None if row.conversation.media else gone.get(text_of(row.conversation))
    return bare or exclusion_of(row.stored(), gone)


STAGE = CpuStage(
    name=NAME,
    version=5,
    after="graph_overlay",
    settings=VALIDATION_SETTINGS,
    variant=variant,
    run=validate,
    size=size,
    in_processes=True,
)
