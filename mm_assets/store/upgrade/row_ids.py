"""How an exclusion knows a row that an earlier version stored, or excluded."""

from collections.abc import Container, Iterable, Mapping
from typing import Any

from mm_assets.conversation import fields_id

FORMAT_1_FIELDS = ("question", "trace", "answer")
FORMER = "former "
"""Marks a digest that counts only for a row with no other `fields_id`.

Rows that are told apart today may share an earlier digest, which so binds no two of them.
"""


def is_format_1(columns: Container[str]) -> bool:
    """Of a table of rows, or a row. It holds no conversation, so it cannot be written again."""
    return "fields_id" not in columns


def as_former(digests: Iterable[str]) -> list[str]:
    return [FORMER + digest for digest in digests]


def fields_ids_of(row: Mapping[str, Any]) -> list[str]:
    """Today's, then those of an earlier version. A row of format 1 has only its fields."""
    if stored := row.get("fields_id"):
        return stored.split()
    pictures = (image["sha256"] for image in row["media"])
    return [fields_id({name: row[name] for name in FORMAT_1_FIELDS}, pictures)]


def fields_digests(row: Mapping[str, Any]) -> list[str]:
    """All by which an exclusion of the row's fields may have been recorded."""
    written = fields_ids_of(row)
    return written if written[1:] else [*written, *as_former(written)]
