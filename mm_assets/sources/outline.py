"""One pass over a shard: its fields, where to start reading, and where it is cut into partitions.

A cut falls after a row whose own hash says so. An edit, even one that adds or removes rows, thus
leaves the other partitions with the rows, and so the pictures, that they had.
"""

import heapq
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import count, islice
from typing import Any

from mm_assets.conversation import Stretch
from mm_assets.errors import working_on
from mm_assets.sources.containers.base import (
    GZIP_DAMAGE,
    Container,
    Fields,
    Mark,
    Piece,
    Record,
    Unreadable,
    type_name,
)
from mm_assets.sources.layouts import Layouts
from mm_assets.sources.layouts.base import Layout
from mm_assets.sources.pictures.roots import may_open
from mm_assets.wording import printable

PARTITION_BYTES = 2**27
_FEWEST_LOOKED_AT, _MOST_LOOKED_AT = 100, 1000
_PATHS_SAMPLED, _ROWS_SURVEYED = 64, 8192


@dataclass(frozen=True)
class Outline:
    columns: dict[str, str]
    ranges: list[Any]
    """The first row, the number of rows and their digest, for each partition."""
    marks: list[Mark] = field(default_factory=list)
    some_paths: list[str] = field(default_factory=list)
    """Enough of its picture paths to find their root by."""
    embeds: bool = False
    """Whether a row holds a picture's bytes."""


@dataclass
class Survey:
    """What an outline needs of some rows that follow one another."""

    rows: int = 0
    columns: dict[str, str] = field(default_factory=dict)
    marks: list[Mark] = field(default_factory=list)
    paths: set[str] = field(default_factory=set)
    embeds: bool = False
    digests: list[bytes] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    """Each row's digest and size, unless the shard stays whole."""


@dataclass(frozen=True)
class Head:
    """What a file's footer or its first rows tell."""

    columns: dict[str, str] | None = None
    """Of as many rows as it takes to tell the layout. None for a file with no rows."""
    rows: int | None = None
    """Their number, for a shard that need not be read through."""
    fault: str | None = None
    """What is wrong with the file, worded to follow its name."""
    damaged: bool = False


def read_head(
    container: Container, name: str, layouts: Layouts, *, patient: bool, trust_footer: bool
) -> Head:
    if (schema := container.schema()) is not None:
        fitting = layouts.fitting(schema)
        # Only the outline sees a name that the schema has twice.
        if len(fitting) != 1 or schema.names or not _stays_whole(schema, fitting[0]):
            return Head(dict(schema))
        pictures = fitting[0].picture_fields(tuple(schema))
        return Head(dict(schema), container.count_if_no_paths(pictures, trust_footer))
    columns: dict[str, str] = {}
    first = None
    try:
        for record in _every_record(container, name, []):
            first = first or record
            _add_types(columns, record)
            fits = record.number >= _FEWEST_LOOKED_AT and layouts.fitting(columns)
            if fits and not layouts.lack_replies(columns):  # A later row may have a reply.
                break
            if record.number >= _MOST_LOOKED_AT and not patient:
                break
    except (Unreadable, UnicodeError, *GZIP_DAMAGE):
        # A shard that is damaged further on must fail, and not pass for a stray file.
        if not layouts.fitting(columns):
            raise
    if first and first.fault and not columns:
        cause = first.fault.detail.rstrip(".")
        raise Unreadable(f"has no row that can be read: {cause}. {container.shape}")
    return Head(columns if first else None)


