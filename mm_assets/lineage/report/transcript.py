"""A sample's stored ids and labels as a short list of pieces to read."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from mm_assets.lineage.report.wording import clipped
from mm_assets.models.family import IGNORED

if TYPE_CHECKING:
    from mm_assets.models.vocabulary import Vocabulary

_FIRST_PIECES, _LAST_PIECES = 200, 40
_CHARACTERS = 12_000
_STRIP_CELLS = 160


@dataclass(frozen=True)
class Piece:
    kind: Literal["text", "control", "pads", "gap"]
    supervised: bool
    tokens: int
    text: str = ""
    image: int | None = None
    """The picture whose first pads these are."""


@dataclass(frozen=True)
class Stretch:
    """Part of a map of the whole sequence, with its place as shares of the length."""

    kind: str
    start: float
    length: float


def from_ids(
    ids: np.ndarray,
    labels: np.ndarray,
    pad_id: int,
    positions: Sequence[int],
    vocabulary: "Vocabulary",
) -> list[Piece]:
    """`positions` is each picture's number of pads, which may lie in several runs."""
    controls = {id_: token for token, id_ in vocabulary.controls.items()}
    is_control, is_pad, supervised = np.isin(ids, list(controls)), ids == pad_id, labels != IGNORED
    first_pads = np.flatnonzero(is_pad)[np.cumsum([0, *positions[:-1]])].tolist()
    images = {start: image for image, start in enumerate(first_pads)}
    joined = (supervised[1:] == supervised[:-1]) & (
        (is_pad[1:] & is_pad[:-1]) | ~(is_control[1:] | is_control[:-1])
    )
    edges = sorted({0, len(ids), *first_pads, *(np.flatnonzero(~joined) + 1).tolist()})

    def piece(start: int, end: int) -> Piece:
        marked, count = bool(supervised[start]), end - start
        if is_pad[start]:
            return Piece("pads", marked, count, controls[pad_id], images.get(start))
        if is_control[start]:
            return Piece("control", marked, count, controls[ids[start]])
        return Piece("text", marked, count, vocabulary.decode(ids[start:end]))

    return _shortened([piece(*span) for span in pairwise(edges)])


def from_record(record: Mapping[str, Any], positions: Sequence[int]) -> list[Piece]:
    """Without a tokenizer: the two turns as stored, with the assistant's text marked."""

    def pieces() -> Iterator[Piece]:
        for turn in ("user", "assistant"):
            yield Piece("gap", False, 0, turn)
            for event in record["trajectory"][turn]:
                if event["type"] == "text":
                    yield Piece("text", turn == "assistant", 0, event["text"])
                else:
                    yield Piece("pads", False, positions[event["index"]], "pad", event["index"])

    return _shortened(list(pieces()))


def strip(is_pad: np.ndarray, generated: np.ndarray, labels: np.ndarray) -> list[Stretch]:
    """Exact for a sequence of few runs, and sampled evenly for one of many."""
    names = ("prompt", "supervised", "observed", "generated")
    kinds = np.select([labels != IGNORED, generated, is_pad], [1, 3, 2])
    if np.count_nonzero(np.diff(kinds)) > _STRIP_CELLS:
        kinds = kinds[np.linspace(0, len(kinds) - 1, _STRIP_CELLS).astype(int)]
    edges = [0, *(np.flatnonzero(np.diff(kinds)) + 1).tolist(), len(kinds)]
    return [
        Stretch(names[kinds[start]], start / len(kinds), (end - start) / len(kinds))
        for start, end in pairwise(edges)
    ]


def _shortened(pieces: list[Piece]) -> list[Piece]:
    if left_out := pieces[_FIRST_PIECES:-_LAST_PIECES]:
        pictures = sum(piece.image is not None for piece in left_out)
        gap = Piece("gap", False, 0, f"not shown: {pictures:,} more pictures and the text between")
        pieces = [*pieces[:_FIRST_PIECES], gap, *pieces[-_LAST_PIECES:]]
    # Short texts stay whole, and the long ones share what is left.
    lengths = sorted(len(piece.text) for piece in pieces if piece.kind == "text")
    spare = limit = _CHARACTERS
    for number, length in enumerate(lengths):
        limit = spare // (len(lengths) - number)
        spare -= min(length, limit)
    return [replace(p, text=clipped(p.text, limit)) if p.kind == "text" else p for p in pieces]
