"""Finds a chat's taught replies in what its template writes, and makes each as inference has it.

Nothing here knows a template's syntax for turns. A reply is what the chat that ends with it has
after the generation prompt, up to a token that stops generation. Where the whole chat has that
reply in another form, the form that it has as the last turn takes its place.
"""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

from mm_assets.chat.losses import require_reply
from mm_assets.chat.stops import Stops
from mm_assets.chat.writer import STAND_IN, Chat, Turn, Writer, text_of, tool_exchange, turn
from mm_assets.errors import RowRejected

_PIECE = re.compile(r"<[^<>]*>|\[[^][]*\]|\w+|.", re.DOTALL)
SHORT_CHAT = 4
"""Replies up to which leaving some out saves nothing."""


class Marked(NamedTuple):
    text: str
    replies: list[tuple[int, int]]
    """Where each taught reply starts and ends."""


class _Edit(NamedTuple):
    """What takes the place of a stretch of the whole chat's text, which is at -1 if not found."""

    start: int
    end: int
    opening: str
    reply: str


class _ReplyEnd(NamedTuple):
    """Where a reply ends: in the chat, and in the whole chat's text."""

    turn: int
    character: int


class Replies:
    def __init__(self, writer: Writer, stops: Stops) -> None:
        self._stops = stops
        self._moves_text = False
        """Whether the text of a reply with calls is written after their results."""
        self._joins = False
        """Whether the assistant's turns in a row are written as one, and so are one reply."""
        with suppress(RowRejected):
            asked, call, *others = tool_exchange(result=STAND_IN)
            written = writer.write([asked, call | turn("assistant", STAND_IN * 2), *others])
            self._moves_text = written.find(STAND_IN * 2) > written.find(STAND_IN)
        with suppress(RowRejected):
            twice = [turn("user", "?"), *[turn("assistant", STAND_IN)] * 2]
            self._joins = re.search(rf"{STAND_IN}\s*{STAND_IN}", writer.write(twice)) is not None

    def marked(self, writer: Writer, chat: Chat, whole: str, taught: Collection[int]) -> Marked:
        """`whole` is what the template writes of the chat. Raises `RowRejected`."""
        history = chat
        if moved := {n for n in range(len(chat) - 1) if self._is_moved(chat[n], chat[n + 1])}:
            history = [one | {"content": []} if n in moved else one for n, one in enumerate(chat)]
            whole = writer.write(history)
        text, replies, done = "", [], 0
        ends: list[_ReplyEnd] = []
        for numbers in self._replies(chat):
            first, is_taught = numbers[0], any(n in taught for n in numbers)
            if not is_taught and numbers[-1] not in moved:
                continue
            if is_taught and not all(n in taught for n in numbers):
                raise _unplaced(first)
            before, reply = history[:first], chat[first : numbers[-1] + 1]
            is_last = numbers[-1] == len(chat) - 1
            if not any(one["role"] == "user" for one in before):
                edit = self._greeting(writer, history, first, reply, whole)
            elif is_last and not done:
                edit = self._only(writer, before, reply, whole)
            else:
                near = self._without_middle(writer, history, first, reply, whole, ends)
                edit = near or self._among_others(writer, before, reply, whole, is_last)
            if min(edit.start, edit.end) < done:
                raise _unplaced(first)
            text += whole[done : edit.start] + edit.opening + edit.reply
            start = len(text) - len(edit.reply)
            # The template's line breaks make one token with the prompt's, so neither is taught.
            own = text_of(reply[0]).rstrip()
            if text[start - 1 : start] == "\n" and not (own and edit.reply.startswith(own)):
                start = len(text) - len(edit.reply.lstrip("\n"))
            replies += [(start, len(text))] * is_taught
            ends.append(_ReplyEnd(numbers[-1] + 1, done := edit.end))
        return Marked(text + whole[done:], replies)

    def _replies(self, chat: Chat) -> Iterator[list[int]]:
        """The numbers of each reply's turns."""
        for role, numbers in groupby(range(len(chat)), lambda n: chat[n]["role"]):
            if role == "assistant":
                yield from [list(numbers)] if self._joins else ([n] for n in numbers)

    def _is_moved(self, message: Turn, following: Turn) -> bool:
        calls = "tool_calls" in message and following["role"] == "tool"
        return self._moves_text and calls and bool(message["content"])

    def _only(self, writer: Writer, before: Chat, reply: Chat, whole: str) -> _Edit:
        """The last reply, where no other is taught, follows exactly the prompt of inference."""
        prompt, body, added = self._as_last(writer, before, reply, whole)
        stop = "" if added else self._stops.frame.findall(body)[-1]
        return _Edit(0, whole.rstrip().rfind(stop) + len(stop), prompt, body + added)

    def _among_others(
        self, writer: Writer, before: Chat, reply: Chat, whole: str, is_last: bool
    ) -> _Edit:
        last = whole if is_last else writer.write(before + reply)
        prompt, body, added = self._as_last(writer, before, reply, last)
        if whole.startswith(prompt + body):
            start, opening, end = len(prompt), "", len(prompt) + len(body)
        else:
            start, opening = self._turn_in(whole, writer.write(before), prompt)
            end = self._stops.end(whole, start, body, added)
        there = self._stops.following(whole, end) if added and end >= 0 else ""
        return _Edit(start, end + len(there), opening, body + (there or added))

    def _without_middle(
        self, writer: Writer, chat: Chat, first: int, reply: Chat, whole: str, ends: list[_ReplyEnd]
    ) -> _Edit | None:
        """The same from a chat that skips the rounds between the first reply and the previous one.

        Writing all that comes before each reply takes minutes for some hundred turns. None if the
        template writes the shorter chat's turns in another way.
        """
        if len(ends) < SHORT_CHAT or chat[ends[0].turn]["role"] != chat[ends[-1].turn]["role"]:
            return None
        head, previous, after = ends[0], ends[-1], first + len(reply)
        before = chat[: head.turn] + chat[previous.turn : first]
        with suppress(RowRejected):
            short = writer.write(before + chat[first : after + 1])
            edit = self._among_others(writer, before, reply, short, is_last=False)
            if (
                head.character <= edit.start <= edit.end
                and short.startswith(whole[: head.character])
                and whole.startswith(short[head.character : edit.end], previous.character)
            ):
                shift = previous.character - head.character
                return edit._replace(start=edit.start + shift, end=edit.end + shift)
        return None

    def _greeting(self, writer: Writer, chat: Chat, first: int, reply: Chat, whole: str) -> _Edit:
        """Many templates cannot prompt for a reply that no question comes before."""
        asked = [*chat[:first], turn("user", "?")]
        _, body, added = self._as_last(writer, asked, reply, writer.write(asked + reply))
        # Its words may also stand in the system prompt, or in a later reply.
        blank = writer.write([*chat[:first], turn("assistant", STAND_IN), *chat[first + 1 :]])
        place = _shared(blank, whole)
        opening = max(body.find(text_of(reply[0]).strip()), 0)
        if not (place >= opening and whole.startswith(body, start := place - opening)):
            body = body[opening:]
            start = whole.find(body, place)
        there = self._stops.following(whole, start + len(body)) if added else ""
        return _Edit(start, start + len(body) + len(there), "", body + (there or added))

    def _as_last(
        self, writer: Writer, before: Chat, reply: Chat, last: str
    ) -> tuple[str, str, str]:
        """The generation prompt, what follows it, and a stop token to add."""
        prompt = writer.write(before, prompt=True)
        written = last[len(prompt) :]
        if not last.startswith(prompt):
            written = self._after_prompt(writer, before, reply, prompt, last)
        body, added = self._stops.cut(written, reply[-1])
        for number, message in enumerate(reply, len(before)):
            require_reply(body, message, number)
        return prompt, body, added

    def _after_prompt(
        self, writer: Writer, before: Chat, reply: Chat, prompt: str, last: str
    ) -> str:
        """What must follow a generation prompt that the template does not write before a reply."""
        reasons = "reasoning_content" in reply[0]
        if not reasons:
            # The prompt may open a thinking block, which the template closes only around a text.
            thinking = reply[0] | {"reasoning_content": STAND_IN, "thinking": STAND_IN}
            with suppress(RowRejected):
                empty = writer.write([*before, thinking, *reply[1:]]).replace(STAND_IN, "")
                if empty.startswith(prompt):
                    return empty[len(prompt) :].lstrip("\n")
        start, opening = self._turn_in(last, writer.write(before), prompt)
        if start < 0:
            raise _unplaced(len(before))
        shared = _shared(opening, last[start:])
        extra, written = opening[shared:].strip(), last[start + shared :]
        if extra and reasons:
            raise RowRejected(
                "template_drops_reasoning",
                f"its generation prompt leaves no room for turn {len(before)}'s reasoning",
            )
        if extra.endswith("<think>") and "</think>" not in written:
            return f"</think>\n\n{written.lstrip()}"
        return written.lstrip() if opening[shared:] else written

    def _turn_in(self, text: str, unprompted: str, prompt: str) -> tuple[int, str]:
        """Where in `text` the prompted turn begins, or -1, and what the prompt opens it with.

        Earlier turns may have another form there, so the place is found by counting tokens.
        """
        position = _shared(prompt, unprompted)
        opening = prompt[position:]
        if text.startswith(prompt[:position]):
            return position, opening
        if not (frames := list(self._stops.frame.finditer(prompt, 0, position))):
            return -1, opening
        token, rest = frames[-1][0], prompt[frames[-1].end() : position]
        *head, tail = text.split(token, count := prompt.count(token, 0, position))
        found = len(head) == count and tail.startswith(rest)
        return len(text) - len(tail) + len(rest) if found else -1, opening


def _unplaced(number: int) -> RowRejected:
    return RowRejected("template_alters_text", f"it does not keep turn {number} apart from others")


def _shared(one: str, other: str) -> int:
    """How long a beginning the two share, without part of a tag or a word in which they differ."""
    if one.startswith(other) or other.startswith(one):
        return min(len(one), len(other))
    shared = len(os.path.commonprefix([one, other]))  # noqa: RUF071
    line = one.rfind("\n", 0, shared) + 1
    ends = (piece.end() for piece in _PIECE.finditer(one, line))
    return max((end for end in ends if end <= shared), default=line)
