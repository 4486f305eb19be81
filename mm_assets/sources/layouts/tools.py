"""Tools and their calls, in the shape that transformers' chat templates take."""

from typing import Any

from mm_assets.errors import RowRejected
from mm_assets.sources.layouts.base import as_json
from mm_assets.sources.layouts.cells import nested, objects


def tools_of(value: Any) -> list[Any]:
    tools = nested(value)
    return as_json(_unpadded(objects(tools, "tools"))) if tools else []


def calls_of(value: Any) -> list[Any]:
    """Of one call or a list of them, perhaps as JSON text."""
    value = nested(value)
    one = isinstance(value, dict) and not all(isinstance(v, list) for v in value.values())
    return [as_json(_call(call)) for call in objects([value] if one else value, "tool calls")]


def _call(typed: dict[str, Any]) -> dict[str, Any]:
    call = _wrapped(_unpadded(typed))
    function = nested(call.get("function"))
    if not isinstance(function, dict) or not function.get("name"):
        raise RowRejected("invalid_message", "a tool call names no function")
    if "arguments" not in function and function.keys() != {"name"}:
        raise RowRejected("invalid_message", "a tool call has further keys, and no 'arguments'")
    arguments = nested(function.get("arguments") or {})
    if not isinstance(arguments, dict):
        raise RowRejected("invalid_message", "a tool call's arguments are not a JSON object")
    return {**call, "function": {**function, "arguments": arguments}}


def _wrapped(item: dict[str, Any]) -> dict[str, Any]:
    """LLaMA-Factory and others give the function alone."""
    if "function" in item or "name" not in item or item.get("type", "function") != "function":
        return item
    outer = {"id": item["id"]} if "id" in item else {}
    function = {key: value for key, value in item.items() if key not in ("id", "type")}
    return {**outer, "type": "function", "function": function}


def _unpadded(value: Any) -> Any:
    """Arrow gives each object the keys of all others, as nulls. JSON's objects are `Fields`."""
    if type(value) is dict:
        return {key: _unpadded(item) for key, item in value.items() if item is not None}
    return list(map(_unpadded, value)) if isinstance(value, list) else value
