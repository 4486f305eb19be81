"""Clips, as a `MediaKind`."""

import threading
from collections import OrderedDict
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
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
from mm_assets.sources.clips.timeline import Timeline, frame_range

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
        found = _surveyed(file, media.sha256 or digest_of(file))
        width, height, sketch = found.width, found.height, found.sketch
        fps, count, pixels = (
            found.timeline.fps,
            len(found.timeline.on_screen),
            found.timeline.sha256,
        )
    frames = len(frame_range(count, fps, media.start, media.end))
    media = replace(media, width=width, height=height, frames=frames, fps=fps)
    return replace(media, pixels_sha256=pixels, sketch=sketch)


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
        timeline = _surveyed(file, digest_of(file)).timeline
        within = frame_range(len(timeline.on_screen), timeline.fps, start, end)
        ranks = [int(timeline.on_screen[within[number]]) for number in parameters["frames"]]
        distinct = decoded(file, "pictures", timeline, sorted(set(ranks)))
    with closing(distinct):
        for (_, repeats), frame in zip(groupby(ranks), distinct, strict=True):
            yield from (frame for _ in repeats)


@dataclass(frozen=True)
class _Survey:
    timeline: Timeline
    width: int
    height: int
    sketch: str


@dataclass
class _Remembered:
    found: _Survey | RowRejected | None = None
    turn: threading.Lock = field(default_factory=threading.Lock)

    @property
    def weight(self) -> int:
        return 1000 + (len(self.found.timeline.sizes) if isinstance(self.found, _Survey) else 0)


_remembered: OrderedDict[str, _Remembered] = OrderedDict()
_remembering = threading.Lock()


def _surveyed(file: BinaryIO, sha256: str) -> _Survey:
    """Many rows may each take a range of one long file, whose packets are then read once."""
    with _remembering:
        known = _remembered[sha256] = _remembered.pop(sha256, None) or _Remembered()
        held = sum(one.weight for one in _remembered.values()) - known.weight
        while held > _PACKETS_REMEMBERED and len(_remembered) > 1:
            held -= _remembered.popitem(last=False)[1].weight
    with known.turn:
        if known.found is None:
            try:
                ((timeline, first),) = decoded(file, "survey")
                sketch = sketch_of(first, timeline.seconds)
                known.found = _Survey(timeline, first.shape[1], first.shape[0], sketch)
            except RowRejected as why:  # Without its traceback, which holds the file.
                known.found = RowRejected(why.reason, why.detail)
    if isinstance(known.found, RowRejected):
        raise RowRejected(known.found.reason, known.found.detail)
    return known.found
