"""The words of rows: stored for those that passed validation, and in the source for the rest."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.errors import RowRejected
from mm_assets.pipeline.inputs import PartitionState
from mm_assets.report.marking import as_in_json
from mm_assets.report.subject import Subject
from mm_assets.sources.layouts.base import as_json
from mm_assets.sources.rows import Row
from mm_assets.store.formats.tables import read_table, stream_tables
from mm_assets.store.store import Store
from mm_assets.wording import printable

Texts = list[tuple[str, str | None]]
"""Each after its role, or its field's name. None is a field that is missing."""

_UNSAID = ("role", "type")
"""Every string value of a stored conversation is among its words, but for these keys' values."""
_OTHER_KEY = r'(?:[^e]|[^lp]e|[^o]le|[^y]pe|[^r]ole|[^t]ype|[^"]role|[^"]type)":'
"""The end of any key but those. RE2 cannot look behind."""
_METADATA = r'"metadata":\{.*'
"""The metadata comes last. Its numbers are words too, and its keys are the user's own."""
_WITHIN_A_STRING = r'(?:[^"\\]|\\.)*'
_NUMBER = r"[-+.e0-9]*"


def stored_rows(
    store: Store, partition: PartitionState, numbers: Collection[int]
) -> dict[int, dict[str, Any]]:
    """The `texts` and `media` of those that passed validation."""
    table = read_table(store, partition.file("rows"), ["row", "conversation", "media"])
    wanted = table.filter(pc.is_in(table["row"], pa.array(numbers, pa.int64())))
    return {
        one["row"]: {"texts": _texts(json.loads(one["conversation"])), "media": one["media"]}
        for one in wanted.to_pylist()
    }


def _texts(conversation: dict[str, Any]) -> Texts:
    parts = [(message["role"], message) for message in conversation.pop("messages")]
    parts += [("rejected reply", message) for message in conversation.pop("rejected_messages")]
    parts += conversation.items()
    said = ((name, " ".join(_said(part, name == "metadata"))) for name, part in parts)
    return [(name, text) for name, text in said if text]


def _said(value: Any, is_metadata: bool, key: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _said(item, is_metadata, name)
    elif isinstance(value, list):
        for item in value:
            yield from _said(item, is_metadata)
    elif isinstance(value, str) and (is_metadata or key not in _UNSAID):
        yield value
    elif is_metadata and type(value) in (int, float):
        yield json.dumps(value)


def rows_saying(store: Store, partition: PartitionState, sought: str) -> np.ndarray:
    """It searches the JSON as it lies, since parsing a million rows would take far longer."""
    words = (re.escape(as_in_json(printable(word))) for word in sought.split())
    phrase = r"(?:[\s\pZ]|\\[nrtf])+".join(words)
    value = f'"{_WITHIN_A_STRING}(?i:{phrase}){_WITHIN_A_STRING}"'
    pattern = rf"(?:{_OTHER_KEY}|[\[,]|{_METADATA}:){value}"
    if re.fullmatch(_NUMBER, sought):
        pattern += rf"|{_METADATA}[:\[,]{_NUMBER}{phrase}{_NUMBER}"
    pattern = rf"(?:{pattern})[,\]}}]"
    found = [
        table["row"].filter(pc.match_substring_regex(table["conversation"], pattern)).to_numpy()
        for table in stream_tables(store, partition.file("rows"), ["row", "conversation"])
    ]
    return np.concatenate([np.empty(0, np.int64), *found])


def source_fields(
    subject: Subject, partition: PartitionState, numbers: Collection[int]
) -> dict[int, Texts]:
    """What the layout reads or keeps of each row that can be parsed. Raises `MMAssetsError`."""
    return {
        row.number: [(name, spelled(one)) for name, one in _fields(row).items()]
        for row in subject.inputs.source.text_rows(partition.facts, numbers)
        if not row.record.fault
    }


def _fields(row: Row) -> dict[str, Any]:
    fields = row.layout.shown(row.record)
    with suppress(RowRejected):
        fields = fields | row.layout.metadata(row.record)
    return fields


def spelled(value: Any) -> str | None:
    if value is None:
        return None
    return str(value) if isinstance(value, str) else json.dumps(as_json(value), ensure_ascii=False)
