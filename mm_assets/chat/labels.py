"""A conversation's ids and labels, put together piece by piece."""

from dataclasses import dataclass

import numpy as np

from mm_assets.chat.vocabulary import Vocabulary
from mm_assets.conversation import IGNORED

Span = list[int]
"""The first position, and the one after the last."""


@dataclass(frozen=True)
class Scaffold:
    """What stands for an image. Its markup starts and ends with a control token."""

    markup: str
    pad: str
    repeat: int
    """Each `pad` in the markup stands for this many."""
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
        self._run: list[tuple[str, bool]] = []
        self._ids: list[np.ndarray] = []
        self._in_reply: list[np.ndarray] = []
        self._labelled: list[bool] = []
        self._length = 0
        self._images: list[list[Span]] = []
        self._target: list[str] = []

    def text(self, text: str, in_reply: bool) -> None:
        if text:
            self._run.append((text, in_reply))
            self._note(text, in_reply)

    def control(self, token: str, in_reply: bool, labelled: bool = True, count: int = 1) -> None:
        self.cut()
        self._note(token, in_reply)
        self._add(np.full(count, self._vocabulary.controls[token], np.int32), in_reply, labelled)

    def image(self, scaffold: Scaffold, in_reply: bool) -> None:
        if scaffold.announcement:
            before, token, after = scaffold.announcement
            self.text(before, in_reply)
            self.control(token, in_reply)
            self.text(after, in_reply)
        self._images.append(spans := [])
        for position, part in enumerate(self._vocabulary.split(scaffold.markup)):
            if part == scaffold.pad:
                self.control(part, in_reply, False, scaffold.repeat)
                spans.append([self._length - scaffold.repeat, self._length])
            elif position % 2:
                self.control(part, in_reply, part in scaffold.taught)
            elif part:
                self._note(part, in_reply)
                self._add(self._vocabulary.encode(part), in_reply, False)

    def cut(self) -> None:
        """No token spans this place. One that spans a reply's edge belongs to the reply."""
        if not self._run:
            return
        texts, flags = zip(*self._run, strict=True)
        self._run.clear()
        if len(set(flags)) == 1:
            self._add(self._vocabulary.encode("".join(texts)), flags[0], True)
            return
        ids, offsets = self._vocabulary.encode_with_offsets("".join(texts))
        before = np.append(0, np.repeat(flags, list(map(len, texts))).cumsum())
        self._add(ids, before[offsets[:, 1]] > before[offsets[:, 0]], True)

    def finish(self, warnings: tuple[str, ...]) -> Rendered:
        self.cut()
        input_ids, in_reply = np.concatenate(self._ids), np.concatenate(self._in_reply)
        labelled = in_reply & np.repeat(self._labelled, list(map(len, self._ids)))
        edges = np.flatnonzero(np.diff(in_reply, prepend=False, append=False))
        return Rendered(
            input_ids=input_ids,
            labels=np.where(labelled, input_ids, np.int32(IGNORED)),
            reply_spans=edges.reshape(-1, 2).tolist(),
            image_spans=self._images,
            target_render="".join(self._target),
            warnings=warnings,
        )

    def _note(self, text: str, in_reply: bool) -> None:
        if in_reply or self._target:
            self._target.append(text)

    def _add(self, ids: np.ndarray, in_reply: bool | np.ndarray, labelled: bool) -> None:
        self._ids.append(ids)
        self._in_reply.append(np.full(len(ids), in_reply))
        self._labelled.append(labelled)
        self._length += len(ids)
