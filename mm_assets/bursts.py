"""Takes several short rows through one step before the next step has them.

A step that is repeated runs about twice as fast as steps that take turns, since its code stays in
the CPU's caches. A burst is bounded by time, so large rows go one at a time and memory stays flat.
"""

from collections.abc import Iterable, Iterator
from itertools import chain
from time import monotonic
from typing import TypeVar

Item = TypeVar("Item")

_SECONDS = 0.004


def bursts(items: Iterable[Item]) -> Iterator[list[Item]]:
    burst, end = [], monotonic() + _SECONDS
    for item in items:
        burst.append(item)
        if monotonic() >= end:
            yield burst
            burst, end = [], monotonic() + _SECONDS
    if burst:
        yield burst


def in_bursts(items: Iterable[Item]) -> Iterator[Item]:
    """The same items, of which a burst is made before any is given."""
    return chain.from_iterable(bursts(items))
