"""The log-probability that DPO's reference model gives each taught token of both replies."""

from dataclasses import replace

from mm_assets.pipeline.steps.scoring import scoring_stage
from mm_assets.store.contract import Contract
from mm_assets.store.formats.tensors import RowType

NAME = "reference_logprobs"


def outputs(contract: Contract) -> dict[str, RowType]:
    return {NAME: RowType("F32")}


def is_ragged(contract: Contract) -> bool:
    """An entry has both replies, and `supervised_tokens` counts the chosen one."""
    return True


STAGE = replace(scoring_stage(NAME, "reference", outputs), ragged=is_ragged)
