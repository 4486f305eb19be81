"""Which frames of a clip a model sees. Its video processor's own sampler chooses them."""

import copy
from contextlib import suppress
from typing import Any

import numpy as np
from transformers.video_utils import VideoMetadata

from mm_assets.encoders.interface import Size

_CAPS = ("max_frames", "max_num_frames")
_SAMPLING = ("do_sample_frames", "fps", "num_frames", *_CAPS)
_USUAL_FPS = 2


def metadata(length: int, fps: float, size: Size, frames: Any = None) -> VideoMetadata:
    width, height = size
    chosen = None if frames is None else list(frames)
    return VideoMetadata(length, fps, width, height, length / fps, frames_indices=chosen)


def unit_of(videos: Any) -> int:
    """How many frames the tower takes as one."""
    return getattr(videos, "temporal_patch_size", None) or 1


def set_sampling(videos: Any, fps: float | None, max_frames: int | None) -> None:
    """Makes a video processor sample, by these settings if they are set, also once it is saved."""
    videos.do_sample_frames = True
    if fps is not None:
        videos.fps = fps
        # To some samplers `num_frames` is a cap, and to the others a count that overrules a rate.
        short, long = (metadata(length, 100 * fps, (1, 1)) for length in (200, 40_000))
        ignores_rate = len(_sample(videos, short)) == len(_sample(videos, long))
        if ignores_rate and _sample(_without_count(videos), long):
            videos.num_frames = None
    elif videos.fps is None and videos.num_frames is None:
        videos.fps = _USUAL_FPS
    if max_frames is not None:
        max_frames = max(max_frames, unit_of(videos))  # With fewer it would fail on every clip.
        for name in _CAPS:
            if hasattr(videos, name):
                setattr(videos, name, max_frames)
        if videos.num_frames is not None:
            videos.num_frames = max_frames if videos.fps else min(max_frames, videos.num_frames)
    # A checkpoint may keep them here as well, and this copy wins when it is loaded.
    if isinstance(nested := getattr(videos, "video_sampling", None), dict):
        videos.video_sampling = nested | {"fps": videos.fps, "max_frames": videos.num_frames}


def sampling_of(videos: Any) -> dict[str, Any]:
    return {name: getattr(videos, name) for name in _SAMPLING if hasattr(videos, name)}


def choose_frames(videos: Any, clip: VideoMetadata, most: int | None) -> tuple[list[int], bool]:
    """At most `most`, and whether they are other than the sampler's first choice."""
    own, length = _sample(videos, clip), clip.total_num_frames
    if own and len(own) <= (most or len(own)):
        return own, False
    # A sampler that gives nothing wants more frames than the clip has, or has rounded down to none.
    at_rate = videos.fps and max(1, int(clip.duration * videos.fps))
    wanted = [len(own)] if own else [videos.num_frames, at_rate, length]
    count = min(filter(None, [*wanted, most]))
    for asked in ({"num_frames": count, "fps": None}, {"num_frames": count}):
        if 0 < len(frames := _sample(videos, clip, **asked)) <= count:
            return frames, True
    among = own or range(length)
    return [among[n] for n in np.linspace(0, len(among) - 1, count).round().astype(int)], True


def _without_count(videos: Any) -> Any:
    other = copy.copy(videos)
    other.num_frames = None
    return other


def _sample(videos: Any, clip: VideoMetadata, **asked: Any) -> list[int]:
    """Nothing, if the sampler refuses. It is called as the processor calls it."""
    options = {name: getattr(videos, name, None) for name in videos.valid_kwargs.__annotations__}
    with suppress(ValueError, ArithmeticError, RuntimeError, TypeError):
        frames = map(int, videos.sample_frames(metadata=clip, **options | asked))
        # A float step can carry the last one past the end.
        return [frame for frame in frames if frame < clip.total_num_frames]
    return []
