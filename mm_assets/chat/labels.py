"""A conversation's ids and labels, put together piece by piece."""

import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from mm_assets.chat.vocabulary import Vocabulary
from mm_assets.conversation import IGNORED

Span = list[int]
"""The first position, and the one after the last."""
_ONES = re.compile(b"\1+")


@dataclass(frozen=True)
class Scaffold:
    """What stands for an image."""

    markup: str
    pad: str
    repeats: tuple[int, ...]
    """How many each `pad` in the markup stands for. It starts again when it runs out."""
    taught: tuple[str, ...] = ()
    """The control tokens that have a label when the image is part of a taught reply."""
    announcement: tuple[str, str, str] | None = None
    """A text, a control token and a text that come first, and are part of the reply."""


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

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._run: list[tuple[str, bool, bool]] = []
        self._last_control: str | None = None
        # Not arrays, since most pieces are so short that NumPy's calls would be the whole cost.
        self._ids, self._in_reply, self._labelled = array("i"), bytearray(), bytearray()
        self._images: list[list[Span]] = []
        self._target: list[str] = []

    def open(self) -> None:
        """Adds what the tokenizer itself puts before a text."""
        self._add(self._vocabulary.opening, False, False)

    def text(self, text: str, in_reply: bool, labelled: bool = True) -> None:
        if text:
            self._run.append((text, in_reply, in_reply and labelled))
            self._note(text, in_reply)

    def control(self, token: str, in_reply: bool, labelled: bool = True, count: int = 1) -> None:
        self.cut(token)
        self._note(token, in_reply)
        self._add([self._vocabulary.controls[token]] * count, in_reply, in_reply and labelled)
        self._last_control = token

    def image(self, scaffold: Scaffold, in_reply: bool) -> None:
        if scaffold.announcement:
            before, token, after = scaffold.announcement
            self.text(before, in_reply)
            self.control(token, in_reply)
            self.text(after, in_reply)
        self._images.append(spans := [])
        repeats = cycle(scaffold.repeats)
        for position, part in enumerate(self._vocabulary.split(scaffold.markup)):
            if not position % 2:
                self.text(part, in_reply, False)
            elif part == scaffold.pad:
                self.control(part, in_reply, False, count := next(repeats))
                spans.append([len(self._ids) - count, len(self._ids)])
            else:
                self.control(part, in_reply, part in scaffold.taught)

    def cut(self, next_control: str | None = None) -> None:
        """No token spans this place. One that spans a reply's edge belongs to the reply."""
        if not self._run:
            return
        texts, *flags = zip(*self._run, strict=True)
        self._run.clear()
        between = ("".join(texts), self._last_control, next_control)
        self._last_control = None
        if all(len(set(some)) == 1 for some in flags):
            self._add(self._vocabulary.encode(*between), flags[0][0], flags[1][0])
            return
        ids, offsets = self._vocabulary.encode_with_offsets(*between)
        self._ids.extend(ids)
        for some, marks in zip(flags, (self._in_reply, self._labelled), strict=True):
            each = b"".join(bytes([flag]) * len(t) for flag, t in zip(some, texts, strict=True))
            marks += bytes([1 in each[start:stop] for start, stop in offsets])

    def finish(self, warnings: tuple[str, ...]) -> Rendered:
        self.cut()
        input_ids = np.frombuffer(self._ids, np.int32)
        labelled = np.frombuffer(self._labelled, np.bool_)
        return Rendered(
            input_ids=input_ids,
            labels=np.where(labelled, input_ids, np.int32(IGNORED)),
            reply_spans=[list(found.span()) for found in _ONES.finditer(self._in_reply)],
            image_spans=self._images,
            target_render="".join(self._target),
            warnings=warnings,
        )

    def _note(self, text: str, in_reply: bool) -> None:
        if in_reply or self._target:
            self._target.append(text)

    def _add(self, ids: Sequence[int], in_reply: bool, labelled: bool) -> None:
        self._ids.extend(ids)
        self._in_reply += bytes([in_reply]) * len(ids)
        self._labelled += bytes([labelled]) * len(ids)
