"""What Arrow values stand for, by the features that `datasets` writes into a file's schema."""

import json
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from mm_assets.errors import RowRejected
from mm_assets.sources.containers.base import ClassName
from mm_assets.sources.containers.json_text import parse_json, require_small_json

Meaning = Callable[[Any, Callable[[str], Any]], Any]
"""From a stored value that is not null, given what to do with JSON text, to what it stands for."""


def meanings(schema: pa.Schema) -> dict[str, Meaning]:
    """Of each column that holds a `Json` or a `ClassLabel`, however deep."""
    try:
        features = dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, KeyError, ValueError, RecursionError):
        features = {}
    return _of_fields(schema, features)


def decoded(pairs: list[tuple[str, Any]], columns: dict[str, Meaning]) -> list[tuple[str, Any]]:
    """A row's names and values. Raises `RowRejected`."""

    def each(parse: Callable[[str], Any]) -> list[tuple[str, Any]]:
        return [(name, _apply(columns.get(name), value, parse)) for name, value in pairs]

    texts: list[str] = []
    named = each(texts.append)
    require_small_json(",".join(texts))
    return each(_parsed) if texts else named


def _apply(meaning: Meaning | None, value: Any, parse: Callable[[str], Any]) -> Any:
    if meaning is None or value is None or isinstance(value, RowRejected):
        return value
    return meaning(value, parse)


def _of_fields(fields: Any, features: dict[str, Any]) -> dict[str, Meaning]:
    found = {field.name: _meaning(field.type, features.get(field.name)) for field in fields}
    return {name: meaning for name, meaning in found.items() if meaning}


def _meaning(kind: pa.DataType, feature: Any) -> Meaning | None:
    """The stored type leads, since a tool that edits a file may leave its features as they were."""
    if isinstance(feature, list):  # As versions before 4 spell a list.
        feature = {"_type": "List", "feature": next(iter(feature), None)}
    feature = feature if isinstance(feature, dict) else {}
    tag, inner = feature.get("_type"), feature.get("feature")
    if isinstance(kind, pa.JsonType) or (
        tag == "Json" and kind in (pa.string(), pa.large_string())
    ):
        return lambda value, parse: parse(value)
    if tag == "ClassLabel" and pa.types.is_integer(kind) and (names := feature.get("names")):
        return lambda value, parse: _class_name(int(value), names)
    if pa.types.is_struct(kind):
        if tag == "Sequence" and isinstance(inner, dict):  # Stored as an object of lists.
            feature = {name: [one] for name, one in inner.items()}
        if own := _of_fields(kind, feature):
            return lambda value, parse: {k: _apply(own.get(k), v, parse) for k, v in value.items()}
    elif hasattr(kind, "value_field") and (item := _meaning(kind.value_type, inner)):
        return lambda value, parse: [_apply(item, one, parse) for one in value]
    return None


def _class_name(number: int, names: list[str]) -> ClassName | RowRejected | None:
    if not -1 <= number < len(names):
        return RowRejected("invalid_text", f"is class {number}, and there are {len(names)} names")
    return None if number == -1 else ClassName(names[number], number)


def _parsed(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError as error:
        if text.lstrip().startswith(("[", "{")):
            raise RowRejected("broken_line", "has a Json value that is not JSON") from error
        return text  # `datasets` leaves a text such as 007 without quotes.
