"""Gives each of a row's pictures its place among the turns."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from mm_assets.errors import RowRejected
from mm_assets.sources.layouts.turns import ClipPart, PicturePart, Turn, TurnPart, unsupported
from mm_assets.sources.pictures.values import is_same_file, points_at_picture
from mm_assets.wording import counted

PLACEHOLDER = "<image>"
NUMBERED = re.compile(r"<\|?(?i:image|img)[ _-]?(\d{1,4})\|?>")
# Of Janus, InternLM-XComposer, XTuner and Data-Juicer.
_PUBLISHED = (PLACEHOLDER, "<image_placeholder>", "<ImageHere>", "<IMG_CONTEXT>", "<__dj__image>")
_INLINE = re.compile(r"<im(?:g|age)>([^<>\n]+)</im(?:g|age)>")
_CLOSED = re.compile(r"<image>[^<>\n]{0,200}</image>")
_OTHER_MEDIA = re.compile(
    r"<(video|audio)>(?:[^<>\s]++|[^<>\n]{1,1024}\.\w{3,4})</\1>"
    r"|\A<(?:video|audio)>(?!.*</)|<(?:video|audio)>\Z"
)
_TAG = re.compile(r"<[^\s<>/]{1,40}>|\[(?i:image|img)\]")
_OF_A_PICTURE = re.compile(r"image|img|pic\b|picture|photo|\bfig|vision|visual|media|frame", re.I)
_SPECIAL_TOKEN = re.compile(r"start|end|token|pad|gen\b|global|\|")
_HTML = ("<img>", "<picture>", "<figure>", "<iframe>", "<br>", "<hr>", "<p>", "<li>")

Pictures = Mapping[int, Any]
"""A row's pictures in order, by the numbers that their fields or keys give them, or from 1."""


def place(
    turns: Sequence[Turn],
    listed: Pictures,
    named: str,
    ignored: Callable[[str], bool],
    by_round: bool = False,
) -> list[Turn]:
    """The turns, with a value in every picture part, and no marker left in their texts.

    With `by_round`, pictures that have no places, and number as the user's turns, go one to each.
    """
    if not listed and all(_is_plain(part, named) for turn in turns for part in turn.parts):
        return list(turns)
    if any(map(_is_markup, turns)):
        others = [turn for turn in turns if not _is_markup(turn)]
        placed = iter(place(others, listed, named, ignored, by_round))
        return [turn if _is_markup(turn) else next(placed) for turn in turns]
    turns = [with_inline_pictures(turn) for turn in turns]
    parts = [part for turn in turns for part in turn.parts if isinstance(part, PicturePart)]
    pictures = dict(enumerate(_values(parts, list(listed.values())), 1)) if parts else listed
    whole = "\0".join(text for turn in turns for text in turn.texts)
    placeholder = _placeholder_of(whole, named, len(pictures))
    following = map(PicturePart, pictures.values())
    # With no picture to explain it, such a tag in a reply is text.
    searched = (turn for turn in turns if pictures or turn.role != "assistant")
    texts = (text.replace(placeholder, " ") for turn in searched for text in turn.texts)
    numbered = next(filter(None, map(NUMBERED.search, texts)), None)
    if placeholder == PLACEHOLDER and pictures and (closed := _CLOSED.search(whole)):
        raise RowRejected(
            "placeholder_mismatch",
            f"{closed[0]} is more than a placeholder; if all of it marks a picture's place, set "
            "image_placeholder to it",
        )
    if count := whole.count(placeholder):
        places = counted(count, f"{placeholder} placeholder")
        if numbered or count != len(pictures):
            raise mismatch(f"{places} beside {numbered[0]}" if numbered else places, len(pictures))
        turns = [
            at_markers(turn, re.escape(placeholder), lambda _: next(following)) for turn in turns
        ]
    elif numbered:
        turns = _at_numbers(turns, pictures)
    else:
        asking = [turn for turn in turns if turn.role == "user"]
        _refuse_unknown_marker(asking, len(pictures), ignored)
        for turn in turns:
            turn.parts = [next(following) if isinstance(p, PicturePart) else p for p in turn.parts]
        if by_round and not parts and len(asking) == len(pictures):
            for turn in asking:
                turn.parts.insert(0, next(following))
        asking[0].parts[:0] = following
    for text in (text for turn in turns if turn.role == "user" for text in turn.texts):
        if media := _OTHER_MEDIA.search(text):
            if media[0] == "<video>":
                raise RowRejected("placeholder_mismatch", "a <video> placeholder, and no clip")
            raise unsupported(f"its text has {media[0][:7]}")
    return turns


def shows_picture(turn: Turn, named: str) -> bool:
    return not _is_markup(turn) and any(
        not isinstance(part, str) or named in part or NUMBERED.search(part)
        for part in with_inline_pictures(turn).parts
    )


