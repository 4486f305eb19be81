"""The log-probability that DPO's reference model gives each taught token of both replies."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from mm_assets.encoders.teacher.scoring import Scorer
from mm_assets.pipeline.steps.scoring import Replies, scoring_stage
from mm_assets.settings import Settings
from mm_assets.sources.kinds import MediaJob
from mm_assets.store.contract import Contract
from mm_assets.store.formats.tensors import RowType

NAME = "reference_logprobs"


def outputs(contract: Contract) -> dict[str, RowType]:
    return {NAME: RowType("F32")}


def is_ragged(contract: Contract) -> bool:
    """An entry has both replies, and `supervised_tokens` counts the chosen one."""
    return True


def score(
    scorer: Scorer, replies: Replies, media: Sequence[MediaJob], settings: Settings
) -> Mapping[str, np.ndarray]:
    return {NAME: scorer.label_logprobs(replies, media)}


STAGE = replace(scoring_stage(NAME, "reference", outputs, score), ragged=is_ragged)
