"""How far a model's output may be from the same output made on another device or in another batch.

The contract holds bfloat16 bits to 0.5% of float32's, so two bfloat16 runs may be 1% apart.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mm_assets.store.formats.features import as_float32
from mm_assets.store.formats.tensors import RowType


@dataclass(frozen=True)
class Tolerance:
    bits_overall: float
    """The share of all sampled bits that may differ."""
    bits: float
    """The same for one image."""
    features: float
    """The norm of an image's error over the norm of its features."""
    teacher: float
    """A sample's mean error in nats."""


TOLERANCES = {
    "float32": Tolerance(bits_overall=0.001, bits=0.002, features=0.01, teacher=0.02),
    "bfloat16": Tolerance(bits_overall=0.01, bits=0.02, features=0.15, teacher=0.25),
}


def as_numbers(data: bytes, row_type: RowType, output: Mapping[str, Any] | None) -> np.ndarray:
    """(rows, width). Features, of which the contract has `output`, are widened to float32."""
    if output and output["dtype"] != "bits":
        return as_float32(data, output["dtype"], math.prod(output["shape"]))
    return np.frombuffer(data, row_type.numpy).reshape(-1, math.prod(row_type.shape))


def differing_bits(stored: np.ndarray, remade: np.ndarray) -> int:
    return int(np.bitwise_count(stored ^ remade).sum())


def allowed_bits(bits: int, share: float) -> float:
    """The share, and four standard deviations: in a small image, chance alone would pass it."""
    return bits * share + 4 * math.sqrt(bits * share)


def feature_error(stored: np.ndarray, remade: np.ndarray) -> float:
    """Not a number if either holds one, so compare with `not error <= limit`."""
    if stored.shape != remade.shape:
        return math.inf
    stored, remade = stored.astype(np.float64), remade.astype(np.float64)
    return float(np.linalg.norm(stored - remade) / (np.linalg.norm(remade) or 1.0))


def teacher_error(stored: Mapping[str, np.ndarray], remade: Mapping[str, np.ndarray]) -> float:
    """Compares by token and not by rank, since rounding reorders tokens that are nearly tied."""
    others = [np.exp(one["teacher_other_logprob"].astype(np.float64)) for one in (stored, remade)]
    gaps = [_gap(stored, remade), _gap(remade, stored), np.abs(others[0] - others[1])[:, 0]]
    return float(np.max(gaps, axis=0).mean()) if len(others[0]) else 0.0


def _gap(ours: Mapping[str, np.ndarray], theirs: Mapping[str, np.ndarray]) -> np.ndarray:
    """For each position, how far off our log-probabilities are, weighted by their probability."""
    gaps = []
    for ids, logprobs, their_ids, their_logprobs in zip(
        ours["teacher_ids"],
        ours["teacher_logprobs"].astype(np.float64),
        theirs["teacher_ids"],
        theirs["teacher_logprobs"].astype(np.float64),
        strict=True,
    ):
        # A token that they left out is at most as likely as the last that they kept.
        matched = np.minimum(logprobs, their_logprobs.min())
        _, here, there = np.intersect1d(ids, their_ids, return_indices=True)
        matched[here] = their_logprobs[there]
        weights = np.exp(logprobs - logprobs.max())
        gaps.append(np.abs(logprobs - matched) @ weights / weights.sum())
    return np.array(gaps)


def reference_error(stored: Mapping[str, np.ndarray], remade: Mapping[str, np.ndarray]) -> float:
    """In nats, on average over the tokens."""
    ours, theirs = stored["reference_logprobs"], remade["reference_logprobs"]
    return float(np.abs(ours - theirs).mean()) if ours.shape == theirs.shape else math.inf


SCORE_ERRORS = {"teacher": teacher_error, "reference": reference_error}
