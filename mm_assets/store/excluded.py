"""A store's exclusions, and the tables and columns in which excluded rows are looked for."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from mm_assets.store.exclusions import Exclusion, Exclusions
from mm_assets.store.formats.tables import stream_rows, stream_tables
from mm_assets.store.records import FileRef
from mm_assets.store.releases import readable_provenances
from mm_assets.store.store import Store
from mm_assets.store.upgrade.row_ids import FORMAT_1_FIELDS

_LEAVES = [f"media.list.element.{name}" for name in ("sha256", "pixels_sha256")]
ID_COLUMNS = ["row", "content_id", "fields_id", "pixels_id", *FORMAT_1_FIELDS, *_LEAVES]
"""The short columns that an exclusion knows a row by, in a table of rows of any format."""
REJECT_SIGNS = pa.schema(
    {"row": pa.int64(), "signs": pa.list_(pa.string()), "lost": pa.bool_()},
    metadata={"mm_assets_format": "2"},
)
"""For each row that validation rejects, the digests that an exclusion of it could have."""


def read_exclusions(store: Store) -> Exclusions:
    """Refuses a ledger that lacks an entry which a release names."""
    named = [file for one in readable_provenances(store) for file in one.exclusions]
    return Exclusions(store.files, named)


def rows_of(store: Store, files: Mapping[str, FileRef], table: str) -> Iterable[dict[str, Any]]:
    """For the tables that only some partitions have, such as `purged`."""
    return stream_rows(store, files[table]) if table in files else ()


def frame_lists(store: Store, rows: FileRef) -> Iterator[tuple[int, str, list[str]]]:
    """The row, the digest and the `frame_ids` of each clip that is a list of frames."""
    for table in stream_tables(store, rows, ["row", "frame_ids"]):
        for row in table.drop_null().to_pylist() if "frame_ids" in table.column_names else ():
            for clip, *frames in map(str.split, row["frame_ids"].splitlines()):
                yield row["row"], clip, frames


def excluded_rejects(
    store: Store, signs: FileRef, excluded: Mapping[str, Exclusion]
) -> dict[int, str]:
    """The digest that each is excluded by, from a table of `REJECT_SIGNS`."""
    rows = stream_rows(store, signs)
    return {
        r["row"]: excluded[sign].digest for r in rows for sign in r["signs"] if sign in excluded
    }
