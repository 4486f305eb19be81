"""The log-probability that DPO's reference model gives each taught token of both replies."""

from collections.abc import Mapping

import numpy as np

from mm_assets.encoders.teacher.scoring import Scorer, Shown
from mm_assets.pipeline.steps.scoring import Replies, scoring_stage
from mm_assets.settings import Settings
from mm_assets.store.contract import Contract
from mm_assets.store.formats.packs import PackKind
from mm_assets.store.formats.tensors import RowType

NAME = "reference_logprobs"


def kinds(contract: Contract) -> list[PackKind]:
    return [PackKind(contract.fingerprint, NAME, RowType("F32"), ragged=True)]


def score(
    scorer: Scorer, replies: Replies, shown: Shown, settings: Settings
) -> Mapping[str, np.ndarray]:
    return {NAME: scorer.label_logprobs(replies, shown)}


STAGE = scoring_stage(NAME, "reference", kinds, score)
