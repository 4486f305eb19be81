"""The Parquet of a stored shard. Each row is JSON, so rows may differ in their keys and types."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from hashlib import sha256
from operator import getitem
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from mm_assets.errors import RowRejected
from mm_assets.sources.containers.base import BLANKED, ClassName, Fields, Mark, Record
from mm_assets.sources.containers.json_text import parse_object
from mm_assets.sources.containers.parquet import Parquet

_SCHEMA = pa.schema(
    {
        "digest": pa.string(),
        "fields": pa.string(),
        "places": pa.string(),
        "files": pa.list_(pa.binary()),
    }
)
_COLUMNS = b"mm_assets_columns"
_GROUP_ROWS, _GROUP_BYTES = 1024, 2**22


@dataclass(frozen=True)
class PackedRow:
    """A purged row has nothing but its digest."""

    digest: str
    fields: str | None = None
    """JSON, with null in place of each file."""
    places: str | None = None
    """JSON: the keys that lead to each file; and to each class's name, with that class's number."""
    files: Sequence[bytes] | None = None

    @classmethod
    def of(cls, fields: str, places: str, files: Sequence[bytes]) -> Self:
        parts = [fields, places, *(sha256(file).hexdigest() for file in files)]
        return cls(sha256("\n".join(parts).encode()).hexdigest(), fields, places, files)

    @property
    def size(self) -> int:
        return len(self.fields or "") + sum(map(len, self.files or ()))


def write_shard(path: Path, rows: Iterable[PackedRow], columns: dict[str, str]) -> str:
    """Returns the digest of the rows. `columns` is read once all of them have been written."""
    digest, group, size = sha256(), list[dict[str, Any]](), 0
    with pq.ParquetWriter(
        path,
        _SCHEMA,
        compression={"digest": "zstd", "fields": "zstd", "places": "zstd"},
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
        store_schema=False,
    ) as writer:
        for row in rows:
            digest.update(row.digest.encode())
            group.append(vars(row))
            size += row.size
            if len(group) >= _GROUP_ROWS or size >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_pylist(group, _SCHEMA))
                group, size = [], 0
        if group:
            writer.write_table(pa.Table.from_pylist(group, _SCHEMA))
        writer.add_key_value_metadata({_COLUMNS: json.dumps(columns)})
    return digest.hexdigest()


def first_digest(path: Path) -> str:
    return pq.read_table(path, columns=["digest"])["digest"][0].as_py()


def unblanked(path: Path, numbers: Collection[int]) -> dict[int, str]:
    """The digest of each of these rows that the shard still holds."""
    rows = pq.read_table(path, columns=["digest", "places"]).take(list(numbers)).to_pylist()
    return {n: row["digest"] for n, row in zip(numbers, rows, strict=True) if row["places"]}


def write_blanked(path: Path, old: Path, digests: Collection[str]) -> None:
    """The very bytes that `write_shard` would have written, had these rows been purged."""
    write_changed(path, old, lambda row: PackedRow(row.digest) if row.digest in digests else row)


def write_changed(path: Path, old: Path, change: Callable[[PackedRow], PackedRow]) -> None:
    with pq.ParquetFile(old) as file:
        write_shard(path, map(change, read_shard(old)), _columns(file))


def read_shard(path: Path) -> Iterator[PackedRow]:
    with pq.ParquetFile(path) as file:
        for number in range(file.num_row_groups):
            yield from (PackedRow(**row) for row in file.read_row_group(number).to_pylist())


def _columns(file: pq.ParquetFile) -> dict[str, str]:
    return json.loads(file.metadata.metadata[_COLUMNS])


class StoredShard(Parquet):
    stays_whole = True

    def schema(self) -> Fields:
        return Fields(list(_columns(self._table).items()))

    def records(
        self, wanted: Sequence[int] | None, mark: Mark | None, skipped: Collection[str]
    ) -> Iterator[Record]:
        for record in super().records(wanted, mark, ()):
            if not record.fault:
                record.digest = record.fields["digest"]
                try:
                    record.fields = _unpacked(record.fields)
                except RowRejected as fault:
                    record.reject(fault)
            yield record

    def count_if_no_paths(self, fields: Collection[str], trust_footer: bool) -> int | None:
        return None


def _unpacked(row: Any) -> Fields:
    if row["fields"] is None:
        raise RowRejected(BLANKED, "has been purged")
    fields, (of_files, of_classes) = parse_object(row["fields"]), json.loads(row["places"])
    for (*way, last), file in zip(of_files, row["files"], strict=True):
        reduce(getitem, way, fields)[last] = file
    for (*way, last), number in of_classes:
        holder: Any = reduce(getitem, way, fields)
        holder[last] = ClassName(holder[last], number)
    return fields
