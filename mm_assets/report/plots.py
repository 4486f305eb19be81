"""Bar plots as plain numbers, which the template draws in SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import pyarrow as pa

_MOST_BARS = 40
_MOST_TICKS = 6


@dataclass(frozen=True)
class Bar:
    label: str
    rows: int


@dataclass(frozen=True)
class Tick:
    label: str
    place: float
    """From 0 at the first bar's left edge to 1 at the last one's right edge."""


@dataclass(frozen=True)
class Plot:
    bars: Sequence[Bar]
    ticks: Sequence[Tick]

    @property
    def top(self) -> int:
        """An even, round number of rows that no bar exceeds."""
        tallest = max(bar.rows for bar in self.bars)
        step = _round_step(tallest / 10)
        return 2 * step * math.ceil(tallest / (2 * step))


def of_samples(samples: pa.Table, caps: Sequence[int]) -> dict[str, Plot]:
    """`samples` is the census's, and `caps` are those that a picture could take."""
    drawn = {name: histogram(samples[name].to_numpy()) for name in ("sequence_length", "images")}
    if len(seconds := samples["video_seconds"].to_numpy()[samples["videos"].to_numpy() > 0]):
        drawn["video_seconds"] = histogram(seconds.round().astype(int))
    if len(taken := samples["selected_cap"].drop_null()):
        drawn["selected_cap"] = by_category(taken.to_numpy(), caps)
    return drawn


def histogram(values: np.ndarray) -> Plot:
    """Of whole numbers from 0 up, in bins of a round width."""
    width = _round_step((int(values.max()) + 1) / _MOST_BARS)
    counts = np.bincount(values // width).tolist()
    stride = _round_step(len(counts) * width / _MOST_TICKS)
    bars = [
        Bar(f"{n * width:,}" + (f" to {(n + 1) * width - 1:,}" if width > 1 else ""), rows)
        for n, rows in enumerate(counts)
    ]
    span, middle = len(counts) * width, 0.5 if width == 1 else 0
    ticks = [Tick(_short(value), (value + middle) / span) for value in range(0, span, stride)]
    return Plot(bars, ticks)


def by_category(values: np.ndarray, categories: Sequence[int]) -> Plot:
    bars = [Bar(str(category), int((values == category).sum())) for category in categories]
    stride = math.ceil(len(bars) / _MOST_TICKS)
    marked = range(len(bars) - 1, -1, -stride)
    return Plot(bars, [Tick(bars[n].label, (n + 0.5) / len(bars)) for n in marked])


def _round_step(least: float) -> int:
    return next(s for power in count() for m in (1, 2, 5) if (s := m * 10**power) >= least)


def _short(value: int) -> str:
    return f"{value / 1000:g}k" if value >= 1000 else str(value)
