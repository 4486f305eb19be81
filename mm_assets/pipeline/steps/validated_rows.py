"""Sorts a shard's rows into accepted ones, with their identity and images' facts, and rejects."""

from collections import Counter
from dataclasses import asdict

from mm_assets.pipeline.executors.worker import Worker
from mm_assets.pipeline.inputs import Chain, Inputs
from mm_assets.pipeline.steps.stage import CpuStage, Product
from mm_assets.sources.records import Reject
from mm_assets.sources.validation import VALIDATION_SETTINGS, validate_rows
from mm_assets.store.formats.tables import REJECTS, ROWS, TableWriter

NAME = "validated_rows"


def reads(inputs: Inputs, chain: Chain) -> dict[str, str]:
    return dict(chain.receipts["graph_overlay"].work.inputs)


def size(chain: Chain) -> int:
    return chain.facts.rows


def validate(worker: Worker, chain: Chain) -> Product:
    inputs = worker.inputs
    reasons: Counter[str] = Counter()
    doubts: dict[str, dict[str, int]] = {}
    with (
        TableWriter(inputs.store, NAME, ROWS) as rows,
        TableWriter(inputs.store, NAME, REJECTS) as rejects,
    ):
        for row in validate_rows(inputs.source, chain.facts, chain.overlay, inputs.settings):
            if isinstance(row, Reject):
                reasons[row.reason] += 1
                rejects.add(asdict(row))
            else:
                rows.add(asdict(row))
                for kind in row.doubts:
                    doubts.setdefault(kind, {"rows": 0, "first": row.row})["rows"] += 1
            worker.advance(1)
        assert rows.rows + rejects.rows == chain.facts.rows, chain.shard.path
        counts = {"accepted": rows.rows, "rejected": rejects.rows, "reasons": dict(reasons)}
        return Product(
            {"rows": rows.keep(), "row_rejects": rejects.keep()},
            {**counts, "doubts": doubts} if doubts else counts,
        )


STAGE = CpuStage(
    name=NAME,
    version=1,
    after="graph_overlay",
    settings=VALIDATION_SETTINGS,
    reads=reads,
    run=validate,
    size=size,
)
