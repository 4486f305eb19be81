"""The columns that format 3 renamed when a picture became one kind of media."""

from collections.abc import Sequence

import pyarrow as pa

_RENAMED = {"images": "media", "image_columns": "media_names", "image_keys": "feature_keys"}
_FORMER = {new: old for old, new in _RENAMED.items()}


def upgrade_columns(table: str, columns: Sequence[str]) -> list[str]:
    """As a release describes them. The manifest's `images` is a count, and kept its name."""
    return [_RENAMED.get(n, n) if table in ("rows", "samples") else n for n in columns]


def stored_columns(schema: pa.Schema, columns: Sequence[str] | None) -> list[str] | None:
    """The names under which a file has them. A name may lead into a nested column."""
    if columns is None or _is_current(schema):
        return None if columns is None else list(columns)
    parts = (column.partition(".") for column in columns)
    return [_FORMER.get(name, name) + dot + rest for name, dot, rest in parts]


def upgrade_table(schema: pa.Schema, table: pa.Table) -> pa.Table:
    """`table` is any part of a file that has `schema`."""
    if _is_current(schema):
        return table
    table = table.rename_columns([_RENAMED.get(name, name) for name in table.column_names])
    if "media" not in table.column_names:
        return table
    fields = table["media"].type.value_type
    renamed = pa.struct([f.with_name("sketch") if f.name == "looks" else f for f in fields])
    cells = pa.chunked_array(
        [c.view(pa.list_(renamed)) for c in table["media"].chunks], pa.list_(renamed)
    )
    return table.set_column(table.column_names.index("media"), "media", cells)


def _is_current(schema: pa.Schema) -> bool:
    older = (schema.metadata or {}).get(b"mm_assets_format") in (b"1", b"2")
    return not (older and "images_group_id" in schema.names)
