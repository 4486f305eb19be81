"""A sample's stored ids and labels as short passages to read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from mm_assets.encoders.interface import IGNORED
from mm_assets.report.wording import clipped
from mm_assets.wording import counted

if TYPE_CHECKING:
    from mm_assets.chat.vocabulary import Vocabulary

_FIRST_PASSAGES, _LAST_PASSAGES = 20, 3
_TURN_CHARACTERS = 10_000
_STRIP_CELLS = 160


@dataclass(frozen=True)
class Piece:
    kind: Literal["text", "control", "pads", "gap"]
    supervised: bool
    text: str
    pads: int = 0
    image: int | None = None
    """The picture whose first pads these are."""


Passage = list[Piece]
"""A picture and the text that leads up to it, or the text that ends a turn."""


@dataclass(frozen=True)
class Stretch:
    """Part of a map of the whole sequence, with its place as shares of the length."""

    kind: str
    start: float
    length: float


def from_ids(
    ids: np.ndarray,
    labels: np.ndarray,
    prefix_length: int,
    pad_id: int,
    positions: Sequence[int],
    vocabulary: "Vocabulary",
) -> list[list[Passage]]:
    """The prefix and the target. A picture's `positions` pads may lie in several runs."""
    controls = {id_: token for token, id_ in vocabulary.controls.items()}
    is_control, is_pad, supervised = np.isin(ids, list(controls)), ids == pad_id, labels != IGNORED
    pads, ends = np.flatnonzero(is_pad), np.cumsum(positions)
    images = {start: image for image, start in enumerate(pads[ends - positions].tolist())}
    joined = (supervised[1:] == supervised[:-1]) & (
        (is_pad[1:] & is_pad[:-1]) | ~(is_control[1:] | is_control[:-1])
    )
    # A picture ends with the one control token that follows its last pad.
    picture_ends = set((pads[ends - 1] + 2).tolist())
    edges = {0, prefix_length, len(ids), *images, *(np.flatnonzero(~joined) + 1).tolist()}
    turns: list[list[Passage]] = []
    for start, end in pairwise(sorted(edges)):
        marked = bool(supervised[start])
        if is_pad[start]:
            piece = Piece("pads", marked, controls[pad_id], end - start, images.get(start))
        elif is_control[start]:
            piece = Piece("control", marked, controls[ids[start]])
        else:
            piece = Piece("text", marked, vocabulary.decode(ids[start:end]))
        if start in (0, prefix_length):
            turns.append([[]])
        elif start in picture_ends:
            if piece.text.startswith("\n"):
                turns[-1][-1].append(replace(piece, text="\n"))
                piece = replace(piece, text=piece.text[1:])
            turns[-1].append([])
        turns[-1][-1].append(piece)
    return [_shortened(turn) for turn in turns]


def from_record(record: Mapping[str, Any], positions: Sequence[int]) -> list[list[Passage]]:
    """Without a tokenizer: the two turns as stored, with the assistant's text marked."""
    turns = []
    for speaker in ("user", "assistant"):
        turn: list[Passage] = [[]]
        for event in record["trajectory"][speaker]:
            if event["type"] == "text":
                turn[-1].append(Piece("text", speaker == "assistant", event["text"]))
            else:
                index = event["index"]
                turn[-1].append(Piece("pads", False, "pad", positions[index], index))
                turn.append([])
        turns.append(_shortened([passage for passage in turn if passage]))
    return turns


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


def _shortened(turn: list[Passage]) -> list[Passage]:
    if left_out := len(turn[_FIRST_PASSAGES:-_LAST_PASSAGES]):
        gap = Piece("gap", False, f"Not shown: {counted(left_out, 'picture')}, with their text")
        turn = [*turn[:_FIRST_PASSAGES], [gap], *turn[-_LAST_PASSAGES:]]
    # Short texts stay whole, and the long ones share what is left.
    lengths = sorted(len(p.text) for passage in turn for p in passage if p.kind == "text")
    spare = limit = _TURN_CHARACTERS
    for number, length in enumerate(lengths):
        limit = spare // (len(lengths) - number)
        spare -= min(length, limit)
    return [
        [replace(p, text=clipped(p.text, limit)) if p.kind == "text" else p for p in passage]
        for passage in turn
    ]
