"""The weights of a release's datasets, on their way to a sampler."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mm_assets.reader.sampling.epochs import Share


class WeightedLengths(np.ndarray):
    """`cache.lengths` of a weighted release, so that a sampler given only those follows it.

    An array that is made from this one has no shares.
    """

    shares: Mapping[str, Share] = {}

    def __reduce__(self) -> Any:
        return weighted, (np.asarray(self), self.shares)


def weighted(lengths: np.ndarray, shares: Mapping[str, Share]) -> np.ndarray:
    if not shares:
        return np.asarray(lengths)
    view = lengths.view(WeightedLengths)
    view.shares = shares
    return view


def shares_of(lengths: Any) -> Mapping[str, Share]:
    return lengths.shares if isinstance(lengths, WeightedLengths) else {}


def share(members: np.ndarray, weight: float) -> Share:
    return Share(members, max(round(weight * len(members)), int(weight > 0)))
