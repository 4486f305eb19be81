"""What older versions recorded of a source in another way, or left unsaid."""

from collections.abc import Iterable, Mapping
from typing import Any

FIRST_LAYOUT = "zebra"
"""The only one that format 1 knew, so its receipts name none."""


def warnings_in(summary: Mapping[str, Any]) -> Mapping[str, Any]:
    """Of a receipt. Format 1 called them doubts."""
    return summary.get("warnings") or summary.get("doubts") or {}


def drawn_shards(released: Iterable[Any]) -> set[str]:
    """The shards whose rows a release's partitions have drawn, whatever their names say.

    Formats 1 and 2 ignored the names of Zebra-CoT's shards. Such rows have been trained on, so no
    later default may hold them out.
    """
    return {p.shard for p in released if p.layout == FIRST_LAYOUT and not p.source_split}
