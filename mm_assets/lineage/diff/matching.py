"""Finds each newer sample's older self: one with its content, or else one that it is an edit of.

An edit keeps the prompt, the media or the text, and either keeps its address too or is the only
candidate.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from mm_assets.lineage.diff.sides import Compared
from mm_assets.store.formats.digests import ranks

_LIKENESSES = ("content_id", "prompt_id", "media", "text")


@dataclass(frozen=True)
class Matches:
    old: np.ndarray
    new: np.ndarray
    """Rising."""
    shifted: set[str]
    """The shards in which a sample has another address than it had."""


def match(before: Compared, after: Compared) -> Matches:
    earlier, shifted = _in_same_partitions(before, after), set[str]()
    for likeness, by_address in product(_LIKENESSES, (True, False)):
        old = before.all_but(earlier[earlier >= 0])
        new = np.flatnonzero(earlier < 0).astype(np.int32)
        if not (len(old) and len(new)):
            break
        (old, was), (new, now) = (
            _keys(side, samples, likeness, by_address)
            for side, samples in ((before, old), (after, new))
        )
        (was, now), count = ranks(was, now)
        partners = _partners(was, now, count, lone=likeness != _LIKENESSES[0])
        old, new = old[partners[partners >= 0]], new[partners >= 0]
        earlier[new] = old
        for side, samples in () if by_address else ((before, old), (after, new)):
            numbers = np.flatnonzero(np.bincount(side.partition_of(samples)))
            shifted.update(side.partitions[number].shard for number in numbers)
    return Matches(earlier[earlier >= 0], np.flatnonzero(earlier >= 0).astype(np.int32), shifted)


def _in_same_partitions(before: Compared, after: Compared) -> np.ndarray:
    """Each newer sample's older self, or -1, as far as that needs no table of samples read."""
    earlier = np.full(len(after.indexes), -1, np.int32)
    known = {one.files["samples"]: number for number, one in enumerate(before.partitions)}
    for number, partition in enumerate(after.partitions):
        if (other := known.get(partition.files["samples"])) is not None:
            old, new = slice(*before.starts[other:][:2]), slice(*after.starts[number:][:2])
            _, was, now = np.intersect1d(before.indexes[old], after.indexes[new], True, True)
            earlier[new.start + now] = old.start + was
    return earlier


def _keys(
    side: Compared, samples: np.ndarray, likeness: str, by_address: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The samples that have such a thing, and its digest."""
    keys = side.digests(likeness, samples)
    if not (has := keys != b"").all():
        samples, keys = samples[has], keys[has]
    if by_address:
        keys.view(np.uint64)[:] ^= side.digests("sample_id", samples).view(np.uint64)
    return samples, keys


def _partners(old: np.ndarray, new: np.ndarray, count: int, lone: bool) -> np.ndarray:
    """For each of `new`, the place in `old` of its equal, or -1. Repeats pair off in order."""
    (order, starts), (own_order, own_starts) = _grouped(old, count), _grouped(new, count)
    turns = np.empty(len(new), np.int32)
    turns[own_order] = np.arange(len(new), dtype=np.int32)
    turns -= own_starts[new]
    equals = np.diff(starts)[new]
    paired = (equals == 1) & (np.diff(own_starts)[new] == 1) if lone else turns < equals
    partners = np.full(len(new), -1, np.int32)
    partners[paired] = order[starts[new[paired]] + turns[paired]]
    return partners


def _grouped(numbers: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The order that sorts them, and where each value starts in it."""
    starts = np.zeros(count + 1, np.int32)
    np.add.at(starts[1:], numbers, np.int32(1))
    return numbers.argsort(kind="stable").astype(np.int32), starts.cumsum(out=starts)
