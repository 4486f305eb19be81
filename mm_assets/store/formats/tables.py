"""The store's Parquet tables: their schemas, and streaming them in and out."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from mm_assets.store.records import FORMAT, FileRef
from mm_assets.store.store import Store

SPLITS = ("train", "validation", "test")

_BATCH_ROWS = 256
_TEXT, _COUNT, _TEXTS = pa.string(), pa.int64(), pa.list_(pa.string())


def _schema(**columns: pa.DataType) -> pa.Schema:
    return pa.schema(columns.items(), metadata={"mm_assets_format": str(FORMAT)})


_IMAGE_FACTS = pa.struct(
    _schema(key=_TEXT, role=_TEXT, sha256=_TEXT, width=_COUNT, height=_COUNT, pixels_sha256=_TEXT)
)
ROWS = _schema(
    sample_id=_TEXT,
    row=_COUNT,
    group_id=_TEXT,
    images_group_id=_TEXT,
    question=_TEXT,
    trace=_TEXT,
    answer=_TEXT,
    images=pa.list_(_IMAGE_FACTS),
    trace_problem_image_columns=_TEXTS,
)
REJECTS = _schema(sample_id=_TEXT, shard=_TEXT, row=_COUNT, reason=_TEXT, detail=_TEXT)
SAMPLES = _schema(
    sample_id=_TEXT,
    row=_COUNT,
    group_id=_TEXT,
    images_group_id=_TEXT,
    content_key=_TEXT,  # covers ids, labels and image keys: all that a model sees
    sequence_length=_COUNT,
    supervised_tokens=_COUNT,
    generated_images=_COUNT,
    visual_positions=_COUNT,
    selected_cap=_COUNT,
    trace_problem_image_columns=_TEXTS,
    image_columns=_TEXTS,
    image_keys=_TEXTS,
)
IMAGES = _schema(
    key=_TEXT,
    sha256=_TEXT,
    steps=pa.list_(pa.struct(_schema(method=_TEXT, width=_COUNT, height=_COUNT, fill=_COUNT))),
    grid=pa.list_(_COUNT),
    positions=_COUNT,
)
MANIFEST = _schema(
    sample_id=_TEXT,
    split=_TEXT,
    group_id=_TEXT,
    split_score=pa.float64(),
    config=_TEXT,
    shard=_TEXT,
    row=_COUNT,
    cache_shard=_COUNT,
    cache_index=_COUNT,
    sequence_length=_COUNT,
    images=_COUNT,
    generated_images=_COUNT,
    visual_positions=_COUNT,
    selected_cap=_COUNT,
    trace_problem_image_columns=_TEXTS,
)
PLACEMENTS = _schema(unit=_TEXT, split=_TEXT)


class TableWriter:
    """Takes rows one at a time, and holds only a small batch of them."""

    def __init__(self, store: Store, stage: str, schema: pa.Schema) -> None:
        self._store, self._stage, self._schema = store, stage, schema
        self._pending: list[Mapping[str, Any]] = []
        self.rows = 0

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._draft = stack.enter_context(self._store.temporary())
            writer = pq.ParquetWriter(self._draft, self._schema, compression="zstd")
            self._writer = stack.enter_context(writer)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def add(self, row: Mapping[str, Any]) -> None:
        self._pending.append(row)
        self.rows += 1
        if len(self._pending) == _BATCH_ROWS:
            self._flush()

    def keep(self) -> FileRef:
        self._flush()
        self._writer.close()
        return self._store.keep(self._stage, self._draft, ".parquet")

    def _flush(self) -> None:
        if self._pending:
            self._writer.write_table(pa.Table.from_pylist(self._pending, self._schema))
            self._pending = []


def table_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table.combine_chunks(), sink, compression="zstd")
    return bytes(sink.getvalue())


def table_from_bytes(data: bytes, columns: Sequence[str] | None = None) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(data)).read(columns, use_threads=False)


def keep_table(store: Store, stage: str, table: pa.Table) -> FileRef:
    with store.temporary() as draft:
        draft.write_bytes(table_bytes(table))
        return store.keep(stage, draft, ".parquet")


def read_table(store: Store, file: FileRef, columns: Sequence[str] | None = None) -> pa.Table:
    """Checked against its digest."""
    return table_from_bytes(store.read_checked(file), columns)


def stream_rows(
    store: Store, file: FileRef, columns: Sequence[str] | None = None
) -> Iterator[dict[str, Any]]:
    """Checked against its digest. Only the compressed bytes are held whole."""
    table = pq.ParquetFile(pa.BufferReader(store.read_checked(file)))
    for batch in table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
        yield from batch.to_pylist()
