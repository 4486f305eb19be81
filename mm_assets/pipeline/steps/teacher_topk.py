"""A teacher's top-k distribution at each supervised position of a partition's samples."""

from collections.abc import Mapping, Sequence

import numpy as np

from mm_assets.encoders.teacher.scoring import Scorer
from mm_assets.pipeline.steps.scoring import Replies, scoring_stage
from mm_assets.settings import Settings
from mm_assets.sources.kinds import MediaJob
from mm_assets.store.contract import Contract
from mm_assets.store.formats.tensors import RowType


def outputs(contract: Contract) -> dict[str, RowType]:
    return {
        "teacher_ids": RowType("I32", (contract.identity["k"],)),
        "teacher_logprobs": RowType("F16", (contract.identity["k"],)),
        "teacher_other_logprob": RowType("F16"),
    }


def score(
    scorer: Scorer, replies: Replies, media: Sequence[MediaJob], settings: Settings
) -> Mapping[str, np.ndarray]:
    return scorer.top_k(*replies[0], media, settings.teacher_top_k)


STAGE = scoring_stage("teacher_topk", "teacher", outputs, score)
