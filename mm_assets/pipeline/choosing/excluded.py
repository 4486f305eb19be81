"""Which stored rows hold excluded content."""

from collections.abc import Mapping
from typing import Any

import pyarrow.compute as pc

from mm_assets.conversation import fields_id
from mm_assets.store.exclusions import Exclusion
from mm_assets.store.formats.tables import read_table, stream_rows
from mm_assets.store.records import FileRef
from mm_assets.store.store import Store

_FIRST_FIELDS = ("question", "trace", "answer")
_LEAVES = [f"images.list.element.{name}" for name in ("sha256", "pixels_sha256")]
ID_COLUMNS = ["row", "content_id", "fields_id", "pixels_id", *_FIRST_FIELDS, *_LEAVES]
"""What `exclusion_of` needs of a table of rows, in either format."""


def fields_id_of(row: Mapping[str, Any]) -> str:
    pictures = (image["sha256"] for image in row["images"])
    return row.get("fields_id") or fields_id({name: row[name] for name in _FIRST_FIELDS}, pictures)


def exclusion_of(row: Mapping[str, Any], excluded: Mapping[str, Exclusion]) -> Exclusion | None:
    pictures = (image[name] for image in row["images"] for name in ("sha256", "pixels_sha256"))
    digests = (*pictures, row.get("content_id", ""), row.get("pixels_id", ""), fields_id_of(row))
    return next((excluded[digest] for digest in digests if digest in excluded), None)


def excluded_rows(store: Store, rows: FileRef, excluded: Mapping[str, Exclusion]) -> dict[int, str]:
    """The digest that each is excluded by."""
    table = read_table(store, rows, [name for name in ID_COLUMNS if name not in _FIRST_FIELDS])
    if "fields_id" in table.column_names:  # Most partitions have none, and columns show that fast.
        columns = [table[name] for name in ("content_id", "fields_id", "pixels_id")]
        columns += pc.list_flatten(table["images"]).flatten()
        if all(excluded.keys().isdisjoint(column.to_numpy()) for column in columns):
            return {}
    found = ((row, exclusion_of(row, excluded)) for row in stream_rows(store, rows, ID_COLUMNS))
    return {row["row"]: one.digest for row, one in found if one}


def purged_row(ids: Mapping[str, Any], shard: str, exclusion: Exclusion) -> dict[str, Any]:
    """All that stays of it."""
    place = {"sample_id": ids["sample_id"], "shard": shard, "row": ids["row"]}
    return place | {"reason": "excluded", "detail": exclusion.digest}
