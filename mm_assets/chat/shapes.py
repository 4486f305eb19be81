"""Chats of one shape, from one rendering of that shape with blanks in place of its texts.

A *shape* is the roles of a chat of text alone, and which of its turns are taught. A row takes its
shape's rendering only if that is what it would have been given anyway:

- The template gets the same answers from the row's texts as from the blanks (`tracing.py`).
- Our own search for the replies, which is not traced, looks only at white space, control tokens,
  think tags and whether one writing begins with another. So no text may have white space at its
  edges or any part of such a token, and each writing must begin with the one before it.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jinja2

from mm_assets.chat.labels import Labeller, Rendered, rendered_from
from mm_assets.chat.replies import SHORT_CHAT, Replies
from mm_assets.chat.tracing import MOST_BLANKS, Trace, as_format, blank, has_blank, tracing
from mm_assets.chat.vocabulary import Vocabulary
from mm_assets.conversation import Conversation, Message
from mm_assets.errors import RowRejected

_MOST_SHAPES = 256
_ROWS_BEFORE_TRACING = 2
"""A trace costs as much as ten rows, which a shape that never comes again would not repay."""


class _NotShown(Exception):
    """The shape's rendering may depend on its texts."""


class StraightReplies(Replies):
    """Only those that follow their prompts as they are. Other searches compare texts."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise _NotShown

    _greeting = _after_prompt = _turn_in = _refuse  # type: ignore[assignment]

    def _without_middle(self, *given: Any) -> Any:
        found, ends = super()._without_middle(*given), given[-1]
        return found if found or len(ends) < SHORT_CHAT else self._refuse()


class _Run(NamedTuple):
    """The text between two control tokens, where it has a blank."""

    forms: tuple[str, ...]
    marks: tuple[int, ...]
    after: str | None
    before: str | None


class _Shape(Labeller):
    """Labels a rendering of blanks, and leaves gaps for the runs that have them."""

    def __init__(self, vocabulary: Vocabulary, trace: Trace) -> None:
        super().__init__(vocabulary)
        self.trace = trace
        self._steps: list[tuple[bytes, bytes, _Run]] = []
        """The ids and the marks before each gap."""

    def cut(self, next_control: str | None = None) -> None:
        if not has_blank(self._texts):
            return super().cut(next_control)
        forms, marks = tuple(map(as_format, self._texts)), tuple(self._text_marks)
        run = _Run(forms, marks, self._last_control, next_control)
        self._steps.append((bytes(self._ids), bytes(self._marks), run))
        self._ids, self._marks, self._last_control = bytearray(), bytearray(), None
        self._texts, self._text_marks = [], []
        return None

    def close(self) -> list[str]:
        """Returns each run's text, from its control token on."""
        self.cut()
        self._form = as_format("".join(self._target))
        return [as_format(run.after or "") + "".join(run.forms) for *_, run in self._steps]

    def filled(self, texts: Sequence[str]) -> Rendered:
        ids, marks = bytearray(), bytearray()
        for fixed_ids, fixed_marks, (forms, of_texts, after, before) in self._steps:
            own = [form.format(*texts) for form in forms]
            own_ids, own_marks = self._vocabulary.marked(own, of_texts, after, before)
            ids += fixed_ids + own_ids
            marks += fixed_marks + own_marks
        target = self._form.format(*texts)
        return rendered_from(ids + self._ids, marks + self._marks, [], target, self.warnings)


class Shapes:
    def __init__(
        self,
        vocabulary: Vocabulary,
        tokens: Collection[str],
        write: Callable[[Conversation, Labeller], object],
    ) -> None:
        """`tokens` are all that we look for in a rendering. `write` uses the traced template."""
        self._vocabulary, self._write = vocabulary, write
        self._firsts = {token[0] for token in tokens}
        self._token = re.compile("|".join(map(re.escape, tokens)))
        self._starts = {token[:length] for token in tokens for length in range(1, len(token))}
        self._longest = max(map(len, tokens))
        self._known: dict[tuple[tuple[str, bool], ...], _Shape | int | None] = {}
        """Until a shape has been traced, how often it has come."""

    def render(self, messages: Sequence[Mapping[str, Any]]) -> Rendered | None:
        """Of `Message.as_chat`s. None if they must be rendered alone. Raises `RowRejected`."""
        texts, turns = [], []
        for message in messages:
            parts = message["content"]
            text = parts[0].get("text") if len(parts) == 1 and len(message) == 3 else None
            if not (text and self._is_plain(text)):
                return None
            texts.append(text)
            turns.append((message["role"], message["taught"]))
        shape = self._known.get(key := tuple(turns), 0)
        if isinstance(shape, int):
            if len(self._known) >= _MOST_SHAPES and not shape:
                return None
            shape = self._known[key] = shape + 1 if shape < _ROWS_BEFORE_TRACING else self._of(key)
        if isinstance(shape, _Shape) and shape.trace.holds_for(texts):
            return shape.filled(texts)
        return None

    def _is_plain(self, text: str) -> bool:
        if text[0].isspace() or text[-1].isspace():
            return False
        for first in self._firsts:
            if first in text:
                return not (self._token.search(text) or self._ends_in_a_start(text))
        return True

    def _ends_in_a_start(self, text: str) -> bool:
        tail = text[-self._longest :]
        return any(tail[n:] in self._starts for n, one in enumerate(tail) if one in self._firsts)

    def _of(self, turns: Sequence[tuple[str, bool]]) -> _Shape | None:
        if len(turns) > MOST_BLANKS:
            return None
        messages = (Message(role, (blank(n),), taught) for n, (role, taught) in enumerate(turns))
        try:
            with tracing() as trace:
                shape = _Shape(self._vocabulary, trace)
                self._write(Conversation(tuple(messages)), shape)
        except (_NotShown, RowRejected, jinja2.TemplateError):
            return None
        runs = shape.close()
        # The template's own text and a row's could make a token between them.
        leads = [run[: found.start()] for run in runs for found in re.finditer(r"\{\d+\}", run)]
        leads = [lead.replace("{{", "{").replace("}}", "}") for lead in leads]
        unsure = trace.lost or has_blank(runs) or any(map(self._ends_in_a_start, leads))
        return None if unsure else shape
