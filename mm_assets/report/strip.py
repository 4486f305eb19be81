"""A map of a sample's whole sequence: what is taught, and where its pictures lie."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from mm_assets.conversation import IGNORED
from mm_assets.store.formats.tokens import Tokens

_CELLS = 160


@dataclass(frozen=True)
class Stretch:
    """Its place and length are shares of the sequence."""

    kind: str
    start: float
    length: float


def strip(tokens: Tokens, index: int) -> list[Stretch]:
    """Exact for a sequence of few runs, and sampled evenly for one of many."""
    names, record = ("prompt", "supervised", "observed", "generated"), tokens.record(index)
    kinds = (tokens.labels[tokens.spans(index)[0]] != IGNORED).astype(np.int8)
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
