"""A row of the table in docs/performance.md."""

import statistics
from collections.abc import Sequence

HEAD = "| Work | mm-assets | Compared with | Result | Rounds |\n|---|---|---|---|---|"


def show(work: str, ours: str, other: str, result: str, rounds: int) -> None:
    print(f"| {work} | {ours} | {other} | {result} | {rounds} |", flush=True)


def show_speed(work: str, other: str, pairs: Sequence[Sequence[float]]) -> None:
    """Each pair is our seconds and then the other way's. The ratio is taken within each pair."""
    ours, theirs = (statistics.median(side) for side in zip(*pairs, strict=True))
    ratio = statistics.median(plain / own for own, plain in pairs)
    result = f"{ratio:.2f} times as fast"
    show(work, f"{ours:.3g} s", f"{other}: {theirs:.3g} s", result, len(pairs))
