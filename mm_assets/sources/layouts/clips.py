"""Gives each of a row's clips its place among the turns, and its range."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mm_assets.conversation import Frames, Media, MediaContent
from mm_assets.errors import RowRejected
from mm_assets.sources.layouts.cells import has_value
from mm_assets.sources.layouts.placing import at_markers
from mm_assets.sources.layouts.turns import TIMING, ClipPart, PicturePart, Turn
from mm_assets.sources.pictures.values import content_in, is_clip_name, is_same_file
from mm_assets.wording import counted

VIDEOS = ("videos", "video", "video_path")
PLACEHOLDER = "<video>"
_CLOCK = re.compile(r"(?:(\d{1,4}):)?(\d{1,4}):(\d\d(?:\.\d+)?)")


def place_clips(
    turns: Sequence[Turn], rejected: Sequence[Turn], listed: Sequence[ClipPart], spare: str | None
) -> Sequence[Turn]:
    """The turns, with a value in every clip part, and no placeholder of a clip in their texts.

    `spare` is the pictures' placeholder in a row that lists none. LLaVA marks clips with it.
    """
    parts = [p for turn in (*turns, *rejected) for p in turn.parts if isinstance(p, ClipPart)]
    if not (listed or parts):
        return turns
    clips = _filled(parts, listed) if parts else listed
    asking = [turn for turn in turns if turn.role != "assistant"]
    replies = [turn for turn in (*turns, *rejected) if turn.role == "assistant"]
    marker, count = PLACEHOLDER, _count(asking, PLACEHOLDER)
    # A reply may speak of the tag, as long as no clip is left over for it to stand for.
    if any(isinstance(part, ClipPart) for turn in replies for part in turn.parts) or (
        not parts and count < len(clips) == count + _count(replies, marker)
    ):
        raise RowRejected(
            "unsupported_media", "a reply holds a clip; a model is shown clips, never taught them"
        )
    has_pictures = any(isinstance(part, PicturePart) for turn in turns for part in turn.parts)
    if spare and not (count or has_pictures):
        marker, count = spare, _count(asking, spare)
    if count not in (0, len(clips)):
        raise _mismatch(counted(count, f"{marker} placeholder"), len(clips))
    following = iter(clips)

    def placed(turn: Turn) -> Turn:
        if count and turn.role != "assistant":
            return at_markers(turn, re.escape(marker), lambda _: next(following), PicturePart)
        own = [next(following) if isinstance(part, ClipPart) else part for part in turn.parts]
        return replace(turn, parts=own)

    turns = list(map(placed, turns))
    next(turn for turn in turns if turn.role == "user").parts[:0] = following
    return turns


def clip_media(
    key: str, part: ClipPart, of_row: Mapping[str, Any], members: Mapping[str, Any]
) -> Media:
    """`of_row` has the row's `TIMING`, which the part's own outranks."""
    timing = {**dict.fromkeys(TIMING), **of_row, **part.timing}
    start, end = (_seconds(name, timing[name]) for name in TIMING[:2])
    content: MediaContent | Frames
    if isinstance(part.value, list):
        content = tuple(content_in(members, frame) for frame in part.value)
    else:
        content = content_in(members, part.value)
    if end is not None and end <= (start or 0):
        raise RowRejected("invalid_video_range", f"video_end, {end:g}, is not after its start")
    fps = None if _is_file(content) else _rate(timing["fps"])
    return Media(key, content, kind="video", start=start or None, end=end, fps=fps)


def require_same_rate(part: ClipPart, content: Any, video_fps: float | None) -> None:
    """On a part that names a file, Qwen's `fps` says how many frames a second to choose."""
    if "fps" in part.timing and _is_file(content) and _rate(part.timing["fps"]) != video_fps:
        asked = str(part.timing["fps"])[:20]
        raise RowRejected(
            "unread_field",
            f"a clip asks for {asked} frames a second, and all clips are sampled alike; set "
            f"video_fps={asked}, or, to sample it as the others, list fps in ignore_fields",
        )


def _is_file(content: Any) -> bool:
    """False for what may be frames, or a folder of them."""
    if isinstance(content, str):
        return is_clip_name(content) or content.lower().endswith(".gif")
    return not isinstance(content, tuple)


def _rate(value: Any) -> float | None:
    """0 for one that is of no use. That matters only if the path turns out to be of a folder."""
    if not has_value(value):
        return None
    top, _, bottom = str(value).partition("/")
    with suppress(ValueError, ZeroDivisionError):
        if 1e-6 < (rate := float(top) / float(bottom or 1)) < 1e6:
            return rate
    return 0.0


def _seconds(name: str, value: Any) -> float | None:
    """A number, or a time such as 01:30.5."""
    if not has_value(value):
        return None
    if clock := _CLOCK.fullmatch(str(value).strip()):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3])
    with suppress(ValueError):
        if 0 <= (number := float(str(value))) < math.inf:
            return number
    raise RowRejected(
        "invalid_video_range", f"{name} is {str(value)[:50]!r}, and not a time in seconds"
    )


def _filled(parts: Sequence[ClipPart], listed: Sequence[ClipPart]) -> list[ClipPart]:
    """Bare parts take the listed clips, in order unless each has an index into the list."""
    bare = [part for part in parts if part.value is None]
    if not bare and len(listed) in (0, len(parts)):
        # Parts that name their own clips may be listed in the row's field as well.
        if not all(any(is_same_file(p.value, one.value) for p in parts) for one in listed):
            raise RowRejected("placeholder_mismatch", "its parts name other clips than it lists")
        return list(parts)
    indexes = [n if part.index is None else part.index for n, part in enumerate(bare)]
    if set(indexes) != set(range(len(listed))):
        raise _mismatch(counted(len(bare or parts), "video part"), len(listed))
    taken = (listed[index] for index in indexes)
    sources = (next(taken) if part.value is None else part for part in parts)
    return [
        ClipPart(source.value, None, {**source.timing, **part.timing})
        for part, source in zip(parts, sources, strict=True)
    ]


def _count(turns: Sequence[Turn], marker: str) -> int:
    """Where a text closes the tag, it is HTML."""
    texts = (text for turn in turns for text in turn.texts)
    return sum(text.count(marker) for text in texts if f"</{marker[1:]}" not in text)


def _mismatch(places: str, clips: int) -> RowRejected:
    return RowRejected("placeholder_mismatch", f"{places}, and {counted(clips, 'clip')}")
