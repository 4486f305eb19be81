"""A conversation's ids and labels, put together piece by piece."""

import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from mm_assets.chat.media import MediaTokens
from mm_assets.chat.vocabulary import Vocabulary
from mm_assets.conversation import IGNORED
from mm_assets.errors import RowRejected

Span = list[int]
"""The first position, and the one after the last."""
_PROMPT, _IN_REPLY, _TAUGHT = range(3)
"""A token's mark. An image's pads are in a reply, and have no labels."""
_REPLY, _TAUGHT_RUN = re.compile(b"[\1\2]+"), re.compile(b"\2+")
_INT32, _UNTAUGHT = np.dtype(np.int32), bytearray(array("i", [IGNORED]))


@dataclass(frozen=True)
class Rendered:
    input_ids: np.ndarray  # (tokens,) int32
    labels: np.ndarray  # (tokens,) int32
    supervised_tokens: int
    reply_spans: list[Span]
    """Of each taught reply, with the images in it."""
    image_spans: list[list[Span]]
    """The positions that each image fills."""
    target_render: str
    """The text from the first taught reply on."""
    warnings: tuple[str, ...] = ()


class Labeller:
    """Neighbouring texts are tokenised as one string, and can never form a control token."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # Not NumPy's arrays, since most pieces are so short that its calls would be the whole cost.
        self._ids, self._marks = bytearray(), bytearray()
        self._texts: list[str] = []
        self._text_marks: list[int] = []
        self._last_control: str | None = None
        self._images: list[list[Span]] = []
        self._target: list[str] = []
        self.warnings: list[str] = []

    def open(self) -> None:
        """Adds what the tokenizer itself puts before a text."""
        self._add(self._vocabulary.opening, _PROMPT)

    def text(self, text: str, in_reply: bool, labelled: bool = True) -> None:
        if text:
            self._texts.append(text)
            self._text_marks.append(_mark(in_reply, labelled))
            self._note(text, in_reply)

    def control(self, token: str, in_reply: bool, labelled: bool = True, count: int = 1) -> None:
        self.cut(token)
        self._note(token, in_reply)
        self._add([self._vocabulary.controls[token]] * count, _mark(in_reply, labelled))
        self._last_control = token

    def image(self, tokens: MediaTokens, in_reply: bool) -> None:
        if tokens.announcement:
            before, token, after = tokens.announcement
            self.text(before, in_reply)
            self.control(token, in_reply)
            self.text(after, in_reply)
        self._images.append(pads := [])
        repeats = cycle(tokens.repeats)
        for position, part in enumerate(self._vocabulary.split(tokens.markup)):
            if not position % 2:
                self.text(part, in_reply, False)
            elif part == tokens.pad:
                self.control(part, in_reply, False, count := next(repeats))
                pads.append([len(self._marks) - count, len(self._marks)])
            else:
                self.control(part, in_reply, part in tokens.taught)

    def cut(self, next_control: str | None = None) -> None:
        """No token spans this place. One that spans a reply's edge belongs to the reply."""
        if self._texts:
            context = self._last_control, next_control
            ids, marks = self._vocabulary.marked(self._texts, self._text_marks, *context)
            self._ids += ids
            self._marks += marks
            self._texts, self._text_marks, self._last_control = [], [], None

    def finish(self) -> Rendered:
        """Raises `RowRejected`."""
        self.cut()
        target = "".join(self._target)
        return rendered_from(self._ids, self._marks, self._images, target, self.warnings)

    def _note(self, text: str, in_reply: bool) -> None:
        if in_reply or self._target:
            self._target.append(text)

    def _add(self, ids: Sequence[int], mark: int) -> None:
        self._ids += array("i", ids)
        self._marks += bytes([mark]) * len(ids)


def rendered_from(
    ids: bytearray, marks: bytearray, images: list[list[Span]], target: str, warnings: Sequence[str]
) -> Rendered:
    """Raises `RowRejected`."""
    if marks and marks[0] != _PROMPT:
        raise RowRejected("template_drops_reply", "it gives a reply no token to follow")
    labels, taught = _UNTAUGHT * len(marks), []
    for found in _TAUGHT_RUN.finditer(marks):
        start, stop = found.span()
        labels[4 * start : 4 * stop] = ids[4 * start : 4 * stop]
        taught.append([start, stop])
    replies = [list(one.span()) for one in _REPLY.finditer(marks)] if _IN_REPLY in marks else taught
    tensors = np.frombuffer(ids, _INT32), np.frombuffer(labels, _INT32)
    return Rendered(*tensors, marks.count(_TAUGHT), replies, images, target, tuple(warnings))


def _mark(in_reply: bool, labelled: bool) -> int:
    return (_TAUGHT if labelled else _IN_REPLY) if in_reply else _PROMPT
