"""A teacher's top-k distribution at each supervised position of a partition's samples."""

from mm_assets.pipeline.steps.scoring import scoring_stage
from mm_assets.store.contract import Contract
from mm_assets.store.formats.tensors import RowType


def outputs(contract: Contract) -> dict[str, RowType]:
    return {
        "teacher_ids": RowType("I32", (contract.identity["k"],)),
        "teacher_logprobs": RowType("F16", (contract.identity["k"],)),
        "teacher_other_logprob": RowType("F16"),
    }


STAGE = scoring_stage("teacher_topk", "teacher", outputs)
