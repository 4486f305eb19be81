"""What is compared to tell whether two clips are near-copies. Both are of whole files.

A sketch costs a build one frame, and only proposes pairs. Thumbnails, from the source, decide.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

_BLOCKS, _SIDE, _MOMENTS = 8, 32, 8
SKETCH = np.dtype([("seconds", "<f4"), ("means", np.uint8, _BLOCKS**2)])
FIRST_FRAME_LEVELS = 16
"""By which the means of two copies' first frames differ, as a root mean square."""
_MOST_LEVELS = 32
"""By which two copies' thumbnails differ anywhere. A change of colour range alone makes 16."""
_REACH_SECONDS, _REACH_FRAMES = 0.3, 18
"""Around each moment, since a copy at a lower rate has kept only one of the frames there."""
_LONGEST_PERIOD, _DRIFT = 0.5, 0.002


def sketch_of(first: np.ndarray, seconds: float) -> str:
    """In hex: the whole file's length, then the mean grey of each block of its first frame."""
    means = Image.fromarray(first).resize((_BLOCKS, _BLOCKS), Image.Resampling.BOX).convert("L")
    return np.array((seconds, np.asarray(means).ravel()), SKETCH).tobytes().hex()


def last_alike(
    one: float, others: np.ndarray | float, period: float = _LONGEST_PERIOD
) -> np.ndarray:
    """Whether lengths differ by no more than a change of rate explains, as 23.976 to 24."""
    return np.abs(others - one) <= 2 * period + _DRIFT * one


@dataclass(frozen=True)
class Thumbnails:
    """The frames around a few evenly spaced moments of a clip."""

    seconds: float
    period: float
    offsets: Sequence[np.ndarray]
    """For each moment, its frames' distances from it in seconds."""
    frames: Sequence[np.ndarray]
    """For each moment, (frames, levels): a grey picture, and then a coarser one in colour."""


def thumbnails_of(
    read: Callable[[list[int]], Iterable[np.ndarray]], count: int, fps: float
) -> Thumbnails:
    """`read` gives the frames with those numbers, of a clip that has `count`."""
    reach = min(_REACH_SECONDS * fps, _REACH_FRAMES)
    moments = (np.arange(_MOMENTS) + 0.5) * count / _MOMENTS
    near = [np.arange(max(0, int(at - reach)), min(count, int(at + reach) + 1)) for at in moments]
    numbers = np.unique(np.concatenate(near))
    levels = np.stack(list(map(_levels, read(numbers.tolist()))))
    offsets = [(own - at) / fps for own, at in zip(near, moments, strict=True)]
    return Thumbnails(
        count / fps, 1 / fps, offsets, [levels[numbers.searchsorted(n)] for n in near]
    )


def are_copies(one: Thumbnails, other: Thumbnails) -> bool:
    """Whether, at every moment, a frame of one is like a frame of the other."""
    period = max(one.period, other.period)
    if not last_alike(one.seconds, other.seconds, period):
        return False
    slack = 2 * period + abs(one.seconds - other.seconds)
    # Clips of one scene begin and end alike.
    for moment in sorted(range(_MOMENTS), key=lambda moment: abs(moment - _MOMENTS / 2)):
        ours, theirs = np.nonzero(
            abs(one.offsets[moment][:, None] - other.offsets[moment]) <= slack
        )
        a, b = one.frames[moment][ours], other.frames[moment][theirs]
        if (np.maximum(a, b) - np.minimum(a, b) > _MOST_LEVELS).any(axis=1).all():
            return False
    return True


def _levels(frame: np.ndarray) -> np.ndarray:
    small = Image.fromarray(frame).resize((_SIDE, _SIDE), Image.Resampling.BOX, reducing_gap=8)
    both = small.convert("L"), small.reduce(_SIDE // _BLOCKS)
    return np.frombuffer(b"".join(one.tobytes() for one in both), np.uint8)
