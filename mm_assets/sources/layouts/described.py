"""What a file's entry in LLaMA-Factory's `dataset_info.json` says about its rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from mm_assets.sources.containers.base import Broken
from mm_assets.sources.layouts.turns import TAGS

_SAME = ("prompt", "response", "history", "messages", "system", "tools", "chosen", "rejected")
_COLUMNS = {key: key for key in (*_SAME, "images", "videos", "audios", "kto_tag")}
_COLUMNS["query"] = "input"
_FORMATS = {"alpaca": "prompt", "sharegpt": "messages", "openai": "messages"}


@dataclass(frozen=True)
class DatasetEntry:
    columns: Mapping[str, str] = field(default_factory=dict)
    """As the setting `columns` would have them."""
    tags: Mapping[str, str] = field(default_factory=dict)
    layout: str | None = None
    """The one that settles a tie."""

    @classmethod
    def of(cls, entry: Mapping[str, Any]) -> Self:
        columns, tags = _names(entry, "columns", _COLUMNS), _names(entry, "tags", TAGS)
        if (layout := _FORMATS.get(str(entry.get("formatting") or "alpaca"))) is None:
            raise _unknown("formatting", entry["formatting"], _FORMATS)
        if layout == "prompt":
            columns = {"prompt": "instruction", "query": "input", "response": "output"} | columns
        own = {_COLUMNS[key]: name for key, name in columns.items()}
        return cls(own, tags, "preference" if entry.get("ranking") else layout)


def _names(entry: Mapping[str, Any], table: str, known: Any) -> dict[str, str]:
    names = entry.get(table) or {}
    if not isinstance(names, dict):
        raise _unknown(table, names, known)
    for key, name in names.items():
        if name and (key not in known or not isinstance(name, str)):
            raise _unknown(table, {key: name}, known)
    return {key: name for key, name in names.items() if name}


def _unknown(key: str, value: Any, known: Any) -> Broken:
    return Broken(
        f"has an entry in dataset_info.json whose {key} has {value!r:.100}, which is not read. "
        f"Use only {', '.join(known)}."
    )
