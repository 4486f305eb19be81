"""Estimates how much disk a release will take."""

from contextlib import suppress

from mm_assets.errors import RowRejected, ShardError
from mm_assets.pipeline.inputs import Inputs
from mm_assets.pipeline.planning.plan import Plan
from mm_assets.pipeline.samples import SampleMaker
from mm_assets.pipeline.steps import encoded_cache, teacher_topk
from mm_assets.sources.facts import PartitionFacts
from mm_assets.sources.validation import ValidRow, validate_rows
from mm_assets.store.formats.features import row_type

_SAMPLED_ROWS = 16
# An id, a label and a mask, and about as much again for the text in records and tables.
_TOKEN_BYTES = 18


def estimate_bytes(inputs: Inputs, plan: Plan) -> int:
    """A partition that is not tokenized yet is judged by the first rows of its config."""
    family = inputs.model.family
    position = sum(
        row_type(output.dtype, output.shape).size * family.rows_for_position(name)
        for name, output in family.stored_outputs().items()
    )
    supervised = 6 * inputs.settings.teacher_top_k + 2 if inputs.settings.teacher_model else 0
    supervised += 8 if inputs.settings.reference_model else 0
    per_row: dict[str, float] = {}
    total = 0.0
    for partition in (one.partition for one in plan.planned if not one.problem):
        if "tokenized_rows" in partition.receipts:
            total += position * encoded_cache.STAGE.rows(inputs.store, partition).sum()
            total += supervised * teacher_topk.STAGE.rows(inputs.store, partition).sum()
            total += sum(f.size for name, f in partition.files() if f.name.endswith(".parquet"))
            total += partition.file("tokens").size
            continue
        with suppress(ShardError):
            facts = inputs.source.inspect(partition.key)
            if facts.rows and facts.config not in per_row:
                per_row[facts.config] = _sampled_row_bytes(inputs, facts, position, supervised)
            total += facts.rows * per_row.get(facts.config, 0)
    return round(total)


def _sampled_row_bytes(
    inputs: Inputs, facts: PartitionFacts, position: float, supervised: int
) -> float:
    maker, source = SampleMaker(inputs), inputs.source
    first = range(facts.first_row, facts.first_row + min(facts.rows, _SAMPLED_ROWS))
    rows = source.rows(facts, source.overlay_for(facts), first)
    sampled = list(validate_rows(rows, facts, inputs.settings))
    total = 0.0
    for row in (row for row in sampled if isinstance(row, ValidRow)):
        with suppress(RowRejected):
            sample = maker.make(row).table_row()
            total += (
                position * sample["visual_positions"] + supervised * sample["supervised_tokens"]
            )
            total += _TOKEN_BYTES * sample["sequence_length"]
    return total / len(sampled)
