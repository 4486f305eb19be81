"""When each of a clip's frames is on screen, worked out from its packets alone."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from mm_assets.errors import RowRejected


@dataclass(frozen=True)
class Timeline:
    """Arrays go by packet, in the file's order, unless they say otherwise."""

    fps: float
    on_screen: np.ndarray
    """By frame number: the rank of the picture that is on screen at number / fps."""
    packet_of: np.ndarray
    """By rank, which is a picture's place in the order of showing: its packet."""
    stamps: np.ndarray
    sizes: np.ndarray
    keys: np.ndarray
    """The packets at which decoding can start."""
    stamped: bool
    """Whether a packet's stamp says when its own picture is shown. If not, pictures are counted."""
    sha256: str
    """Of the packets and their times, so the same in another container."""

    @property
    def seconds(self) -> float:
        return len(self.on_screen) / self.fps

    def start_of(self, packet: int) -> int:
        """In an open GOP, a picture that is shown before its keyframe needs the keyframe before."""
        key = int(np.searchsorted(self.keys, packet, "right")) - 1
        while key and self.stamps[self.keys[key]] > self.stamps[packet]:
            key -= 1
        return int(self.keys[key])


def paced(
    stamps: np.ndarray, last: int, tick: Fraction, nominal: Fraction | None
) -> tuple[float, np.ndarray]:
    """The average rate, and what is on screen at each multiple of its period.

    `stamps` are sorted, and `last` is how long the last picture stays, or 0. Both are in ticks.
    """
    times, count = (stamps - stamps[0]) * float(tick), len(stamps)
    ranks = np.arange(count, dtype=np.int32)
    rates = [float(nominal)] if nominal else []
    for rate in [*rates, *([(count - 1) / times[-1]] if times[-1] else [])]:
        # Matroska rounds times to milliseconds, and a file that was copied from it keeps those.
        rounding = min(max(float(tick), 1e-3) * 1.001, 0.25 / rate)
        held = last * tick > 2 / rate
        if np.abs(times - ranks / rate).max() <= rounding and not held:
            return rate, ranks
    seconds = times[-1] + (float(last * tick) or (times[-1] - times[max(count - 2, 0)]))
    if not seconds:
        raise RowRejected("undecodable_video", "its frames have no times")
    rate = float(count / seconds)
    shown = np.searchsorted(times, ranks / rate + min(float(tick), 1e-3) / 2, "right") - 1
    return rate, shown.astype(np.int32)


def frame_range(frames: int, fps: float, start: float | None, end: float | None) -> range:
    """Those from `start` up to, and not at, `end`. An end past the clip's is the clip's."""

    def first_from(seconds: float) -> int:
        return math.ceil(min(seconds * fps - 1e-6, frames))

    found = range(first_from(start or 0), frames if end is None else first_from(end))
    if not found:
        until = "its end" if end is None else f"{end:g} s"
        raise RowRejected(
            "invalid_video_range",
            f"it lasts {frames / fps:g} s, and has no frame from {start or 0:g} s to {until}",
        )
    return found
