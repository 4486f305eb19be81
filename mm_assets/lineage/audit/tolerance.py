"""How far a model's output may be from the same output made on another device or in another batch.

The contract holds bfloat16 bits to 0.5% of float32's, so two bfloat16 runs may be 1% apart.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mm_assets.lineage.audit.faults import Faults
from mm_assets.store.contract import Contract
from mm_assets.store.formats.features import as_float32
from mm_assets.store.formats.segments import Outputs, References
from mm_assets.store.formats.tensors import Bytes, RowType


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


class Comparison:
    """Holds one model's stored entries to those that it has made again."""

    def __init__(self, contract: Contract, precision: str, faults: Faults) -> None:
        self._model, self._outputs = contract.kind, contract.identity.get("outputs", {})
        self._limits, self._faults = TOLERANCES[precision], faults
        self._bits: Counter[str] = Counter()
        self._wrong_bits: Counter[str] = Counter()
        """Both by segment, over the images that are within the tolerance on their own."""

    def add(
        self,
        found: References,
        entry: int,
        sample: str,
        stored: Outputs | None,
        remade: Mapping[str, np.ndarray],
        frames: int | None = None,
    ) -> None:
        """A clip's `frames` are held to the limit one by one, or the others would hide one."""
        model, kind, require = self._model, found.kind, self._faults.require
        files = {name: found.segment_of(entry, n).name for n, name in enumerate(kind.names)}
        if stored is None:
            self._faults.add(files[kind.names[0]], f"fails the checksum of sample {sample}")
            return
        ours = {n: self._numbers(stored[n], n, kind.outputs[n]) for n in files}
        theirs = {n: self._numbers(remade[n].tobytes(), n, kind.outputs[n]) for n in files}
        if model in _SCORE_ERRORS:
            error, limit = _SCORE_ERRORS[model](ours, theirs), self._limits.teacher
            fault = f"is {error:.3f} nats from the {model} for sample {sample}; {limit} is allowed"
            require(error <= limit, files[f"{model}_logprobs"], fault)
            return
        for name, file in files.items():
            if ours[name].dtype == np.uint8:
                self._add_bits(file, sample, ours[name], theirs[name])
                continue
            parts = (np.array_split(side[name], frames or 1) for side in (ours, theirs))
            error, limit = np.max(list(map(_feature_error, *parts))), self._limits.features
            what = "a frame of a clip" if frames else "an image"
            fault = f"is {error:.1%} from the encoder's features for {what} of sample {sample}"
            require(error <= limit, file, f"{fault}; {limit:.0%} is allowed")

    def finish(self) -> None:
        bits, wrong, limit = self._bits.total(), self._wrong_bits.total(), self._limits.bits_overall
        if wrong > allowed_bits(bits, limit):
            self._faults.add(
                max(self._bits, key=lambda name: self._wrong_bits[name] / self._bits[name]),
                f"is the worst of a sample in which {wrong / bits:.2%} of all bits differ from "
                f"the encoder's; {limit:.1%} is allowed",
            )

    def _numbers(self, data: Bytes, name: str, row_type: RowType) -> np.ndarray:
        """(rows, width). Features are widened to float32."""
        if (output := self._outputs.get(name)) and output["dtype"] != "bits":
            return as_float32(data, output["dtype"], math.prod(output["shape"]))
        return np.frombuffer(data, row_type.numpy).reshape(-1, math.prod(row_type.shape))

    def _add_bits(self, file: str, sample: str, stored: np.ndarray, remade: np.ndarray) -> None:
        bits, wrong = 8 * stored.size, int(np.bitwise_count(stored ^ remade).sum())
        if self._faults.require(
            wrong <= allowed_bits(bits, self._limits.bits),
            file,
            f"differs from the encoder in {wrong / bits:.2%} of the bits of an image of sample "
            f"{sample}; {self._limits.bits:.1%} is allowed",
        ):
            self._bits[file] += bits
            self._wrong_bits[file] += wrong


def allowed_bits(bits: int, share: float) -> float:
    """The share, and four standard deviations: in a small image, chance alone would pass it."""
    return bits * share + 4 * math.sqrt(bits * share)


def _feature_error(stored: np.ndarray, remade: np.ndarray) -> float:
    """Not a number if either holds one, which is then within no limit."""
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


def _reference_error(stored: Mapping[str, np.ndarray], remade: Mapping[str, np.ndarray]) -> float:
    """In nats, on average over the tokens."""
    ours, theirs = stored["reference_logprobs"], remade["reference_logprobs"]
    return float(np.abs(ours - theirs).mean()) if ours.shape == theirs.shape else math.inf


_SCORE_ERRORS = {"teacher": teacher_error, "reference": _reference_error}
