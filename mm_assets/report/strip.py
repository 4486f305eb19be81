"""A map of a sample's whole sequence: what is taught, and where its pictures lie."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from mm_assets.conversation import IGNORED

_CELLS = 160


@dataclass(frozen=True)
class Stretch:
    """Its place and length are shares of the sequence."""

    kind: str
    start: float
    length: float


def strip(record: Mapping[str, Any], labels: np.ndarray) -> list[Stretch]:
    """Exact for a sequence of few runs, and sampled evenly for one of many."""
    names = ("prompt", "supervised", "observed", "generated")
    kinds = (labels != IGNORED).astype(np.int8)
    for role, spans in zip(record["image_roles"], record["image_spans"], strict=True):
        for start, stop in spans:
            kinds[start:stop] = names.index("observed" if role == "observation" else "generated")
    if np.count_nonzero(np.diff(kinds)) > _CELLS:
        kinds = kinds[np.linspace(0, len(kinds) - 1, _CELLS).astype(int)]
    edges = [0, *(np.flatnonzero(np.diff(kinds)) + 1).tolist(), len(kinds)]
    return [
        Stretch(names[kinds[start]], start / len(kinds), (end - start) / len(kinds))
        for start, end in pairwise(edges)
    ]
