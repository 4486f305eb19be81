"""A message as fine-tuning tools write it, before its pictures have their places."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mm_assets.errors import RowRejected
from mm_assets.sources.containers.base import DECODER, Cell, type_name
from mm_assets.sources.layouts.base import as_json, as_text
from mm_assets.sources.pictures.values import held_picture

_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
}
_ROLE_AND_CONTENT = {"role", "from", "content", "value"}
_SWITCHES = ("loss", "weight", "loss_weight", "train")
_FOR_THE_TEMPLATE = ("tool_calls", "tool_call_id", "name")
_REASONING = ("reasoning_content", "thinking", "reasoning")
_MEDIA_KEY = re.compile(r"(image|video|audio)(s|_url)?")


@dataclass(frozen=True)
class PicturePart:
    value: Any = None
    """None for a bare part, which takes one of the row's pictures."""
    index: int | None = None


@dataclass(slots=True)
class Turn:
    role: str
    parts: list[str | PicturePart]
    taught: bool
    extra: dict[str, Any] = field(default_factory=dict)


def turn(role: str, content: Any) -> Turn:
    if content is None and role == "user":
        # Or else the row's pictures would fill the turn, and hide that its question is lost.
        raise RowRejected("empty_text", "a turn of the user is missing, null or blank")
    if isinstance(content, list | dict):
        listed = content if isinstance(content, list) else [content]
        parts = [_part(role, one) for part in listed for one in _apart(part)]
    else:
        parts = [_part(role, content)]
    return Turn(role, parts, role == "assistant")


def turns(value: Any, role: str) -> list[Turn]:
    """Of a field that holds messages, one message, or the content of a turn by `role`."""
    if isinstance(value, Cell) and _are_messages(spelled := nested(value), "content", "value"):
        value = spelled
    listed = value if isinstance(value, list) else [value]
    if _are_messages(listed):
        return list(map(_message, listed))
    parts = [item for item in listed if isinstance(item, dict)]
    # Several annotators' answers look like this, and must not be joined.
    answers = role == "assistant" and all("text" in p and not p.get("type") for p in parts)
    if len(listed) > 1 and (answers or len(parts) < len(listed)):
        raise RowRejected("invalid_text", f"the {role}'s text is a list of {len(listed)} values")
    return [turn(role, value)]


def messages(value: Any) -> list[Turn]:
    return list(map(_message, objects(value, "messages")))


def objects(value: Any, what: str) -> list[dict[str, Any]]:
    value = nested(value)
    if isinstance(value, RowRejected):
        raise RowRejected(value.reason, f"the field of {what} {value.detail}")
    if value is None:
        raise RowRejected("empty_text", f"the row has no {what}")
    if isinstance(value, dict) and value and all(isinstance(v, list) for v in value.values()):
        # How `datasets` stores a Sequence of objects.
        with suppress(ValueError):
            value = [
                dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)
            ]
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise RowRejected("invalid_message", f"the {what} are not a JSON list of objects")
    return value


def nested(value: Any) -> Any:
    """CSV, and some Parquet, holds a list or an object as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return DECODER.decode(value)
    return value


def as_list(value: Any) -> list[Any]:
    value = nested(value)
    if value is None or (isinstance(value, str) and not value.strip()):
        return []
    return value if isinstance(value, list) else [value]


def _are_messages(value: Any, *and_one_of: str) -> bool:
    listed = value if isinstance(value, list) else [value]
    wanted = [names for names in (("role", "from"), and_one_of) if names]
    return bool(listed) and all(
        isinstance(item, dict) and item.keys() & names for item in listed for names in wanted
    )


def _message(message: dict[str, Any]) -> Turn:
    typed = as_text(message.get("role") or message.get("from"), "a role")
    if (role := _ROLES.get(typed.strip().lower())) is None:
        raise RowRejected("unknown_role", f"a message has the role {typed[:100]!r}")
    content = message.get("content")
    made = turn(role, message.get("value") if content is None else content)
    if message.keys() <= _ROLE_AND_CONTENT:
        return made
    switches = (as_json(message.get(name)) for name in _SWITCHES)
    switched_off = any(switch in (0, "0", "false", "False") for switch in switches)
    extra = {name: message[name] for name in _FOR_THE_TEMPLATE if message.get(name)}
    if reasoning := next(filter(None, map(message.get, _REASONING)), None):
        extra["reasoning_content"] = as_text(reasoning, "the reasoning")
    if "tool_calls" in extra:
        extra["tool_calls"] = objects(extra["tool_calls"], "tool calls")
    elif call := nested(message.get("function_call")):
        calls = objects([call], "function calls")
        extra["tool_calls"] = [{"type": "function", "function": one} for one in calls]
    own = (
        PicturePart(held_picture(v)) for v in as_list(message.get("images") or message.get("image"))
    )
    parts = [*(picture for picture in own if picture not in made.parts), *made.parts]
    return Turn(role, parts, made.taught and not switched_off, as_json(extra))


def _apart(part: Any) -> Iterator[Any]:
    """A part with no type may hold a picture as well as a text. The picture comes first."""
    untyped = isinstance(part, dict) and not part.get("type") and part.get("text") is not None
    if untyped and (media := list(filter(_MEDIA_KEY.fullmatch, part))):
        yield from ({key: part[key]} for key in media if part[key])
        part = {"text": part["text"]}
    yield part


def _part(role: str, part: Any) -> str | PicturePart:
    what = f"the {role}'s text"
    if not isinstance(part, dict):
        return as_text(part, what)
    # Without a type, as Qwen writes them, a part's one key says what it is.
    kind = str(part.get("type") or next((k for k, v in part.items() if v is not None), "text"))
    if kind in ("text", "input_text", "output_text"):
        texts = (part.get(name) for name in ("text", "value", "content"))
        return as_text(next((text for text in texts if text is not None), None), what)
    if "image" in kind:
        index = as_json(part.get("index"))
        if not isinstance(index, int | None):
            raise RowRejected("invalid_message", f"a picture's index is a {type_name(index)}")
        return PicturePart(held_picture(part), index)
    if "video" in kind or "audio" in kind:
        raise RowRejected("unsupported_media", f"a part is {kind[:100]!r}; only pictures are read")
    raise RowRejected("invalid_message", f"a part has the type {kind[:100]!r}")
