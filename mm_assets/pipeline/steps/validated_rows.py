"""Sorts a partition's rows into conversations, with their ids and pictures' facts, and rejects."""

from mm_assets.pipeline.executors.worker import Worker
from mm_assets.pipeline.inputs import Chain
from mm_assets.pipeline.row_counts import RowCounts
from mm_assets.pipeline.steps.stage import CpuStage, Product
from mm_assets.sources.validation import VALIDATION_SETTINGS, Reject, validate_rows
from mm_assets.store.formats.tables import REJECTS, ROWS, TableWriter

NAME = "validated_rows"


def size(chain: Chain) -> int:
    return chain.facts.rows


def validate(worker: Worker, chain: Chain) -> Product:
    inputs = worker.inputs
    with (
        TableWriter(inputs.store, NAME, ROWS) as rows,
        TableWriter(inputs.store, NAME, REJECTS) as rejects,
    ):
        counts = RowCounts(rejects)
        for row in validate_rows(chain.rows(inputs.source), chain.facts, inputs.settings):
            if isinstance(row, Reject):
                counts.reject(row)
            else:
                rows.add(row.stored())
                counts.accept(row.row, row.conversation.warnings)
            worker.advance(1)
        assert rows.rows + rejects.rows == chain.facts.rows, chain.key
        return Product({"rows": rows.keep(), "row_rejects": rejects.keep()}, counts.summary())


STAGE = CpuStage(
    name=NAME,
    version=2,
    after="graph_overlay",
    settings=VALIDATION_SETTINGS,
    run=validate,
    size=size,
)
