"""Batches of indexes that tell a cache which come next, so that the disk can start on those."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from torch.utils.data import get_worker_info

_MOST_WORKERS = 16


class Leading(int):
    """A batch's first index, which brings the news through any dataset that hands it on as it is.

    A `__getitems__` would see whole batches, but a loader would call it around a user's wrapper.
    """

    batches: Sequence[list[int]]
    """Its own, and then the next few."""

    def to_read(self) -> list[int]:
        """Its batch, and the one that this process will be asked for next. Workers take turns."""
        worker = get_worker_info()
        turn = min(worker.num_workers, _MOST_WORKERS) if worker else 1
        return [index for batch in self.batches[: turn + 1 : turn] for index in batch]


def with_coming(batches: Iterable[list[int]]) -> Iterator[list[int]]:
    rest = iter(batches)
    window = deque(islice(rest, _MOST_WORKERS + 1))
    while window:
        batch = list(window[0])
        if batch:
            batch[0] = first = Leading(batch[0])
            first.batches = tuple(window)
        yield batch
        window.popleft()
        window.extend(islice(rest, 1))


class LookingAhead:
    """Stands in for any batch sampler."""

    def __init__(self, batches: Any) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[list[int]]:
        return with_coming(self._batches)

    def __len__(self) -> int:
        return len(self._batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_batches"), name)
