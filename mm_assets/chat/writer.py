"""Runs a chat template, with messages in the forms that it takes. Probe chats find those out."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from typing import Any, Self

import jinja2

from mm_assets.chat.jinja import to_json
from mm_assets.errors import RowRejected

Turn = dict[str, Any]
Chat = list[Turn]

STAND_IN = "\udfff"
"""Half a surrogate pair: no valid text has it, and a list that is printed shows it escaped."""
_CALL_ID = "probe0000"  # Mistral's templates want nine letters or digits.


def turn(role: str, text: str, **more: Any) -> Turn:
    return {"role": role, "content": [{"type": "text", "text": text}] if text else [], **more}


def text_of(message: Turn) -> str:
    return "".join(part.get("text", "") for part in message["content"])


def tool_exchange(argument: str = "?", result: str = "?") -> Chat:
    """A question, a call, its result and an answer."""
    function = {"name": "probe", "arguments": {"key": argument}}
    call = {"id": _CALL_ID, "type": "function", "function": function}
    return [
        turn("user", "?"),
        turn("assistant", "", tool_calls=[call]),
        turn("tool", result, name="probe", tool_call_id=_CALL_ID),
        turn("assistant", "?"),
    ]


class Writer:
    def __init__(self, template: jinja2.Template, variables: Mapping[str, Any]) -> None:
        self._template, self._variables = template, {"tools": None, **variables}
        self._as_text: set[str] = set()
        """The roles whose content the template takes only as a string."""
        self._arguments_as_text = False
        asked, answered = turn("user", "?"), turn("assistant", "?")
        self._choose_content("assistant", [asked, turn("assistant", STAND_IN)])
        self._choose_content("system", [turn("system", STAND_IN), asked])
        calling = tool_exchange(argument=STAND_IN)[:2]
        self._arguments_as_text = not self._shows(calling)
        self.writes_calls = self._shows(calling)
        self._choose_content("tool", tool_exchange(result=STAND_IN))
        bare = {"name": STAND_IN, "description": "?", "parameters": {"properties": {}}}
        self._takes_bare_tools = self.given(tools=[bare])._shows([asked, answered])

    def given(self, **variables: Any) -> Self:
        other = copy(self)
        other._variables = self._variables | variables
        return other

    def offering(self, tools: Sequence[Turn]) -> Self:
        """Some templates find a tool only inside the wrapper that OpenAI gives it."""
        if not self._takes_bare_tools:
            tools = [{"type": "function", "function": t} if "name" in t else t for t in tools]
        return self.given(tools=tools)

    def write(self, chat: Chat, *, prompt: bool = False) -> str:
        """Raises `RowRejected`."""
        messages = list(map(self._formed, chat))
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


def _with_text(call: Turn) -> Turn:
    function = call.get("function")
    if not isinstance(function, dict) or isinstance(function.get("arguments"), str):
        return call
    return call | {"function": function | {"arguments": to_json(function.get("arguments") or {})}}
