"""Clips, as a `MediaKind`."""

import io
import threading
from collections import OrderedDict
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, BinaryIO

import numpy as np

from mm_assets.conversation import Media
from mm_assets.errors import RowRejected
from mm_assets.settings import Settings
from mm_assets.sources.clips import lists
from mm_assets.sources.clips.files import FrameList, digest_of
from mm_assets.sources.clips.process import decoded
from mm_assets.sources.clips.sketches import sketch_of
from mm_assets.sources.clips.timeline import MOST_BYTES, Timeline, frame_range, require_within

DEFAULT_FPS = 2.0
_PACKETS_REMEMBERED = 500_000


def describe(file: BinaryIO, media: Media, settings: Settings) -> Media:
    """`sketch` and `pixels_sha256` are of the whole clip, whatever the range."""
    if isinstance(file, FrameList):
        if media.fps == 0:
            raise RowRejected("invalid_video_range", "the fps of its frames is no number above 0")
        fps, count = media.fps or settings.video_fps or DEFAULT_FPS, len(file.frames)
        first, pixels = lists.checked(file, settings)
        (height, width), sketch = first.shape[:2], sketch_of(first, count / fps)
    else:
        known = _known(file, media.sha256 or digest_of(file))
        if known.first is None:
            (first,) = decoded(file, "pictures", known.timeline, [0])
            known.first = (*first.shape[:2], sketch_of(first, known.timeline.seconds))
        (height, width, sketch), timeline = known.first, known.timeline
        fps, count = timeline.fps, len(timeline.on_screen)
        pixels = digest_of(io.BytesIO(f"{timeline.sha256} {known.first}".encode()))
    frames = len(frame_range(count, fps, media.start, media.end))
    facts = {"frames": frames, "fps": fps, "pixels_sha256": pixels, "sketch": sketch}
    return replace(media, width=width, height=height, **facts)  # type: ignore[arg-type]


def load(file: BinaryIO, parameters: Mapping[str, Any]) -> closing[Generator[np.ndarray]]:
    """The chosen frames, one at a time: uint8, (height, width, 3). Raises `RowRejected`.

    Damage may come to light only after a frame that it spoilt, so run the iterator to its end.
    """
    numbers = list(parameters["frames"])
    return closing((_rising if numbers == sorted(numbers) else _in_any_order)(file, parameters))


def _in_any_order(file: BinaryIO, parameters: Mapping[str, Any]) -> Generator[np.ndarray]:
    rising = sorted(set(parameters["frames"]))
    found = dict(zip(rising, _rising(file, {**parameters, "frames": rising}), strict=True))
    yield from (found[number] for number in parameters["frames"])


def _rising(file: BinaryIO, parameters: Mapping[str, Any]) -> Generator[np.ndarray]:
    start, end = parameters.get("range") or (None, None)
    if isinstance(file, FrameList):
        fps = parameters["fps"] if start or end else 1.0
        within = frame_range(len(file.frames), fps, start, end)
        ranks = [within[number] for number in parameters["frames"]]
        distinct = lists.pictures(file, sorted(set(ranks)), parameters.get("decode", "visual"))
    else:
        timeline = _known(file, digest_of(file)).timeline
        within = frame_range(len(timeline.on_screen), timeline.fps, start, end)
        ranks = [int(timeline.on_screen[within[number]]) for number in parameters["frames"]]
        distinct = decoded(file, "pictures", timeline, sorted(set(ranks)))
    with closing(distinct):
        for (_, repeats), frame in zip(groupby(ranks), distinct, strict=True):
            yield from (frame for _ in repeats)


@dataclass
class _Known:
    timeline: Timeline
    first: tuple[int, int, str] | None = None
    """The first frame's height, width and sketch."""


_remembered: OrderedDict[str, _Known] = OrderedDict()
_remembering = threading.Lock()


def _known(file: BinaryIO, sha256: str) -> _Known:
    """Many rows may each take a range of one long file, whose packets are then read once."""
    if (known := _remembered.get(sha256)) is None:
        require_within(file.seek(0, io.SEEK_END), MOST_BYTES, "bytes")
        (timeline,) = decoded(file, "survey")
        known = _Known(timeline)
        with _remembering:
            held = sum(len(one.timeline.sizes) + 1000 for one in _remembered.values())
            while held > _PACKETS_REMEMBERED:
                held -= len(_remembered.popitem(last=False)[1].timeline.sizes) + 1000
            _remembered[sha256] = known
    return known
