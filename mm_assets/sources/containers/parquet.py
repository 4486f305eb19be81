"""Parquet shards, read a few rows at a time whatever their row groups."""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from io import RawIOBase
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mm_assets.sources.columns import TEXT_COLUMNS, Columns, Unreadable
from mm_assets.sources.pictures.files import may_open
from mm_assets.sources.rows import Outline, RawRow, Unusable

_BATCH_BYTES = 8 * 2**20
_BATCH_ROWS = 32
_BUFFER_BYTES = 2**18
_PLAIN_EXPONENTS = range(-9, 21)


def outline(file: RawIOBase, columns: Columns, *, trust_footer: bool) -> Outline:
    """`trust_footer` reads no cell of a column whose statistics show no sign of picture files."""
    with _naming_damage():
        table = _open(file)
        schema = table.schema_arrow
        names = columns.match(schema.names)
        columns.require_text(schema.names)
        pictures: set[str] = set()
        for key, name in names.items():
            kind = _value_type(schema.field(name).type)
            _check_type(key, name, kind)
            if key in TEXT_COLUMNS:
                continue
            for group in range(table.num_row_groups):
                if not _may_name_files(table, group, name, kind, trust_footer):
                    continue
                for batch in _batches(table, group, [name]):
                    pictures.update(filter(may_open, _image_cells(batch[name])))
        types = {field.name: str(field.type) for field in schema}
        return Outline(table.metadata.num_rows, types, sorted(pictures))


def raw_rows(
    file: RawIOBase, columns: Columns, keys: Collection[str] | None, only: Sequence[int] | None
) -> Iterator[RawRow]:
    """The columns `keys` of the rows `only`, which is sorted. None means all."""
    with _naming_damage():
        table = _open(file)
        matched = columns.match(table.schema_arrow.names)
        names = {key: name for key, name in matched.items() if keys is None or key in keys}
        wanted = range(table.metadata.num_rows) if only is None else only
        end = 0
        for group in range(table.num_row_groups):
            start, end = end, end + table.metadata.row_group(group).num_rows
            if not (in_group := _between(wanted, start, end)):
                continue
            for batch in _batches(table, group, list(dict.fromkeys(names.values()))):
                if numbers := _between(in_group, start, start + len(batch)):
                    yield from _batch_rows(batch, names, start, numbers)
                start += len(batch)
                if start > in_group[-1]:
                    break
            else:
                raise pa.ArrowInvalid(f"row group {group} has fewer rows than the footer says")


@contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise Unreadable(
            f"is truncated, damaged or not Parquet ({cause}). Download or copy it again."
        ) from error


def _open(file: RawIOBase) -> pq.ParquetFile:
    # Left to its defaults, Arrow reads a whole row group before it gives the first row.
    return pq.ParquetFile(
        file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
    )


def _batches(table: pq.ParquetFile, group: int, names: list[str]) -> Iterator[pa.RecordBatch]:
    footer = table.metadata.row_group(group)
    rows = _BATCH_BYTES * footer.num_rows // max(footer.total_byte_size, 1)
    return table.iter_batches(min(max(rows, 1), _BATCH_ROWS), [group], names, use_threads=False)


def _between(numbers: Sequence[int], start: int, end: int) -> Sequence[int]:
    return numbers[bisect_left(numbers, start) : bisect_left(numbers, end)]


def _batch_rows(
    batch: pa.RecordBatch, names: dict[str, str], start: int, numbers: Sequence[int]
) -> Iterator[RawRow]:
    texts = {key: _texts(batch[name]) for key, name in names.items() if key in TEXT_COLUMNS}
    images = {key: _image_cells(batch[name]) for key, name in names.items() if key not in texts}
    for number in numbers:
        yield RawRow(number, _present(texts, number - start), _present(images, number - start))


def _present(columns: dict[str, list[Any]], index: int) -> dict[str, Any]:
    return {key: cells[index] for key, cells in columns.items() if cells[index] is not None}


