"""An epoch's samples, cut into batches. Nothing here knows how many ranks there are."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field


class Rules(BaseModel):
    """All that decides an epoch, the samples and the number of ranks aside."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    tokens_per_batch: int = Field(ge=1, lt=2**62)
    seed: int = Field(ge=0)
    max_batch_size: int | None = Field(ge=1)
    batch_size_divisor: int = Field(ge=1)
    rounding: Literal["floor", "ceil", "nearest"]
    packed: bool
    uneven: Literal["repeat", "drop"]

    def random(self, *purpose: int) -> np.random.RandomState:
        # The legacy generator, because only its stream is promised to outlast a NumPy upgrade.
        words = np.random.SeedSequence(self.seed, spawn_key=purpose).generate_state(4)
        return np.random.RandomState(words)

    def batch_size(self, longest: int) -> int:
        fitting, divisor = self.tokens_per_batch // longest, self.batch_size_divisor
        if not fitting:
            return 1
        nudge = {"floor": 0, "nearest": divisor // 2, "ceil": divisor - 1}[self.rounding]
        size = (fitting + nudge) // divisor * divisor or fitting
        if self.max_batch_size is None:
            return size
        return min(size, self.max_batch_size // divisor * divisor or self.max_batch_size)


@dataclass(frozen=True)
class EpochPlan:
    """Batch `i` is `samples[starts[i] : stops[i]]`."""

    samples: np.ndarray
    lengths: np.ndarray
    """Of `samples`, in their order."""
    rounds: np.ndarray
    """Of `samples`, rising. No round holds a sample twice, and no batch spans two rounds."""
    starts: np.ndarray
    stops: np.ndarray

    def with_batches(self, starts: np.ndarray, stops: np.ndarray) -> "EpochPlan":
        order = np.argsort(starts, kind="stable")
        return replace(self, starts=starts[order], stops=stops[order])

    def reduce(self, operation: np.ufunc) -> np.ndarray:
        """One value a batch, over its lengths."""
        bounds = np.stack([self.starts, self.stops], axis=1).ravel()
        return operation.reduceat(np.append(self.lengths, 0), bounds)[::2]

    def positions(self) -> np.ndarray:
        """Where in `samples` the batches' samples lie."""
        sizes = self.stops - self.starts
        return np.repeat(self.stops - sizes.cumsum(), sizes) + np.arange(sizes.sum())


@dataclass(frozen=True)
class Share:
    """The samples of one config, and how many of them an epoch takes."""

    members: np.ndarray
    count: int


def band(sizes: np.ndarray, bits: int) -> np.ndarray:
    """A logarithm with `2**bits` steps to the octave, counted down from the largest.

    Read from a float's bits, because `log` can differ between the machines of one job.
    """
    return ~((sizes - 1).astype(np.float32).view(np.uint32) >> (23 - bits)).astype(np.uint16)


def plan_epoch(
    lengths: np.ndarray, shares: Mapping[str, Share], rules: Rules, epoch: int
) -> EpochPlan:
    samples = rules.random(0, epoch).permutation(draw(len(lengths), shares, rules, epoch))
    drawn = lengths[samples]
    if not rules.packed:
        # Lengths within about 1% stay shuffled, so that a sample meets new partners each epoch.
        order = np.argsort(band(drawn, 6), kind="stable")
        samples, drawn = samples[order], drawn[order]
    if not any(share.count > len(share.members) for share in shares.values()):
        return cut(samples, drawn, np.zeros(len(samples), np.uint8), rules)
    rounds = _rounds(samples, rules.random(3, epoch))
    order = np.argsort(rounds, kind="stable")
    return cut(samples[order], drawn[order], rounds[order], rules)


def cut(samples: np.ndarray, lengths: np.ndarray, rounds: np.ndarray, rules: Rules) -> EpochPlan:
    starts_of = _packed_starts if rules.packed else _padded_starts
    edges = [0, *(np.flatnonzero(rounds[1:] != rounds[:-1]) + 1).tolist(), len(samples)]
    starts = [first + starts_of(lengths[first:stop], rules) for first, stop in pairwise(edges)]
    bounds = np.append(np.concatenate(starts), len(samples))
    return EpochPlan(samples, lengths, rounds, bounds[:-1], bounds[1:])


def _rounds(samples: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """Gives each copy of a sample another round. All samples spread, so that configs still mix."""
    copies = np.bincount(samples)
    first = random.randint(copies.max(), size=len(copies))
    # In sorted order a sample's copies are neighbours, so their places count up by one.
    places = np.empty(len(samples), np.int64)
    places[np.argsort(samples, kind="stable")] = np.arange(len(samples))
    return (first[samples] + places) % copies.max()


def draw(total: int, shares: Mapping[str, Share], rules: Rules, epoch: int) -> np.ndarray:
    unweighted = np.ones(total, np.bool_)
    drawn = []
    for number, share in enumerate(shares.values()):
        unweighted[share.members] = False
        # Epochs take turns around one fixed ring, so no sample gets two turns ahead of another.
        ring = rules.random(1, number).permutation(share.members)
        drawn.append(ring[(epoch * share.count + np.arange(share.count)) % len(ring)])
    return np.concatenate([np.flatnonzero(unweighted), *drawn])


def _padded_starts(lengths: np.ndarray, rules: Rules) -> np.ndarray:
    # Lengths fall, nearly, so the longest still to come bounds a batch and changes seldom.
    longest_ahead = np.maximum.accumulate(lengths[::-1])[::-1]
    run_stops = np.flatnonzero(longest_ahead[1:] != longest_ahead[:-1]) + 1
    runs = [np.empty(0, np.int64)]
    start = 0
    for stop in [*run_stops.tolist(), len(lengths)]:
        if start < stop:
            size = rules.batch_size(int(longest_ahead[start]))
            runs.append(np.arange(start, stop, size))
            start += size * len(runs[-1])
    return np.concatenate(runs)


def _packed_starts(lengths: np.ndarray, rules: Rules) -> np.ndarray:
    ends = lengths.cumsum()
    stops = np.searchsorted(ends, ends - lengths + rules.tokens_per_batch, side="right")
    here = np.arange(len(lengths))
    stops = stops.clip(here + 1, here + (rules.max_batch_size or len(lengths)))
    starts = []
    start = 0
    while start < len(lengths):
        starts.append(start)
        start = stops.item(start)
    return np.array(starts, np.int64)
