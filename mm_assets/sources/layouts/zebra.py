"""How text refers to images, and a row as two turns of text and pictures."""

import re
from collections.abc import Iterator
from itertools import count

from mm_assets.sources.records import Picture, Text, Trajectory

PROBLEM_PREFIX = "problem_image_"
REASONING_PREFIX = "reasoning_image_"
IMAGE_PREFIXES = (PROBLEM_PREFIX, REASONING_PREFIX)

# A key holds no bracket, which keeps the search linear on text full of unclosed references.
_REFERENCE = re.compile(r"<image_start>\[([^\[\]]*)\]<image_end>")
_THOUGHT_PREFIX = re.compile(r"\bTHOUGHT \d+:[ \t]*")


def referenced_keys(text: str) -> list[str]:
    return _REFERENCE.findall(text)


def has_stray_marker(question: str, trace: str) -> bool:
    """Whether text tries to place a picture in some way that is not a reference."""
    if "<image>" in question and not _REFERENCE.search(question):
        return True
    return any("<image_start>" in _REFERENCE.sub(" ", text) for text in (question, trace))


def trajectory(
    question: str, trace: str, answer: str, *, answer_format: str, strip_thought_prefixes: bool
) -> Trajectory:
    """Text stays as typed. The answer is never searched, so a reference in it is text."""
    asked = _REFERENCE.split(question)[::2]
    reasoned = _REFERENCE.split(trace)[::2]
    if strip_thought_prefixes:
        reasoned = [_THOUGHT_PREFIX.sub("", text) for text in reasoned]
    reasoned[-1] += answer_format.format(answer=answer)
    indexes = count()
    return Trajectory(tuple(_interleave(asked, indexes)), tuple(_interleave(reasoned, indexes)))


def _interleave(texts: list[str], indexes: Iterator[int]) -> Iterator[Text | Picture]:
    for position, text in enumerate(texts):
        if position:
            yield Picture(next(indexes))
        if text:
            yield Text(text)