def _value_type(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        return _value_type(kind.storage_type)
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _values(column: pa.Array) -> pa.Array:
    if isinstance(column, pa.ExtensionArray):
        return _values(column.storage)
    return column.dictionary_decode() if isinstance(column, pa.DictionaryArray) else column


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _is_bytes(kind: pa.DataType) -> bool:
    varying = kind in (pa.binary(), pa.large_binary(), pa.binary_view())
    return varying or pa.types.is_fixed_size_binary(kind)


def _check_type(key: str, name: str, kind: pa.DataType) -> None:
    if not pa.types.is_nested(kind):
        return
    if key in TEXT_COLUMNS:
        raise Unreadable(
            f"holds {kind} in the column {name!r}, which must be text. Convert it, or name "
            "another column in the setting columns."
        )
    is_cell = pa.types.is_struct(kind) and {"bytes", "path"} & set(kind.names)
    # A column such as `reasoning_image_boxes` is only an extra one with a likely name.
    if not is_cell and re.search(r"_image_\d+$", key):
        raise Unreadable(
            f"holds {kind} in the column {name!r}. Give each image a column of its own, as "
            "struct<bytes, path>, binary, or a path."
        )


def _texts(column: pa.Array) -> list[str | None]:
    """Bytes that are not UTF-8 become lone surrogates, which validation rejects."""
    column = _values(column)
    if _is_text(column.type):
        column = column.cast(pa.large_binary())
    if _is_bytes(column.type):
        cells = column.to_pylist()
        return [None if cell is None else cell.decode(errors="surrogateescape") for cell in cells]
    texts = column.cast(pa.string()).to_pylist()
    exact = pa.types.is_decimal(column.type)
    if exact or pa.types.is_floating(column.type):
        return [None if text in (None, "nan") else _number(text, exact) for text in texts]
    return list(texts)


def _number(text: str, exact: bool) -> str:
    """Arrow gives the right digits, but with exponents and padding that nobody would type."""
    number = Decimal(text)
    if not number:
        return "0"
    if not exact and number.adjusted() not in _PLAIN_EXPONENTS:
        return text
    digits = f"{number:f}"
    return digits.rstrip("0").removesuffix(".") if "." in digits else digits


def _image_cells(column: pa.Array) -> list[Any]:
    column = _values(column)
    if _is_bytes(column.type):
        return column.to_pylist()
    if _is_text(column.type):
        return _texts(column)
    if pa.types.is_struct(column.type):
        parts = dict(zip(column.type.names, column.flatten(), strict=True))
        nothing = pa.nulls(len(column))
        data, paths = (_image_cells(parts.get(part, nothing)) for part in ("bytes", "path"))
        return [path if cell is None else cell for cell, path in zip(data, paths, strict=True)]
    fault = Unusable("missing_image", f"the column holds {column.type}, not bytes or a path")
    return [None if null else fault for null in column.is_null(nan_is_null=True).to_pylist()]


def _may_name_files(
    table: pq.ParquetFile, group: int, name: str, kind: pa.DataType, trust_footer: bool
) -> bool:
    """Whether a cell of the column in that row group may be a path with no bytes."""
    if not pa.types.is_struct(kind) or "path" not in kind.names:
        return _is_text(kind)
    if trust_footer:
        named, embedded = (_filled(table, group, f"{name}.{part}") for part in ("path", "bytes"))
        if named is not None and embedded is not None:
            return named > embedded
    cells = table.read_row_group(group, [f"{name}.path"], use_threads=False)
    return cells.flatten().column(0).null_count < len(cells)


def _filled(table: pq.ParquetFile, group: int, leaf: str) -> int | None:
    """How many values are not null, if the footer says."""
    footer = table.metadata.row_group(group)
    for index in range(footer.num_columns):
        if table.schema.column(index).path == leaf:
            statistics = footer.column(index).statistics
            if statistics is not None and statistics.has_null_count:
                return footer.num_rows - statistics.null_count
    return None
