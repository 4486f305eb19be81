"""A conversation's ids and labels, put together piece by piece."""

import re
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from mm_assets.chat.vocabulary import Encoded, TextRun, Vocabulary
from mm_assets.conversation import IGNORED
from mm_assets.errors import RowRejected

Span = list[int]
"""The first position, and the one after the last."""
_Marks = bytes
"""A 0 or a 1: one for a whole piece, or in a `placed` run one for each character."""
_MARKS = (b"\0", b"\1")
_ONES = re.compile(b"\1+")


@dataclass(frozen=True)
class MediaTokens:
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
    """Neighbouring texts are tokenised as one string, and can never form a control token.

    It only collects its `runs`, so that those of many conversations can be tokenised at once.
    """

    def __init__(self, vocabulary: Vocabulary, warnings: tuple[str, ...]) -> None:
        self.runs: list[TextRun] = []
        self._vocabulary, self._warnings = vocabulary, warnings
        self._texts: list[tuple[str, bool, bool]] = []
        self._last_control: str | None = None
        self._pieces: list[tuple[TextRun | Sequence[int], _Marks, _Marks]] = []
        self._images: list[list[int]] = []
        """The numbers of each one's pieces."""
        self._target: list[str] = []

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
                self.control(part, in_reply, False, next(repeats))
                pads.append(len(self._pieces) - 1)
            else:
                self.control(part, in_reply, part in tokens.taught)

    def cut(self, next_control: str | None = None) -> None:
        """No token spans this place. One that spans a reply's edge belongs to the reply."""
        if not self._texts:
            return
        texts, in_reply, labelled = zip(*self._texts, strict=True)
        placed = len({*in_reply}) > 1 or len({*labelled}) > 1
        self.runs.append(run := TextRun("".join(texts), self._last_control, next_control, placed))
        self._texts, self._last_control = [], None
        if placed:
            self._pieces.append((run, _spread(in_reply, texts), _spread(labelled, texts)))
        else:
            self._add(run, in_reply[0], labelled[0])

    def finish(self, encoded: Mapping[TextRun, Encoded]) -> Rendered:
        """After a last `cut`. Raises `RowRejected`."""
        # Not NumPy's arrays, since most pieces are so short that its calls would be the whole cost.
        ids, in_reply, labelled, starts = array("i"), bytearray(), bytearray(), [0]
        for piece, replying, labelling in self._pieces:
            if isinstance(piece, TextRun) and piece.placed:
                ids.extend((found := encoded[piece]).ids)
                in_reply += (marks := _for_tokens(replying, found))
                labelled += marks if labelling == replying else _for_tokens(labelling, found)
            else:
                ids.extend(own := encoded[piece].ids if isinstance(piece, TextRun) else piece)
                in_reply += replying * len(own)
                labelled += labelling * len(own)
            starts.append(len(ids))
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
            image_spans=[[starts[pad : pad + 2] for pad in pads] for pads in self._images],
            target_render="".join(self._target),
            warnings=self._warnings,
        )

    def _note(self, text: str, in_reply: bool) -> None:
        if in_reply or self._target:
            self._target.append(text)

    def _add(self, piece: TextRun | Sequence[int], in_reply: bool, labelled: bool) -> None:
        self._pieces.append((piece, _MARKS[in_reply], _MARKS[labelled]))


def _spread(flags: Sequence[bool], texts: Sequence[str]) -> _Marks:
    return b"".join([_MARKS[flag] * len(text) for flag, text in zip(flags, texts, strict=True)])


def _for_tokens(marks: _Marks, encoded: Encoded) -> bytes:
    """A token is marked if any of its characters is."""
    moved = bytes(-encoded.shift) + marks if encoded.shift < 0 else marks[encoded.shift :]
    return bytes([1 in moved[start:stop] for start, stop in encoded.offsets])
