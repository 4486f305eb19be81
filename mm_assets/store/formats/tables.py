"""The store's Parquet tables: their schemas, and streaming them in and out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mm_assets.store.records import FileRef
from mm_assets.store.store import Store
from mm_assets.store.upgrade.tables import stored_columns, upgrade_table

SPLITS = ("train", "validation", "test")
NO_SPLIT, TRAIN = -1, 0
"""Among codes, which are places in `SPLITS`."""

_BATCH_ROWS = 256
_GROUP_ROWS = {b"1": 256, b"2": 2048, b"3": 2048}
"""By a table's format. Small groups are slow, but a released table must keep its bytes."""
_BATCH_CHARACTERS = 2**22
_TEXT, _COUNT, _NUMBER, _TEXTS = pa.string(), pa.int64(), pa.float64(), pa.list_(pa.string())


def _schema(format: int = 1, **columns: pa.DataType) -> pa.Schema:
    """`format` is that of the table's last change, so an upgrade keeps the others' bytes."""
    return pa.schema(columns.items(), metadata={"mm_assets_format": str(format)})


IDS = {
    "sample_id": _TEXT,
    "row": _COUNT,
    "content_id": _TEXT,
    # What is counted and ordered for splits, under either `split_unit`.
    "group_id": _TEXT,
    "images_group_id": _TEXT,
    # The same two by content alone, which is what a placement follows.
    "prompt_id": _TEXT,
    "images_prompt_id": _TEXT,
}
_DIGESTS = {*IDS, "fields_id", "pixels_id", "content_key"}
_MEDIA = pa.struct(
    _schema(
        key=_TEXT,
        kind=_TEXT,
        start=_NUMBER,
        end=_NUMBER,
        sha256=_TEXT,
        width=_COUNT,
        height=_COUNT,
        frames=_COUNT,
        fps=_NUMBER,
        pixels_sha256=_TEXT,
        sketch=_TEXT,
        generated=pa.bool_(),
    )
)
ROWS = _schema(
    3,
    **IDS,
    fields_id=_TEXT,  # what an exclusion knows the row by, then any ids that 0.2 may have given it
    pixels_id=_TEXT,
    conversation=_TEXT,
    media=pa.list_(_MEDIA),
    frame_ids=_TEXT,  # apart from `media`, since it is long and few readers need it
    question_sketch=pa.list_(pa.uint32()),
)
REJECTS = _schema(sample_id=_TEXT, shard=_TEXT, row=_COUNT, reason=_TEXT, detail=_TEXT)
SAMPLES = _schema(
    3,
    **IDS,
    content_key=_TEXT,  # covers ids, labels and feature keys: all that a model sees
    sequence_length=_COUNT,
    supervised_tokens=_COUNT,
    generated_images=_COUNT,
    videos=_COUNT,
    video_seconds=_NUMBER,
    visual_positions=_COUNT,
    selected_cap=_COUNT,
    trace_problem_image_columns=_TEXTS,
    media_names=_TEXTS,
    feature_keys=_TEXTS,
    metadata=_TEXT,  # JSON, since a field's type may differ from row to row
)
REQUESTS = _schema(
    3,
    key=_TEXT,
    kind=_TEXT,
    input_digest=_TEXT,
    parameters=_TEXT,  # JSON, since each kind has its own
    grid=pa.list_(_COUNT),
    positions=_COUNT,
)
MANIFEST = _schema(
    3,
    sample_id=_TEXT,
    split=_TEXT,
    group_id=_TEXT,
    split_score=_NUMBER,
    config=_TEXT,
    shard=_TEXT,
    row=_COUNT,
    cache_shard=_COUNT,
    cache_index=_COUNT,
    sequence_length=_COUNT,
    images=_COUNT,
    generated_images=_COUNT,
    videos=_COUNT,
    video_seconds=_NUMBER,
    visual_positions=_COUNT,
    selected_cap=_COUNT,
    trace_problem_image_columns=_TEXTS,
    content_id=_TEXT,
    dataset=_TEXT,
    metadata=_TEXT,
)
OVERLAPS = _schema(
    2,
    row=_COUNT,
    image=_TEXT,  # null where the questions match
    eval_set=_COUNT,
    eval_shard=_TEXT,
    eval_row=_COUNT,
    eval_image=_TEXT,
)
PLACEMENTS = _schema(unit=_TEXT, split=_TEXT)
TABLES = {
    "rows": ROWS,
    "samples": SAMPLES,
    "requests": REQUESTS,
    "manifest": MANIFEST,
    "overlaps": OVERLAPS,
    **dict.fromkeys(("row_rejects", "token_rejects", "rejects", "purged", "left_out"), REJECTS),
}


