"""A conversation's ids and labels, put together piece by piece."""

import re
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from mm_assets.chat.media import MediaTokens
from mm_assets.chat.vocabulary import Encoded, TextRun, Vocabulary
from mm_assets.conversation import IGNORED
from mm_assets.errors import RowRejected

Span = list[int]
"""The first position, and the one after the last."""
_ONES = re.compile(b"\1+")


@dataclass(frozen=True)
class Rendered:
    input_ids: np.ndarray  # (tokens,) int32
    labels: np.ndarray  # (tokens,) int32
    reply_spans: list[Span]
    """Of each taught reply, with the images in it."""
    image_spans: list[list[Span]]
    """The positions that each image fills."""
    target_render: str
    """The text from the first taught reply on."""
    warnings: tuple[str, ...] = ()


class Labeller:
    """Neighbouring texts are tokenised as one string, and can never form a control token."""

    def __init__(self, vocabulary: Vocabulary, encode: Callable[[TextRun], Encoded]) -> None:
        self._vocabulary, self._encode = vocabulary, encode
        # Not NumPy's arrays, since most pieces are so short that its calls would be the whole cost.
        self._ids, self._in_reply, self._labelled = array("i"), bytearray(), bytearray()
        self._texts: list[tuple[str, bool, bool]] = []
        self._last_control: str | None = None
        self._images: list[list[Span]] = []
        self._target: list[str] = []
        self.warnings: list[str] = []

    def open(self) -> None:
        """Adds what the tokenizer itself puts before a text."""
        self._add(self._vocabulary.opening, False, False)

    def text(self, text: str, in_reply: bool, labelled: bool = True) -> None:
        if text:
            self._texts.append((text, in_reply, in_reply and labelled))
            self._note(text, in_reply)

    def control(self, token: str, in_reply: bool, labelled: bool = True, count: int = 1) -> None:
        self.cut(token)
        self._note(token, in_reply)
        self._add([self._vocabulary.controls[token]] * count, in_reply, in_reply and labelled)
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
                pads.append([len(self._ids) - count, len(self._ids)])
            else:
                self.control(part, in_reply, part in tokens.taught)

    def cut(self, next_control: str | None = None) -> None:
        """No token spans this place. One that spans a reply's edge belongs to the reply."""
        if not self._texts:
            return
        texts, in_reply, labelled = zip(*self._texts, strict=True)
        placed = len({*in_reply}) > 1 or len({*labelled}) > 1
        found = self._encode(TextRun("".join(texts), self._last_control, next_control, placed))
        self._texts, self._last_control = [], None
        if placed:
            self._ids.extend(found.ids)
            self._in_reply += _for_tokens(in_reply, texts, found)
            self._labelled += _for_tokens(labelled, texts, found)
        else:
            self._add(found.ids, in_reply[0], labelled[0])

    def finish(self) -> Rendered:
        """Raises `RowRejected`."""
        self.cut()
        ids, in_reply, labelled = self._ids, self._in_reply, self._labelled
        if in_reply.startswith(b"\1"):
            raise RowRejected("template_drops_reply", "it gives a reply no token to follow")
        labels = array("i", [IGNORED]) * len(ids)
        for taught in _ONES.finditer(labelled):
            start, stop = taught.span()
            labels[start:stop] = ids[start:stop]
        return Rendered(
            input_ids=np.frombuffer(ids, np.int32),
            labels=np.frombuffer(labels, np.int32),
            reply_spans=[list(found.span()) for found in _ONES.finditer(in_reply)],
            image_spans=self._images,
            target_render="".join(self._target),
            warnings=tuple(self.warnings),
        )

    def _note(self, text: str, in_reply: bool) -> None:
        if in_reply or self._target:
            self._target.append(text)

    def _add(self, ids: Sequence[int], in_reply: bool, labelled: bool) -> None:
        self._ids.extend(ids)
        self._in_reply += bytes([in_reply]) * len(ids)
        self._labelled += bytes([labelled]) * len(ids)


def _for_tokens(flags: Sequence[bool], texts: Sequence[str], encoded: Encoded) -> bytes:
    """A 1 for each token that has a character of a flagged text."""
    marks = b"".join([bytes([flag]) * len(text) for flag, text in zip(flags, texts, strict=True)])
    moved = bytes(-encoded.shift) + marks if encoded.shift < 0 else marks[encoded.shift :]
    return bytes([1 in moved[start:stop] for start, stop in encoded.offsets])
