"""Clips, as a `MediaKind`."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Generator, Hashable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any, BinaryIO

import numpy as np

from mm_assets.conversation import Media
from mm_assets.errors import RowRejected
from mm_assets.settings import Settings
from mm_assets.sources.clips import lists
from mm_assets.sources.clips.files import FrameList, digest_of
from mm_assets.sources.clips.limits import MOST_SECONDS, require_within
from mm_assets.sources.clips.process import decoded
from mm_assets.sources.clips.sketches import sketch_of
from mm_assets.sources.clips.timeline import Timeline, frame_range

DEFAULT_FPS = 2.0
_PACKETS_REMEMBERED = 500_000
_OF_A_USE = ("key", "content", "kind", "start", "end", "sha256", "generated")


def describe(file: BinaryIO, media: Media, settings: Settings) -> Media:
    """`sketch` and `pixels_sha256` are of the whole clip, whatever the range."""
    sha256 = media.sha256 or digest_of(file)
    if isinstance(file, FrameList):
        if media.fps == 0:
            raise RowRejected("invalid_video_range", "the fps of its frames is no number above 0")
        fps = media.fps or settings.video_fps or DEFAULT_FPS
        key = sha256, fps, settings.decode, settings.max_image_pixels
        whole = _remember(key, partial(_survey_list, file, fps, settings)).facts
    else:
        whole = _remember(sha256, partial(_survey_file, file)).facts
    assert whole.fps
    frames = len(frame_range(whole.frames, whole.fps, media.start, media.end))
    return replace(whole, frames=frames, **{name: getattr(media, name) for name in _OF_A_USE})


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
        timeline = _remember(digest_of(file), partial(_survey_file, file)).timeline
        assert timeline
        within = frame_range(len(timeline.on_screen), timeline.fps, start, end)
        ranks = [int(timeline.on_screen[within[number]]) for number in parameters["frames"]]
        distinct = decoded(file, "pictures", timeline, sorted(set(ranks)))
    with closing(distinct):
        for (_, repeats), frame in zip(groupby(ranks), distinct, strict=True):
            yield from (frame for _ in repeats)


@dataclass(frozen=True)
class _Survey:
    facts: Media
    """Of the whole clip."""
    timeline: Timeline | None = None


def _survey_file(file: BinaryIO) -> _Survey:
    ((timeline, first),) = decoded(file, "survey")
    return _Survey(_facts(first, len(timeline.on_screen), timeline.fps, timeline.sha256), timeline)


def _survey_list(file: FrameList, fps: float, settings: Settings) -> _Survey:
    require_within(len(file.frames) / fps, MOST_SECONDS, "seconds")
    first, pixels, ids = lists.checked(file, settings)
    return _Survey(replace(_facts(first, len(file.frames), fps, pixels), frame_ids=ids))


def _facts(first: np.ndarray, frames: int, fps: float, pixels: str) -> Media:
    facts = Media("", width=first.shape[1], height=first.shape[0], frames=frames, fps=fps)
    return replace(facts, pixels_sha256=pixels, sketch=sketch_of(first, frames / fps))


@dataclass
class _Remembered:
    found: _Survey | RowRejected | None = None
    turn: threading.Lock = field(default_factory=threading.Lock)
    weight: int = 1000


_remembered: OrderedDict[Hashable, _Remembered] = OrderedDict()
_remembering = threading.Lock()


def _remember(key: Hashable, survey: Callable[[], _Survey]) -> _Survey:
    """Many rows may each take a range of one long clip, which is then surveyed once."""
    with _remembering:
        known = _remembered[key] = _remembered.pop(key, _Remembered())
        held = sum(one.weight for one in _remembered.values()) - known.weight
        while held > _PACKETS_REMEMBERED and len(_remembered) > 1:
            held -= _remembered.popitem(last=False)[1].weight
    with known.turn:
        if known.found is None:
            try:
                known.found = survey()
                known.weight += known.found.facts.frames
            except RowRejected as why:  # Without its traceback, which holds the file.
                known.found = RowRejected(why.reason, why.detail)
    if isinstance(known.found, RowRejected):
        raise RowRejected(known.found.reason, known.found.detail)
    return known.found
