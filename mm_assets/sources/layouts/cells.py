"""What a field holds, whichever way its container spells lists and objects."""

import ast
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from mm_assets.conversation import MediaContent
from mm_assets.errors import RowRejected
from mm_assets.sources.containers.base import Number
from mm_assets.sources.containers.json_text import parse_json
from mm_assets.sources.pictures.values import (
    is_clip,
    is_picture_data,
    is_picture_name,
    picture_content,
)

_QUOTED = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
_PRINTED_LIST = re.compile(rf"\s*\[\s*(?:(?:{_QUOTED})[\s,]*+)++\]\s*")


def nested(value: Any) -> Any:
    """CSV, and some Parquet, holds a list or an object as JSON, or texts as Python prints them."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            return parse_json(value)
        if _PRINTED_LIST.fullmatch(value):
            # One at a time: numpy prints no commas, and Python would join such neighbours.
            with suppress(ValueError, SyntaxError):
                return list(map(ast.literal_eval, re.findall(_QUOTED, value)))
    return value


def as_list(value: Any) -> list[Any]:
    value = nested(value)
    if value is None or (isinstance(value, str) and not value.strip()):
        return []
    return value if isinstance(value, list) else [value]


def objects(value: Any, what: str) -> list[dict[str, Any]]:
    value = nested(value)
    if isinstance(value, RowRejected):
        raise RowRejected(value.reason, f"the field of {what} {value.detail}")
    if value is None:
        raise RowRejected("empty_text", f"the row has no {what}")
    value = transposed(value)
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        printed = isinstance(value, str) and value.startswith("[{'")
        cause = ", but as Python prints one; write the cell with json.dumps" if printed else ""
        raise RowRejected("invalid_message", f"the {what} are not a JSON list of objects{cause}")
    return value


def transposed(value: Any) -> Any:
    """`datasets` stores a Sequence of objects as an object of lists."""
    if isinstance(value, dict) and value and all(isinstance(v, list) for v in value.values()):
        with suppress(ValueError):
            return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    return value


def leaves(value: Any) -> Iterator[Any]:
    """The values within it that are neither null nor blank, however deep, in order."""
    waiting = [value]
    while waiting:
        one = waiting.pop()
        if isinstance(one, dict):
            # Beside its bytes, a picture's path says only where it once lay.
            waiting.extend([one["bytes"]] if one.get("bytes") else reversed(one.values()))
        elif isinstance(one, list | tuple):
            waiting.extend(reversed(one))
        elif one is not None and (not isinstance(one, str | bytes) or one.strip()):
            yield as_number(one)


def as_number(value: Any) -> Any:
    """Within a list or an object, Arrow's numbers are Python's."""
    return Number(value) if type(value) in (int, float) else value


def has_value(value: Any) -> bool:
    """Zero and false are values."""
    return any(True for _ in leaves(nested(value)))


def held_pictures(values: Iterable[Any]) -> Iterator[MediaContent]:
    """Whatever looks like a picture or a clip, in a row that its layout cannot read."""
    for value in values:
        with suppress(RowRejected):
            for content in map(picture_content, leaves(nested(value))):
                if (
                    (isinstance(content, bytes) and is_picture_data(content))
                    or (isinstance(content, str) and is_picture_name(content))
                    or is_clip(content)
                ):
                    yield content


def truth(value: Any) -> bool | None:
    """Of a switch that is on or off, in any container's spelling. None for any other value."""
    word = str(value).strip().lower() if isinstance(value, str | int | float) else ""
    return {"true": True, "1": True, "false": False, "0": False}.get(word.removesuffix(".0"))
