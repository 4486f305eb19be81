"""A row's tokens and labels, put together piece by piece."""

from dataclasses import dataclass

import numpy as np

from mm_assets.chat.vocabulary import Vocabulary
from mm_assets.encoders.interface import IGNORED, Rendered


@dataclass(frozen=True)
class Scaffold:
    """What stands for an image. It starts and ends with a control token."""

    markup: str
    pad: str
    repeat: int
    """Each `pad` in the markup stands for this many."""
    supervised: tuple[str, ...] = ()


class Draft:
    """Neighbouring texts are tokenised as one string, and can never form a control token."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._run: list[str] = []
        self._ids: list[np.ndarray] = []
        self._supervised: list[bool] = []
        self._generated: list[bool] = []
        self._prefix_length: int | None = None
        self._target: list[str] = []

    def text(self, text: str) -> None:
        self._run.append(text)

    def markup(self, markup: str) -> None:
        """A template's own words, in which a control token is one."""
        for position, part in enumerate(self._vocabulary.split(markup)):
            if position % 2:
                self._flush()
                self._add_control(part)
            else:
                self.text(part)

    def image(self, scaffold: Scaffold) -> None:
        self._flush()
        for position, part in enumerate(self._vocabulary.split(scaffold.markup)):
            if part == scaffold.pad:
                self._add_control(part, scaffold.repeat, supervised=False, pad=True)
            elif position % 2:
                self._add_control(part, supervised=part in scaffold.supervised)
            elif part:
                self._add(part, self._vocabulary.encode(part), supervised=False)

    def end_prefix(self) -> None:
        self._flush()
        self._prefix_length = sum(map(len, self._ids))

    def finish(self) -> Rendered:
        assert self._prefix_length is not None
        self._flush()
        lengths = [len(ids) for ids in self._ids]
        input_ids = np.concatenate(self._ids)
        return Rendered(
            input_ids=input_ids,
            labels=np.where(np.repeat(self._supervised, lengths), input_ids, np.int32(IGNORED)),
            generated_mask=np.repeat(self._generated, lengths),
            prefix_length=self._prefix_length,
            target_render="".join(self._target),
        )

    def _flush(self) -> None:
        if text := "".join(self._run):
            self._add(text, self._vocabulary.encode(text))
        self._run.clear()

    def _add_control(
        self, token: str, count: int = 1, *, supervised: bool = True, pad: bool = False
    ) -> None:
        ids = np.full(count, self._vocabulary.controls[token], dtype=np.int32)
        self._add(token, ids, supervised=supervised, pad=pad)

    def _add(
        self, text: str, ids: np.ndarray, *, supervised: bool = True, pad: bool = False
    ) -> None:
        in_target = self._prefix_length is not None
        self._ids.append(ids)
        self._supervised.append(supervised and in_target)
        self._generated.append(pad and in_target)
        if in_target:
            self._target.append(text)
