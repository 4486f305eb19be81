"""JSON Lines shards: an object a line, with images as paths or in base64."""

import base64
import codecs
import io
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from mm_assets.sources.columns import TEXT_COLUMNS, Columns, Unreadable, printable
from mm_assets.sources.pictures.files import may_open
from mm_assets.sources.rows import Outline, RawRow, Unusable

_BUFFER_BYTES = 2**20

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}

_Match = Callable[[tuple[str, ...]], dict[str, str]]


class _Number(str):
    """A JSON number, kept as it was typed."""


class _Object(dict[str, Any]):
    """A JSON object that remembers a name that it was given twice."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.names = tuple(name for name, _ in pairs)


_TYPES = {str: "string", _Number: "number", bool: "boolean", list: "array", _Object: "object"}

_DECODER = json.JSONDecoder(
    object_pairs_hook=_Object,
    parse_int=_Number,
    parse_float=_Number,
    parse_constant=lambda word: None if word == "NaN" else _Number(word),
    strict=False,
)


def outline(file: io.RawIOBase, columns: Columns) -> Outline:
    match = lru_cache(columns.match)
    rows, first_fault = 0, None
    types: dict[str, str] = {}
    pictures: set[str] = set()
    for line_number, line in _lines(file):
        rows += 1
        try:
            values, names = _parse(line, match)
        except Unreadable as fault:
            first_fault = first_fault or f"line {line_number} {fault}"
            continue
        for name, value in values.items():
            if types.get(name, "null") == "null":
                types[name] = _TYPES.get(type(value), "null")
        cells = (
            _image_cell(values[name]) for key, name in names.items() if key not in TEXT_COLUMNS
        )
        pictures.update(filter(may_open, cells))
    if first_fault and not types:
        raise Unreadable(
            f"has no line that can be read: {first_fault.rstrip('.')}. JSON Lines is one whole "
            "object on each line, in UTF-8."
        )
    if rows:
        columns.require_text(types)
    return Outline(rows, {printable(name): kind for name, kind in types.items()}, sorted(pictures))


def raw_rows(
    file: io.RawIOBase, columns: Columns, keys: Collection[str] | None, only: Sequence[int] | None
) -> Iterator[RawRow]:
    """The columns `keys` of the rows `only`, which is sorted. None means all."""
    match = lru_cache(columns.match)
    wanted = None if only is None else set(only)
    for number, (line_number, line) in enumerate(_lines(file)):
        if only is not None and (not only or number > only[-1]):
            return
        if wanted is not None and number not in wanted:
            continue
        try:
            values, names = _parse(line, match)
        except Unreadable as fault:
            yield RawRow(number, fault=Unusable("broken_line", f"line {line_number} {fault}"))
            continue
        cells = {
            key: values[name]
            for key, name in names.items()
            if values[name] is not None and (keys is None or key in keys)
        }
        texts = {key: _text(cell) for key, cell in cells.items() if key in TEXT_COLUMNS}
        images = {key: _image_cell(cell) for key, cell in cells.items() if key not in texts}
        yield RawRow(number, texts, images)


def _lines(file: io.RawIOBase) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, each with its number as an editor shows it."""
    buffered = io.BufferedReader(file, _BUFFER_BYTES)
    head = buffered.peek(4)
    encoding = next((name for name, marks in _MARKS.items() if head.startswith(marks)), "utf-8")
    errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"
    try:
        with io.TextIOWrapper(buffered, encoding, errors) as text:
            for line_number, line in enumerate(text, 1):
                # Joining files leaves a byte-order mark at the start of a later line too.
                if stripped := line.lstrip("\ufeff").strip():
                    yield line_number, stripped
    except UnicodeDecodeError as error:
        raise Unreadable(f"is damaged {encoding.upper()} text. Save it again as UTF-8.") from error


def _parse(line: str, match: _Match) -> tuple[_Object, dict[str, str]]:
    try:
        line.encode()
        values = _DECODER.decode(line)
    except UnicodeEncodeError as error:
        raise Unreadable(f"is not UTF-8 at column {error.start + 1}") from error
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        raise Unreadable(f"is not JSON: {cause} at column {error.colno}") from error
    except RecursionError as error:
        raise Unreadable("is nested too deeply") from error
    if not isinstance(values, _Object):
        raise Unreadable(f"is a JSON {_TYPES.get(type(values), 'null')}, not an object")
    return values, match(values.names)


def _text(value: Any) -> str | Unusable:
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, str):
        return str(value)
    return Unusable("invalid_text", f"is a JSON {_TYPES[type(value)]}, not text")


def _image_cell(value: Any) -> bytes | str | Unusable:
    """As in Parquet, an object's `path` is used only where its `bytes` is null."""
    if isinstance(value, _Object) and value.get("bytes") is not None:
        return _embedded(value["bytes"])
    path = value.get("path") if isinstance(value, _Object) else value
    if isinstance(path, str):
        return str(path)
    return Unusable("missing_image", f"the value is a JSON {_TYPES.get(type(value))}, not a path")


def _embedded(value: Any) -> bytes | Unusable:
    if isinstance(value, str):
        with suppress(ValueError):
            return base64.b64decode("".join(value.split()), validate=True)
    return Unusable("undecodable_image", '"bytes" is not base64; make it so, or null to use "path"')
