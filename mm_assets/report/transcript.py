"""A sample's stored ids and labels as text to read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from mm_assets.conversation import IGNORED
from mm_assets.report.marking import excerpt, matches
from mm_assets.store.formats.tokens import Tokens, position_counts
from mm_assets.wording import counted

if TYPE_CHECKING:
    from mm_assets.chat.vocabulary import Vocabulary

_FIRST, _LAST = 20, 3
"""Of a sample's turns, and of a turn's passages, so many are shown."""
_TURN_CHARACTERS = 10_000


@dataclass(frozen=True)
class Piece:
    kind: Literal["text", "control", "pads", "gap"]
    supervised: bool
    text: str
    pads: int = 0
    image: int | None = None
    """The picture whose first pads these are."""
    after_picture: bool = False


Passage = list[Piece]
"""A picture and the text that leads up to it, or the text that ends a turn."""


def read(
    tokens: Tokens, index: int, vocabulary: "Vocabulary | None"
) -> tuple[list[list[Piece]], list[list[Piece]]]:
    """A sample's turns, and those of its rejected reply. Without a vocabulary, as typed."""
    record, (span, _) = tokens.record(index), tokens.spans(index)
    if vocabulary is None:
        positions = position_counts(record)
        chosen, rejected = (
            [_typed(message, positions) for message in record[side]]
            for side in ("messages", "rejected_messages")
        )
        return chosen, rejected
    ids, labels = tokens.input_ids[span], tokens.labels[span]
    other_ids, other_labels = tokens.rejected(index)
    # A line break after the last turn is not a turn of its own.
    turns = {edge for reply in record["reply_spans"] for edge in reply if edge < len(ids) - 1}
    reply = int(np.argmax(other_labels != IGNORED)) if len(other_ids) else 0
    return (
        _decoded(ids, labels, turns, record["image_spans"], vocabulary),
        _decoded(other_ids[reply:], other_labels[reply:], set(), [], vocabulary),
    )


def in_passages(turns: list[list[Piece]], sought: str | None, whole: bool) -> list[list[Passage]]:
    """Cut after each picture. Unless `whole`, shortened about what is `sought` to fit a page."""
    result = []
    for turn in turns if whole else _ends(turns, "turn", sought):
        passages: list[Passage] = [[]]
        for piece in turn:
            if piece.after_picture and passages[-1]:
                if piece.text.startswith("\n"):
                    passages[-1].append(replace(piece, text="\n"))
                    piece = replace(piece, text=piece.text[1:])
                passages.append([])
            passages[-1].append(piece)
        result.append(passages if whole else _shortened(_ends(passages, "picture", sought), sought))
    return result


def _decoded(
    ids: np.ndarray,
    labels: np.ndarray,
    turn_starts: set[int],
    image_spans: Sequence[Sequence[Sequence[int]]],
    vocabulary: "Vocabulary",
) -> list[list[Piece]]:
    controls = {id_: token for token, id_ in vocabulary.controls.items()}
    is_control, supervised = np.isin(ids, list(controls)), labels != IGNORED
    pads = {start: stop for spans in image_spans for start, stop in spans}
    images = {spans[0][0]: image for image, spans in enumerate(image_spans)}
    # A picture ends with the one control token that follows its last pad.
    picture_ends = {spans[-1][1] + 1 for spans in image_spans}
    joined = (supervised[1:] == supervised[:-1]) & ~(is_control[1:] | is_control[:-1])
    for start, stop in pads.items():
        joined[start : stop - 1] = True
    edges = {0, len(ids), *turn_starts, *(np.flatnonzero(~joined) + 1).tolist()}
    turns: list[list[Piece]] = []
    for start, end in pairwise(sorted(edges)):
        kind: Any = "pads" if start in pads else "control" if is_control[start] else "text"
        text = vocabulary.decode(ids[start:end]) if kind == "text" else controls[ids[start]]
        count, marked = (end - start) * (start in pads), bool(supervised[start])
        if start == 0 or start in turn_starts:
            turns.append([])
        turns[-1].append(Piece(kind, marked, text, count, images.get(start), start in picture_ends))
    return turns


def _typed(message: Mapping[str, Any], positions: Sequence[int]) -> list[Piece]:
    pieces = [Piece("gap", False, f"{message['role']}: ")]
    for part in message["content"]:
        after, index = pieces[-1].kind == "pads", part.get("index")
        if index is None:
            pieces.append(Piece("text", message["taught"], part["text"], after_picture=after))
        else:
            pieces.append(Piece("pads", False, "pad", positions[index], index, after))
    return pieces


def _ends(parts: list[list[Piece]], noun: str, sought: str | None) -> list[list[Piece]]:
    """And the first part that says what is sought."""
    saying = (n for n, part in enumerate(parts) if any(matches(p.text, sought) for p in part))
    kept = {*range(_FIRST), *range(len(parts) - _LAST, len(parts)), next(saying, 0)}
    result = []
    for is_kept, group in groupby(range(len(parts)), kept.__contains__):
        own = [parts[number] for number in group]
        result += (
            own if is_kept else [[Piece("gap", False, f"Not shown: {counted(len(own), noun)}")]]
        )
    return result


def _shortened(turn: list[Passage], sought: str | None) -> list[Passage]:
    # Short texts stay whole, and the long ones share what is left.
    lengths = sorted(len(p.text) for passage in turn for p in passage if p.kind == "text")
    spare = limit = _TURN_CHARACTERS
    for number, length in enumerate(lengths):
        limit = spare // (len(lengths) - number)
        spare -= min(length, limit)
    return [
        [
            replace(p, text=excerpt(p.text, sought, limit)) if p.kind == "text" else p
            for p in passage
        ]
        for passage in turn
    ]
