"""What older versions recorded of a source in another way, or left unsaid."""

from collections.abc import Iterable, Mapping
from typing import Any

FIRST_LAYOUT = "zebra"
"""The only one that format 1 knew, so its receipts name none."""


def warnings_in(summary: Mapping[str, Any]) -> Mapping[str, Any]:
    """Of a receipt. Format 1 called them doubts."""
    return summary.get("warnings") or summary.get("doubts") or {}


def was_drawn(shard: str, released: Iterable[Any]) -> bool:
    """Whether a release's partitions have the shard's rows drawn, whatever its name says.

    Formats 1 and 2 ignored the names of Zebra-CoT's shards. Such rows have been trained on, so no
    later default may hold them out.
    """
    return any(
        p.shard == shard and p.layout == FIRST_LAYOUT and not p.source_split for p in released
    )
