"""Sorts a partition's rows into conversations, with their ids and pictures' facts, and rejects."""

from mm_assets.bursts import in_bursts
from mm_assets.pipeline.choosing.excluded import exclusion_of, purged_row
from mm_assets.pipeline.executors.worker import Worker
from mm_assets.pipeline.inputs import Chain, Inputs
from mm_assets.pipeline.row_counts import RowCounts
from mm_assets.pipeline.steps.stage import CpuStage, Product
from mm_assets.sources.validation import VALIDATION_SETTINGS, Reject, validate_rows
from mm_assets.store.formats.tables import REJECTS, ROWS, TableWriter
from mm_assets.store.receipts import Work

NAME = "validated_rows"


def size(chain: Chain) -> int:
    return chain.facts.rows


def variant(inputs: Inputs, work: Work) -> Work:
    """What was made before a purge still serves, since it removed all that held its content."""
    works = [work.reading(purged=digest) for digest in inputs.exclusions.purges()]
    return next(filter(inputs.store.done, works if len(works) > 1 else ()), works[0])


def validate(worker: Worker, chain: Chain) -> Product:
    inputs = worker.inputs
    gone = inputs.exclusions.by_digest(purged=True)
    with (
        TableWriter(inputs.store, NAME, ROWS) as rows,
        TableWriter(inputs.store, NAME, REJECTS) as rejects,
        TableWriter(inputs.store, NAME, REJECTS) as purged,
    ):
        counts = RowCounts(rejects)
        read = chain.rows(inputs.source)
        for row in in_bursts(validate_rows(read, chain.facts, inputs.settings, worker.threads)):
            if isinstance(row, Reject):
                counts.reject(row)
            elif found := gone and exclusion_of(row.stored(), gone):
                purged.add(purged_row(row.ids, chain.shard.path, found))
            else:
                rows.add(row.stored())
                counts.accept(row.row, row.conversation.warnings)
            worker.advance(1)
        assert rows.rows + rejects.rows + purged.rows == chain.facts.rows, chain.key
        outputs = {"rows": rows.keep(), "row_rejects": rejects.keep()}
        return Product(
            outputs | ({"purged": purged.keep()} if purged.rows else {}), counts.summary()
        )


STAGE = CpuStage(
    name=NAME,
    version=4,
    after="graph_overlay",
    settings=VALIDATION_SETTINGS,
    variant=variant,
    run=validate,
    size=size,
    in_processes=True,
)
