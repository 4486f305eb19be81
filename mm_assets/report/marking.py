"""Finds the stretches of a text to mark, and cuts a long text so that they stay in view."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice, takewhile
from operator import eq

from mm_assets.report.wording import clipped

Span = tuple[int, int]

_MOST_MARKS = 1000
_LEAD = 60
"""Characters before a match. More would push it out of sight on a narrow screen."""
_RUNS = (13, 7, 4, 2, 1)
"""So many words in a row count as shared. The search for copies starts from the first."""
_UNSPACED = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")


def as_in_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def matches(text: str, sought: str | None) -> list[Span]:
    """In any case and any spacing, and also where a list or an object is shown as JSON."""
    found = _pattern(sought).finditer(text) if sought and sought.strip() else iter(())
    return [match.span() for match in islice(found, _MOST_MARKS)]


@lru_cache(16)
def _pattern(sought: str) -> re.Pattern[str]:
    def either(letter: str) -> str:
        plain, escaped = re.escape(letter), re.escape(as_in_json(letter))
        return plain if plain == escaped else f"(?:{escaped}|{plain})"

    words = ("".join(map(either, word)) for word in sought.split())
    return re.compile(r"(?:\s|\\[nrtf])+".join(words), re.IGNORECASE)


def shared(one: str, other: str) -> tuple[list[Span], list[Span]]:
    """The runs of words that both texts have, of the longest kind that there is."""
    sides = [list(_WORD.finditer(text)) for text in (one, other)]
    words = [tuple(word[0].casefold() for word in side) for side in sides]
    for size in _RUNS:
        runs = [[hash(own[n : n + size]) for n in range(len(own) - size + 1)] for own in words]
        if both := set(runs[0]).intersection(runs[1]):
            first, second = (
                list(_covered(side, [run in both for run in own], size))
                for side, own in zip(sides, runs, strict=True)
            )
            return first, second
    return [], []


def _covered(words: Sequence[re.Match[str]], starts: Sequence[bool], size: int) -> Iterator[Span]:
    first = end = -1
    for number in (number for number, is_start in enumerate(starts) if is_start):
        if number > end:
            if first >= 0:
                yield words[first].start(), words[end - 1].end()
            first = number
        end = number + size
    yield words[first].start(), words[end - 1].end()


def differing(one: str, other: str) -> tuple[list[Span], list[Span]]:
    """What lies between the start and the end that both texts have."""
    start = _same_start(one, other)
    end = _same_start(one[start:][::-1], other[start:][::-1])
    first, second = ([(start, len(text) - end)] * (one != other) for text in (one, other))
    return first, second


def _same_start(one: str, other: str) -> int:
    return sum(takewhile(bool, map(eq, one, other)))


def runs(text: str, spans: Sequence[Span], limit: int | None = None) -> list[tuple[str, bool]]:
    """The text in pieces, each marked or not. Past `limit`, only what lies about the first mark."""
    if not spans:
        return [(clipped(text, limit) if limit else text, False)]
    start, end = 0, len(text)
    if limit and end > limit:
        start = max(0, spans[0][0] - _LEAD)
        if start and (space := text.find(" ", start, spans[0][0])) >= 0:
            start = space + 1
        end = min(end, start + limit)
    pieces, place = [("… ", False)] * bool(start), start
    for first, last in (span for span in spans if span[0] < end):
        pieces += [(text[place:first], False), (text[first : min(last, end)], True)]
        place = min(last, end)
    pieces += [(text[place:end], False), (" …" * (end < len(text)), False)]
    return [piece for piece in pieces if piece[0]]


def excerpt(text: str, sought: str | None, limit: int) -> str:
    room = limit + _LEAD + len(sought) if sought else limit
    return "".join(piece for piece, _ in runs(text, matches(text, sought), room))
