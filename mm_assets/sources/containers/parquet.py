"""Parquet, read a few rows at a time whatever its row groups."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mm_assets.errors import RowRejected
from mm_assets.sources.containers.arrow import batch_records, naming_damage, types_of
from mm_assets.sources.containers.base import (
    MOST_VALUES,
    Container,
    Fields,
    Mark,
    Record,
    between,
)
from mm_assets.sources.containers.features import meanings

_BATCH_ROWS = 32
_BATCH_BYTES = 8 * 2**20
_WORST_BATCH_BYTES = 64 * 2**20
_BUFFER_BYTES = 2**18
_NARROW_VALUES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}
_LEVEL_BYTES = 4
_MOST_DECODED_BYTES = 400_000_000
"""Of one row. Arrow takes about twice that while its buffers grow."""


class Parquet(Container):
    def __init__(self, file: Any) -> None:
        super().__init__(file)
        with naming_damage("Parquet"):
            # Left to its defaults, Arrow reads a whole row group before it gives the first row.
            self._table = pq.ParquetFile(
                file.raw,
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )

    def schema(self) -> Fields:
        return types_of(self._table.schema_arrow)

    def records(
        self, wanted: Sequence[int] | None, mark: Mark | None, skipped: Collection[str]
    ) -> Iterator[Record]:
        table = self._table
        names = [name for name in table.schema_arrow.names if name not in skipped]
        wanted = range(table.metadata.num_rows) if wanted is None else wanted
        end, features = 0, meanings(table.schema_arrow)
        with naming_damage("Parquet"):
            for group in range(table.num_row_groups):
                footer = table.metadata.row_group(group)
                start, end = end, end + footer.num_rows
                if not (in_group := between(wanted, start, end)):
                    continue
                if excess := _too_many_values(footer):
                    for n in in_group:
                        yield Record(n, fault=RowRejected("row_too_large", f"row {n} {excess}"))
                    continue
                size = _batch_rows(footer)
                for batch in table.iter_batches(size, [group], names, use_threads=False):
                    yield from batch_records(batch, features, start, in_group)
                    start += len(batch)
                    if start > in_group[-1]:
                        break
                else:
                    raise pa.ArrowInvalid(f"row group {group} has fewer rows than the footer says")

    def count_if_no_paths(self, fields: Collection[str], trust_footer: bool) -> int | None:
        """`trust_footer` takes as many embedded pictures as paths to mean that no path is used."""
        table, prefixes = self._table, tuple(f"{name}." for name in fields)
        leaves = {
            leaf.path: number
            for number, leaf in enumerate(table.schema)
            if f"{leaf.path}.".startswith(prefixes)
        }
        for group in map(table.metadata.row_group, range(table.num_row_groups)):
            filled = {path: _filled(group.column(number)) for path, number in leaves.items()}
            for path, number in leaves.items():
                twin = path.removesuffix("path") + "bytes"
                embedded = filled.get(twin, 0) if trust_footer else 0
                if table.schema.column(number).logical_type.type != "NONE" and (
                    filled[path] > embedded
                ):
                    return None
        return table.metadata.num_rows


def _batch_rows(footer: pq.RowGroupMetaData) -> int:
    average = _BATCH_BYTES * footer.num_rows // max(footer.total_byte_size, 1)
    # A column's bytes may all be one value that each row repeats through a dictionary.
    columns = map(footer.column, range(footer.num_columns))
    largest = max(max(c.total_uncompressed_size, _decoded_bytes(c)) for c in columns)
    return max(1, min(_BATCH_ROWS, average, _WORST_BATCH_BYTES // max(largest, 1)))


def _too_many_values(footer: pq.RowGroupMetaData) -> str | None:
    """No row can be passed over undecoded, so one that would exhaust memory costs its group."""
    columns = list(map(footer.column, range(footer.num_columns)))
    values, size = sum(c.num_values for c in columns), sum(map(_decoded_bytes, columns))
    if values <= MOST_VALUES * footer.num_rows or size <= _MOST_DECODED_BYTES:
        return None
    return (
        f"is in a row group with {values:,} values, over {MOST_VALUES:,} for each of its rows; "
        "remove the large field"
    )


def _decoded_bytes(column: pq.ColumnChunkMetaData) -> int:
    return column.num_values * (_LEVEL_BYTES + _NARROW_VALUES.get(column.physical_type, 8))


def _filled(column: pq.ColumnChunkMetaData) -> int:
    """At most this many values are not null."""
    known = column.statistics is not None and column.statistics.has_null_count
    return column.num_values - (column.statistics.null_count if known else 0)
