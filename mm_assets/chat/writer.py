"""Runs a chat template, with messages in the forms that it takes. Probe chats find those out."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from itertools import takewhile
from typing import Any, Self

import jinja2

from mm_assets.chat.jinja import to_json
from mm_assets.errors import RowRejected

Turn = dict[str, Any]
Chat = list[Turn]

STAND_IN = "\udfff"
"""Half a surrogate pair: no valid text has it, and a list that is printed shows it escaped."""


def turn(role: str, text: str, **more: Any) -> Turn:
    return {"role": role, "content": [{"type": "text", "text": text}] if text else [], **more}


def text_of(message: Turn) -> str:
    return "".join(part.get("text", "") for part in message["content"])


def tool_exchange(argument: str = "?", result: str = "?") -> Chat:
    """A question, a call, its result and an answer."""
    function = {"name": "probe", "arguments": {"key": argument}}
    call = {"id": _call_id(1, 0), "type": "function", "function": function}
    return [
        turn("user", "?"),
        turn("assistant", "", tool_calls=[call]),
        turn("tool", result, name="probe", tool_call_id=call["id"]),
        turn("assistant", "?"),
    ]


class Writer:
    def __init__(self, template: jinja2.Template, variables: Mapping[str, Any]) -> None:
        self._template, self._variables = template, {"tools": None, **variables}
        self._as_text: set[str] = set()
        """The roles whose content the template takes only as a string."""
        self._arguments_as_text = self._needs_ids = False
        asked, answered = turn("user", "?"), turn("assistant", "?")
        self._choose_content("assistant", [asked, turn("assistant", STAND_IN)])
        self._choose_content("system", [turn("system", STAND_IN), asked])
        calling = tool_exchange(argument=STAND_IN)[:2]
        self._arguments_as_text = not self._shows(calling)
        self.writes_calls = self._shows(calling)
        self._choose_content("tool", tool_exchange(result=STAND_IN))
        self._needs_ids = self._matches_by_id()
        bare = {"name": STAND_IN, "description": "?", "parameters": {"properties": {}}}
        self._takes_bare_tools = self.given(tools=[bare])._shows([asked, answered])

    def given(self, **variables: Any) -> Self:
        other = copy(self)
        other._variables = self._variables | variables
        return other

    def under(self, template: jinja2.Template) -> Self:
        """For another compilation of the same source."""
        other = copy(self)
        other._template = template
        return other

    def offering(self, tools: Sequence[Turn]) -> Self:
        """Some templates find a tool only inside the wrapper that OpenAI gives it."""
        if not self._takes_bare_tools:
            tools = [{"type": "function", "function": t} if "name" in t else t for t in tools]
        return self.given(tools=tools)

    def write(self, chat: Chat, *, prompt: bool = False) -> str:
        """Raises `RowRejected`."""
        messages = list(map(self._formed, _with_ids(chat) if self._needs_ids else chat))
        try:
            return self._template.render(
                self._variables, messages=messages, add_generation_prompt=prompt
            )
        except MemoryError:
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            cause = ascii(str(error)[:200])
            raise RowRejected("template_refuses_row", f"it fails with {cause}") from None

    def _shows(self, chat: Chat) -> bool:
        """Whether the stand-in is written, and not as part of a list of parts in JSON."""
        with suppress(RowRejected):
            written = self.write(chat)
            return STAND_IN in written and f'"text": "{STAND_IN}' not in written
        return False

    def _matches_by_id(self) -> bool:
        """Whether the template fails, or takes one call's result for another's, without ids."""
        calls = [{"type": "function", "function": {"name": n, "arguments": {}}} for n in "ab"]
        bare = [
            turn("user", "?"),
            turn("assistant", "", tool_calls=calls),
            *[turn("tool", "?")] * 2,
        ]
        written = []
        with suppress(RowRejected):
            written.append(self.write(_with_ids(bare)))
            written.append(self.write(bare))
            # A template that only prints ids must not teach made-up ones.
            return written[0] != written[1] and _call_id(1, 0) not in written[0]
        return bool(written)

    def _choose_content(self, role: str, chat: Chat) -> None:
        if not self._shows(chat):
            self._as_text.add(role)
            if not self._shows(chat):
                self._as_text.remove(role)

    def _formed(self, message: Turn) -> Turn:
        parts = message["content"]
        if message["role"] in self._as_text and all(part["type"] == "text" for part in parts):
            message = message | {"content": text_of(message)}
        if self._arguments_as_text and "tool_calls" in message:
            message = message | {"tool_calls": list(map(_with_text, message["tool_calls"]))}
        return message


def _call_id(number: int, place: int) -> str:
    """Mistral's templates want nine letters or digits."""
    return f"c{number:05}{place:03}"


def _with_ids(chat: Chat) -> Chat:
    """Where a row names no ids, as in LLaMA-Factory's, results answer the calls in order."""
    chat = list(chat)
    for number, message in enumerate(chat):
        calls = message.get("tool_calls", ())
        after = range(number + 1, len(chat) if calls else 0)
        results = list(takewhile(lambda n: chat[n]["role"] == "tool", after))
        named = (chat[n].get("tool_call_id") for n in results)
        if calls and not any(call.get("id") for call in calls) and not any(named):
            calls = [call | {"id": _call_id(number, n)} for n, call in enumerate(calls)]
            chat[number] = message | {"tool_calls": calls}
            for n, call in zip(reversed(results), reversed(calls), strict=False):
                own = (
                    c for c in (call, *calls) if c["function"].get("name") == chat[n].get("name")
                )
                chat[n] = chat[n] | {"tool_call_id": next(own, call)["id"]}
    return chat


def _with_text(call: Turn) -> Turn:
    function = call.get("function")
    if not isinstance(function, dict) or isinstance(function.get("arguments"), str):
        return call
    return call | {"function": function | {"arguments": to_json(function.get("arguments") or {})}}