def with_inline_pictures(turn: Turn) -> Turn:
    """A copy, with a part for each of Qwen-VL's `<img>PATH</img>`."""
    parts: list[TurnPart] = []
    for part in turn.parts:
        inline = isinstance(part, str) and _INLINE.findall(part)
        if isinstance(part, str) and inline and any(map(points_at_picture, inline)):
            parts += _split(part, _INLINE.pattern, lambda path: PicturePart(path.strip()))
        else:
            parts.append(part)
    return replace(turn, parts=parts)


def mismatch(places: str, pictures: int) -> RowRejected:
    return RowRejected("placeholder_mismatch", f"{places}, and {counted(pictures, 'picture')}")


def _is_plain(part: TurnPart, named: str) -> bool:
    return isinstance(part, str) and "<" not in part and named not in part


def _is_markup(turn: Turn) -> bool:
    """A reply in SVG or RSS, whose `<image>` is an element."""
    is_text = turn.role == "assistant" and turn.texts == turn.parts
    return is_text and any("</image>" in text for text in turn.texts)


def _placeholder_of(whole: str, named: str, pictures: int) -> str:
    """A published one counts in a row that lacks the named one."""
    if named in whole:
        return named
    # Whoever names another placeholder may have done so to keep `<image>` as text.
    usual = 0 < whole.count(PLACEHOLDER) == pictures
    return next((one for one in _PUBLISHED[0 if usual else 1 :] if one in whole), named)


def _refuse_unknown_marker(
    asking: Sequence[Turn], pictures: int, ignored: Callable[[str], bool]
) -> None:
    """Such a tag occurs once for each picture, and is never closed."""
    whole = "\n".join(text for turn in asking for text in turn.texts)
    for tag, count in Counter(_TAG.findall(whole)).items():
        if count != pictures or f"</{tag[1:]}" in whole or _SPECIAL_TOKEN.search(tag):
            continue
        if tag in _HTML:
            likely = tag == "<img>" and (whole.startswith(tag) or whole.endswith(tag))
        else:
            likely = pictures > 1 or _OF_A_PICTURE.search(tag) is not None
        if likely and not ignored(tag):
            raise RowRejected(
                "placeholder_mismatch",
                f"{tag} occurs once for each picture; if it marks their places, set "
                f"image_placeholder={tag}, and if it is text, list it in ignore_fields",
            )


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
    if repeated and not all(any(is_same_file(p.value, one) for p in parts) for one in listed):
        raise RowRejected("placeholder_mismatch", "its parts name other pictures than it lists")
    taken = iter(indexes)
    return [listed[next(taken)] if part.value is None else part.value for part in parts]


def _at_numbers(turns: Sequence[Turn], pictures: Pictures) -> list[Turn]:
    seen: set[int] = set()
    for turn in turns:
        for marker in (one for text in turn.texts for one in NUMBERED.finditer(text)):
            # A reply that only speaks of a picture has such a marker too.
            if turn.role == "assistant" and (int(marker[1]) in seen or not seen):
                raise RowRejected(
                    "placeholder_mismatch",
                    f"a reply has {marker[0]}, which would teach the model to show that "
                    "picture; name the picture in words",
                )
            seen.add(int(marker[1]))
    numbers = sorted(seen)
    counts = [list(range(first, first + len(pictures))) for first in (0, 1)]
    if numbers != list(pictures) and not (numbers in counts and list(pictures) in counts):
        raise mismatch(f"markers numbered {', '.join(map(str, numbers[:20]))}", len(pictures))
    by_number = dict(zip(numbers, map(PicturePart, pictures.values()), strict=True))
    return [
        at_markers(turn, NUMBERED.pattern, lambda number: by_number[int(number)]) for turn in turns
    ]


def at_markers(
    turn: Turn, marker: str, media: Callable[[str], TurnPart], other: type = ClipPart
) -> Turn:
    """Markers outrank parts, whose media they take. Parts of the `other` kind stay."""
    parts: list[TurnPart] = []
    for part in turn.parts:
        if isinstance(part, str):
            parts += _split(part, marker, media)
        elif isinstance(part, other):
            parts.append(part)
    return replace(turn, parts=parts)


def _split(text: str, marker: str, picture: Callable[[str], TurnPart]) -> Iterator[TurnPart]:
    """`picture` is given what the marker's group matched, if it has one."""
    end = 0
    for found in _with_line_break(marker).finditer(text):
        yield from (text[end : found.start()], picture(found[found.lastindex or 0]))
        end = found.end()
    yield text[end:]


@lru_cache
def _with_line_break(marker: str) -> re.Pattern[str]:
    """A marker takes the line break after it, or else the one before it."""
    return re.compile(rf"{marker}\r?\n|\r?\n{marker}(?!\r?\n)|{marker}")
