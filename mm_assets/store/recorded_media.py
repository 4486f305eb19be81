"""The pictures and clips in a sample's stored record."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mm_assets.conversation import Media


@dataclass(frozen=True)
class RecordedClip:
    key: str
    sha256: str
    start: float | None
    end: float | None
    frames: list[int]
    seconds: list[float]
    """The chosen frames and their times, from the start of the range."""


def recorded_media(record: Mapping[str, Any]) -> list[Media]:
    """With only what their ids are made from."""
    found = []
    for one in record["preprocessing"]["images"]:
        start, end = one.get("parameters", {}).get("range") or (None, None)
        kind = one.get("kind", "image")
        found.append(Media(one["key"], kind=kind, start=start, end=end, sha256=one["sha256"]))
    return found


def recorded_clips(record: Mapping[str, Any]) -> dict[int, RecordedClip]:
    """By their places among the sample's media."""
    pairs = zip(recorded_media(record), record["preprocessing"]["images"], strict=True)
    return {
        place: RecordedClip(one.key, one.sha256, one.start, one.end, its["frames"], its["seconds"])
        for place, (one, its) in enumerate(pairs)
        if one.kind == "video"
    }