def surveys(
    container: Container, name: str, layout: Layout, piece: Piece | None = None
) -> Iterator[Survey]:
    """Of all rows, some at a time, or of those of one of the container's `pieces`."""
    schema = container.schema()
    whole = container.stays_whole or _stays_whole(schema or {}, layout)
    records = _every_record(container, name, _unread_columns(schema or {}, layout), piece)
    while True:
        found = Survey()
        for record in islice(records, _ROWS_SURVEYED):
            found.rows += 1
            if record.mark:
                found.marks.append(record.mark)
            if schema is None:
                _add_types(found.columns, record)
            with working_on(f"{name}, row {record.number}"):
                spelled = "" if whole else repr([record.fields, record.fault, record.members])
                if whole or layout.may_show_pictures(record, spelled):
                    for content in layout.picture_contents(record):
                        found.embeds = found.embeds or isinstance(content, bytes | Stretch)
                        found.paths.update([str(content)] if may_open(content) else [])
                if not whole:
                    found.digests.append(sha256(data := spelled.encode(errors="replace")).digest())
                    found.sizes.append(len(data))
        if not found.rows:
            return
        found.paths = set(_sampled(found.paths))
        yield found


class Cutter:
    """Is told of each row in turn."""

    def __init__(self, mean_rows: int) -> None:
        self._least, self._filled = 1 / mean_rows, 0.0

    def cuts_after(self, digest: bytes, size: int) -> bool:
        filled = self._filled + (share := max(self._least, size / PARTITION_BYTES))
        # None in the first half and one in each further half, so the mean is one whole.
        cuts = filled >= 0.5 and (filled >= 4 or int.from_bytes(digest[:8]) / 2**64 < 2 * share)
        self._filled = 0.0 if cuts else filled
        return cuts


def make_outline(schema: Fields | None, surveyed: Iterable[Survey], layout: Layout) -> Outline:
    columns: dict[str, str] = schema or {}
    ranges: list[Any] = []
    marks, paths, embeds = [], list[str](), False
    first, rows, digest, cutter = 0, 0, sha256(), Cutter(layout.settings.partition_rows)
    for some in surveyed:
        marks += some.marks
        paths, embeds = _sampled({*paths, *some.paths}), embeds or some.embeds
        columns |= {n: k for n, k in some.columns.items() if columns.get(n, "null") == "null"}
        for end, row_digest, size in zip(count(rows + 1), some.digests, some.sizes, strict=False):
            digest.update(row_digest)
            if cutter.cuts_after(row_digest, size):
                ranges.append([first, end - first, digest.hexdigest()])
                first, digest = end, sha256()
        rows += some.rows
    if rows > first or not ranges:
        ranges.append([first, rows - first, digest.hexdigest()])
    layout.check(columns, in_every_row=schema is not None)
    return Outline(dict(columns), ranges, marks, paths, embeds)


def _unread_columns(columns: dict[str, str], layout: Layout) -> list[str]:
    """Bytes that the layout has no use for, unless they may be the pictures that it lacks."""
    names = tuple(columns)
    pictures = layout.picture_fields(names)
    has_pictures = len(pictures) + len(layout.unused(names)) != len(names)
    return [n for n in layout.unused(names) if has_pictures and "binary" in columns[n]]


def paths_of(records: Iterable[Record], layout: Layout) -> list[str]:
    contents = (content for record in records for content in layout.picture_contents(record))
    return sorted({str(content) for content in contents if may_open(content)})


def _stays_whole(columns: dict[str, str], layout: Layout) -> bool:
    """Parquet with embedded pictures comes in shards already, and reading it through is dear."""
    pictures = layout.picture_fields(tuple(columns))
    return layout.stays_whole or any("binary" in columns[name] for name in pictures)


def _every_record(
    container: Container, name: str, skipped: list[str], piece: Piece | None = None
) -> Iterator[Record]:
    mark, rows = piece or (None, None)
    records = container.records(None, mark, skipped)
    for number in islice(count(mark[0] if mark else 0), rows):
        with working_on(f"{name}, row {number}"):
            record = next(records, None)
        if record is None:
            return
        yield record


def _add_types(columns: dict[str, str], record: Record) -> None:
    for name, value in record.fields.items():
        if columns.get(name, "null") == "null" == columns.get(name := printable(name), "null"):
            columns[name] = type_name(value)


def _sampled(paths: set[str]) -> list[str]:
    return heapq.nsmallest(_PATHS_SAMPLED, paths, key=lambda p: (zlib.crc32(p.encode()), p))