class TableWriter(ExitStack):
    """Takes rows one at a time, and holds only a small batch of them."""

    def __init__(self, store: Store, stage: str, schema: pa.Schema) -> None:
        super().__init__()
        self._store, self._stage, self._schema = store, stage, schema
        self._pending: list[Mapping[str, Any]] = []
        self.rows = self._characters = 0
        self._group_rows = _GROUP_ROWS[written_in := schema.metadata[b"mm_assets_format"]]
        digests = _DIGESTS if written_in == b"3" else ()
        self._long = [f.name for f in schema if f.type == _TEXT and f.name not in digests]
        # A dictionary of values that never repeat only costs time, as do their least and greatest.
        self._options = dict.fromkeys(("use_dictionary", "write_statistics"), written_in != b"3")

    def __enter__(self) -> Self:
        self._draft = self.enter_context(self._store.temporary())
        writer = pq.ParquetWriter(self._draft, self._schema, compression="zstd", **self._options)
        self._writer = self.enter_context(writer)
        return self

    def add(self, row: Mapping[str, Any]) -> None:
        self._pending.append(row)
        self.rows += 1
        for name in self._long:
            self._characters += len(row.get(name) or "")
        if len(self._pending) == self._group_rows or self._characters > _BATCH_CHARACTERS:
            self._flush()

    def add_table(self, table: pa.Table) -> None:
        self._flush()
        self._writer.write_table(table)
        self.rows += table.num_rows

    def keep(self) -> FileRef:
        self._flush()
        self._writer.close()
        return self._store.keep(self._stage, self._draft, ".parquet")

    def _flush(self) -> None:
        if self._pending:
            self._writer.write_table(pa.Table.from_pylist(self._pending, self._schema))
            self._pending, self._characters = [], 0


def tally(column: pa.Array | pa.ChunkedArray) -> dict[str, int]:
    """How often each value occurs, the commonest first."""
    counts = {one["values"]: one["counts"] for one in column.value_counts().to_pylist()}
    return dict(sorted(counts.items(), key=lambda item: -item[1]))


def image_counts(samples: pa.Table) -> pa.ChunkedArray:
    """From `feature_keys` and `videos`, since a clip has a key too."""
    return pc.subtract(pc.list_value_length(samples["feature_keys"]), samples["videos"])


def split_codes(names: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return pc.index_in(names, pa.array(SPLITS)).fill_null(NO_SPLIT).to_numpy().astype(np.int8)


def split_names(codes: np.ndarray) -> pa.Array:
    return pa.array(SPLITS).take(pa.array(codes, mask=codes == NO_SPLIT))


def table_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table.combine_chunks(), sink, compression="zstd")
    return bytes(sink.getvalue())


def table_from_bytes(data: bytes, columns: Sequence[str] | None = None) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(data)).read(columns, use_threads=False)


def keep_table(store: Store, stage: str, table: pa.Table) -> FileRef:
    with store.temporary() as temporary:
        temporary.write_bytes(table_bytes(table))
        return store.keep(stage, temporary, ".parquet")


def read_table(store: Store, file: FileRef, columns: Sequence[str] | None = None) -> pa.Table:
    """Checked against its digest."""
    # Arrow keeps what it has freed, so each step of a build would add to the last one's memory.
    pa.default_memory_pool().release_unused()
    with pq.ParquetFile(store.checked(file)) as table:
        schema = table.schema_arrow
        stored = table.read(stored_columns(schema, columns), use_threads=False)
        return upgrade_table(schema, stored, columns)


def stream_tables(
    store: Store, file: FileRef, columns: Sequence[str] | None = None
) -> Iterator[pa.Table]:
    """Checked against its digest, and read a row group at a time."""
    with pq.ParquetFile(store.checked(file)) as table:
        schema = table.schema_arrow
        stored = stored_columns(schema, columns)
        for group in range(table.num_row_groups):
            rows = table.read_row_group(group, stored, use_threads=False)
            yield upgrade_table(schema, rows, columns)


def in_pieces(tables: Iterable[pa.Table], sizes: Iterable[int]) -> Iterator[pa.Table]:
    """The same rows, cut to these sizes. There is at least one table."""
    rest = iter(tables)
    held = next(rest)
    for size in sizes:
        while held.num_rows < size and (more := next(rest, None)) is not None:
            held = pa.concat_tables([held, more])
        yield held[:size]
        held = held[size:]


def stream_rows(
    store: Store, file: FileRef, columns: Sequence[str] | None = None
) -> Iterator[dict[str, Any]]:
    """Checked against its digest."""
    for table in stream_tables(store, file, columns):
        for batch in table.to_batches(_BATCH_ROWS):
            yield from batch.to_pylist()
