"""A fixed part of a source, and shards made from it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from mm_assets.io.digests import Memo
from mm_assets.settings import Settings
from mm_assets.sources.source import Source
from mm_assets.sources.validation import ValidRow, validate_rows

Item = TypeVar("Item")

_MOST_SHARDS = 16
_ROWS_OF_A_SHARD = 64
_IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


@dataclass(frozen=True)
class Row:
    valid: ValidRow
    texts: tuple[str, ...]
    """Question, trace and answer."""
    files: tuple[bytes, ...]
    """The bytes of the conversation's images."""


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """The middle one of each of `count` equal runs."""
    count = min(count, len(items))
    return [items[(2 * run + 1) * len(items) // (2 * count)] for run in range(count)]


def read_rows(settings: Settings, count: int) -> list[Row]:
    """Accepted rows, evenly spread over the source. Of a large source only a part is read."""
    source = Source(settings, Memo(None))
    rows = []
    for shard in spread(source.shards(), _MOST_SHARDS):
        facts = source.inspect(shard.path)
        overlay = source.overlay_for(facts)
        judged = islice(
            validate_rows(source.rows(facts, overlay), facts, settings), _ROWS_OF_A_SHARD
        )
        valid = {row.row: row for row in judged if isinstance(row, ValidRow)}
        for row in source.rows(facts, overlay, only=valid.keys()):
            images = valid[row.number].conversation.media
            texts = tuple(row.layout.shown(row.record).values())
            rows.append(
                Row(valid[row.number], texts, tuple(row.image_bytes(i.key) for i in images))
            )
    return spread(rows, count)


def distinct_copies(rows: Sequence[Row], count: int) -> list[Row]:
    """`count` rows that share no image file: decoders ignore the bytes that are added."""
    return [
        replace(row, files=tuple(data + b"%d" % number for data in row.files))
        for number, row in zip(range(count), cycle(rows))
    ]


def write_source(rows: Sequence[Row], folder: Path, group_rows: int = 50) -> Path:
    """Writes a source of one shard, which needs no overlay, and returns the shard."""
    keys = sorted({image.key for row in rows for image in row.valid.conversation.media})
    texts = ["Question", "Text Reasoning Trace", "Final Answer"]
    schema = pa.schema([(name, pa.string()) for name in texts] + [(key, _IMAGE) for key in keys])

    def cells(row: Row) -> Iterator[tuple[str, object]]:
        yield from zip(texts, row.texts, strict=True)
        for image, data in zip(row.valid.conversation.media, row.files, strict=True):
            yield image.key, {"bytes": data}

    shard = folder / "benchmark" / "train.parquet"
    shard.parent.mkdir(parents=True)
    with pq.ParquetWriter(shard, schema) as writer:
        for start in range(0, len(rows), group_rows):
            group = [dict(cells(row)) for row in rows[start : start + group_rows]]
            writer.write_table(pa.Table.from_pylist(group, schema))
    return shard
