"""JSON text as a record's values, within limits that are checked before any value is built."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from mm_assets.errors import RowRejected
from mm_assets.sources.containers.base import (
    DEEPEST,
    MOST_VALUES,
    Fields,
    Mark,
    Number,
    Record,
    broken,
    rejected,
    require_within_limits,
    type_name,
)

TELLING_START = 8 * MOST_VALUES
"""So many characters most often show that a far longer text has too many values."""
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NO_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[]{}")


def parse_json(text: str) -> Any:
    """Raises `ValueError` for text that is not JSON, and `RowRejected`."""
    require_small_json(text)
    return _STRICT.decode(text)


def parse_object(number: int, place: str, text: str, mark: Mark | None) -> Record:
    """Raises `ValueError` for text that is not JSON."""
    try:
        value = parse_json(text)
    except RowRejected as fault:
        # Its fields still show the file's layout.
        kept = None if fault.reason == "row_too_large" else _LENIENT.decode(text)
        return rejected(number, place, fault, mark, kept if isinstance(kept, dict) else {})
    if isinstance(value, dict):
        return Record(number, value, mark=mark, place=place)
    return broken(number, place, f"is a JSON {type_name(value)}, not an object", mark)


def require_small_json(text: str) -> None:
    """Raises `RowRejected`. Parsed, the three characters `{},` take a hundred bytes."""
    if len(text) < MOST_VALUES and text.count("[") + text.count("{") <= DEEPEST:
        return
    if len(text) > TELLING_START:
        require_small_json(text[:TELLING_START])
    # Each value brings at most two strings, its key and itself, and so four quotes.
    pieces = without_escapes(text.encode("ascii", "replace")).split(b'"', 4 * MOST_VALUES)
    require_within_limits(values=len(pieces) // 4 + 1)
    outside = b"0".join(pieces[::2])
    del pieces
    require_within_limits(values=(commas := outside.count(b",")) + 1)
    outside = outside.translate(None, b" \t\r\n")
    opened = outside.count(b"[") + outside.count(b"{")
    filled = opened - outside.count(b"[]") - outside.count(b"{}")
    require_within_limits(values=1 + commas + filled)
    steps = memoryview(outside.translate(_STEPS, _NO_BRACKETS)).cast("b")
    require_within_limits(depth=max(accumulate(steps[: 2 * MOST_VALUES]), default=0))


def without_escapes(data: bytes) -> bytes:
    """Of the same length, with only those quotes that open or close a string."""
    return data.replace(b"\\\\", b"__").replace(b'\\"', b"__")


def unambiguous_fields(pairs: Sequence[tuple[str, Any]]) -> Fields:
    """Raises `RowRejected` if a name has two values that differ, since one would be lost."""
    fields = Fields(pairs)
    for name, value in pairs if fields.names else ():
        if value != fields[name]:
            times = Counter(fields.names)[name]
            raise RowRejected(
                "broken_line", f"has the key {name[:100]!r} {times} times, with values that differ"
            )
    return fields


def _decoder(fields: Callable[[Any], Fields]) -> json.JSONDecoder:
    return json.JSONDecoder(
        object_pairs_hook=fields,
        parse_int=Number,
        parse_float=Number,
        parse_constant=lambda word: None if word == "NaN" else Number(word),
        strict=False,
    )


_STRICT, _LENIENT = _decoder(unambiguous_fields), _decoder(Fields)
