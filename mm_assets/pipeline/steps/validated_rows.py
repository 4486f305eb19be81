"""Sorts a partition's rows into conversations, with their ids and pictures' facts, and rejects."""

from collections.abc import Mapping
from dataclasses import replace

from mm_assets.bursts import in_bursts
from mm_assets.pipeline.choosing.signs import SignReader, text_of
from mm_assets.pipeline.executors.worker import Worker
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.row_counts import RowCounts
from mm_assets.pipeline.steps.stage import CpuStage, Product
from mm_assets.sources.validation import VALIDATION_SETTINGS, ValidRow
from mm_assets.store.excluded import REJECT_SIGNS, exclusion_of, purged_row
from mm_assets.store.exclusions import Exclusion
from mm_assets.store.formats.tables import REJECTS, ROWS, TableWriter
from mm_assets.store.receipts import TaskSpec

NAME = "validated_rows"


def size(partition: PartitionState) -> int:
    return partition.facts.rows


def variant(inputs: Inputs, spec: TaskSpec) -> TaskSpec:
    """What was made before a purge still serves, since it removed all that held its content."""
    specs = [spec.reading(purged=digest) for digest in inputs.exclusions.purges()]
    return next(filter(inputs.store.done, specs if len(specs) > 1 else ()), specs[0])


def validate(worker: Worker, partition: PartitionState) -> Product:
    inputs = worker.inputs
    gone, names = inputs.exclusions.by_sign(purged=True), inputs.exclusions.purged()
    with (
        TableWriter(inputs.store, NAME, ROWS) as rows,
        TableWriter(inputs.store, NAME, REJECTS) as rejects,
        TableWriter(inputs.store, NAME, REJECTS) as purged,
        TableWriter(inputs.store, NAME, REJECT_SIGNS) as signs,
    ):
        counts = RowCounts(rejects)
        for row in in_bursts(SignReader(inputs, partition).validated(worker.threads)):
            if not isinstance(row, ValidRow):
                reject, own = row[0], row[1].stored(row[0].row)
                if found := next(filter(None, map(gone.get, own["signs"])), None):
                    purged.add(purged_row(vars(reject), partition.shard.path, found))
                else:
                    counts.reject(replace(reject, detail=names.without_names(reject.detail)))
                    signs.add(own)
            elif gone and (found := _exclusion(row, gone)):
                purged.add(purged_row(row.ids, partition.shard.path, found))
            else:
                rows.add(row.stored())
                counts.accept(row.row, row.conversation.warnings)
            worker.advance(1)
        assert rows.rows + rejects.rows + purged.rows == partition.facts.rows, partition.key
        outputs = {"rows": rows.keep(), "row_rejects": rejects.keep()}
        optional = {"purged": purged, "reject_signs": signs}
        outputs |= {name: table.keep() for name, table in optional.items() if table.rows}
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
