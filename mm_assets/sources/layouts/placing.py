"""Gives each of a row's pictures its place among the turns."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from mm_assets.errors import RowRejected
from mm_assets.sources.layouts.turns import PicturePart, Turn
from mm_assets.wording import counted

PLACEHOLDER = "<image>"
_MARKER = re.compile(r"<[^\s<>/]{1,40}>")


def placeholder_of(texts: Sequence[str], named: str, pictures: int) -> str:
    """The usual one still counts in a row that lacks the named one and has it for each picture."""
    usual = sum(text.count(PLACEHOLDER) for text in texts)
    return PLACEHOLDER if 0 < usual == pictures and not any(named in t for t in texts) else named


def split(text: str, placeholder: str) -> list[str]:
    """A placeholder takes the line break after it, or else the one before it."""
    mark = re.escape(placeholder)
    return re.split(rf"{mark}\r?\n|\r?\n{mark}(?!\r?\n)|{mark}", text)


def unknown_markers(texts: Sequence[str], pictures: int) -> list[str]:
    """Tags that occur once for each picture and are never closed."""
    whole = " ".join(texts)
    counts = Counter(_MARKER.findall(whole))
    return [m for m, count in counts.items() if count == pictures and f"</{m[1:]}" not in whole][:3]


def place(turns: Sequence[Turn], listed: Sequence[Any], named: str) -> tuple[list[Turn], list[str]]:
    """The turns, with a value in every picture part; and any marker that looks missed."""
    parts = [part for turn in turns for part in turn.parts if isinstance(part, PicturePart)]
    values = _values(parts, listed) if parts else list(listed)
    texts = [part for turn in turns for part in turn.parts if isinstance(part, str)]
    placeholder = placeholder_of(texts, named, len(values))
    pictures, count = map(PicturePart, values), sum(text.count(placeholder) for text in texts)
    if not (count or values):
        return list(turns), []
    if count:
        if count != len(values):
            raise mismatch(counted(count, f"{placeholder} placeholder"), len(values))
        return [
            replace(t, parts=list(_at_placeholders(t, placeholder, pictures))) for t in turns
        ], []
    placed = [
        replace(turn, parts=[p if isinstance(p, str) else next(pictures) for p in turn.parts])
        for turn in turns
    ]
    next(turn for turn in placed if turn.role == "user").parts[:0] = pictures
    asked = [p for turn in turns if turn.role == "user" for p in turn.parts if isinstance(p, str)]
    return placed, unknown_markers(asked, len(values))


def mismatch(places: str, pictures: int) -> RowRejected:
    return RowRejected("placeholder_mismatch", f"{places}, and {counted(pictures, 'picture')}")


def _values(parts: Sequence[PicturePart], listed: Sequence[Any]) -> list[Any]:
    bare = [part for part in parts if part.value is None]
    if wrong := [p.index for p in bare if p.index is not None and not 0 <= p.index < len(listed)]:
        raise RowRejected(
            "placeholder_mismatch",
            f"a part's index is {wrong[0]}, and the row has {counted(len(listed), 'picture')}",
        )
    following = iter(range(len(bare)))
    indexes = [next(following) if part.index is None else part.index for part in bare]
    # Parts that name their own pictures may be listed in the row's field as well.
    repeated = not bare and len(listed) == len(parts)
    if set(indexes) != set(range(len(listed))) and not repeated:
        raise mismatch(counted(len(bare or parts), "picture part"), len(listed))
    taken = iter(indexes)
    return [listed[next(taken)] if part.value is None else part.value for part in parts]


def _at_placeholders(
    turn: Turn, placeholder: str, pictures: Iterator[PicturePart]
) -> Iterator[str | PicturePart]:
    for text in (part for part in turn.parts if isinstance(part, str)):
        first, *rest = split(text, placeholder)
        yield first
        for piece in rest:
            yield from (next(pictures), piece)
