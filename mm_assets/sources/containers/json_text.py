"""JSON Lines, and any JSON text, within limits that are checked before a value is built."""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

from mm_assets.sources.containers.base import (
    DEEPEST,
    MOST_VALUES,
    BrokenRow,
    Fields,
    Number,
    Piece,
    TextContainer,
    require_within_limits,
    type_name,
)

TELLING_START = 8 * MOST_VALUES
"""So many characters most often show that a far longer text has too many values."""
_ROWS_OF_A_PIECE = 8192
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NO_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[]{}")


class JsonLines(TextContainer):
    shape = "JSON Lines is one whole object on each line, in UTF-8. A list must be named .json."

    def read_row(self, line: str) -> Fields | None:
        return parse_line(text) if (text := _trimmed(line)) else None

    def skip_rows(self, count: int) -> int:
        rows = 0
        while rows < count and (line := self.next_line()) != "":
            rows += line is None or line[0] == "{" or bool(_trimmed(line))
        return rows

    def pieces(self) -> Iterator[Piece]:
        mark = [0, 0, self.text.tell()]
        while self.skip_rows(_ROWS_OF_A_PIECE) == _ROWS_OF_A_PIECE:
            yield mark, _ROWS_OF_A_PIECE
            mark = [mark[0] + _ROWS_OF_A_PIECE, self.line_number, self.text.tell()]
        yield mark, None


def _trimmed(line: str) -> str:
    # Joining files leaves a byte-order mark at the start of a later line too.
    return line.lstrip("\ufeff").strip()


def parse_json(text: str) -> Any:
    """Raises `ValueError` for text that is not JSON, and `RowRejected`."""
    require_small_json(text)
    return _STRICT.decode(text)


def parse_object(text: str) -> Fields:
    """Raises as `parse_json` does."""
    try:
        value = parse_json(text)
    except BrokenRow as fault:
        kept = _LENIENT.decode(text)
        raise BrokenRow(fault.detail, kept if isinstance(kept, dict) else {}) from None
    if not isinstance(value, Fields):
        raise BrokenRow(f"is a JSON {type_name(value)}, not an object")
    return value


def parse_line(text: str) -> Fields:
    """Raises only `RowRejected`."""
    try:
        if not text.isascii():
            text.encode()
        return parse_object(text)
    except UnicodeEncodeError as error:
        cause = f"is not UTF-8 at column {error.start + 1}"
    except json.JSONDecodeError as error:
        cause = f"is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    raise BrokenRow(cause)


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
            times = [key for key, _ in pairs].count(name)
            raise BrokenRow(f"has the key {name[:100]!r} {times} times, with values that differ")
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
