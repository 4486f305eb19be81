"""Notices when a sampler's batches go to a loader's workers, which run ahead of the trainer.

A plain `DataLoader` never says how far ahead, so the sampler's count is then no place to resume at.
"""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mm_assets.errors import SettingsError


@dataclass
class Handover:
    """What became of the batches of one pass."""

    sent: bool = False
    snapshot: bool = False
    """Whether the next state is for a loader that holds it back until its batch is taken."""

    def of(self, batches: Iterator[list[int]]) -> Iterator[list[int]]:
        return _WatchedPass(batches, self)

    def require_exact_count(self) -> None:
        held_back, self.snapshot = self.snapshot, False
        if self.sent and not held_back:
            raise SettingsError(
                "The loader's workers have fetched batches ahead of the trainer, and resuming from "
                "the sampler's state would skip them. Use ResumableLoader(cache, sampler, "
                "num_workers=...) or torchdata's StatefulDataLoader, and save the loader's "
                "state_dict(). Between epochs, call sampler.set_epoch(next_epoch) first."
            )


class _WatchedPass(Iterator[list[int]]):
    def __init__(self, batches: Iterator[list[int]], handover: Handover) -> None:
        self._batches, self._handover = batches, handover

    def __next__(self) -> list[int]:
        return _WatchedBatch(next(self._batches), self._handover)

    def state_dict(self) -> None:
        """`StatefulDataLoader` asks for this just before each state of the sampler."""
        self._handover.snapshot = True

    def load_state_dict(self, state_dict: None) -> None:
        """Without it, torchdata would not ask."""


class _WatchedBatch(list[int]):
    def __init__(self, indexes: list[int], handover: Handover) -> None:
        super().__init__(indexes)
        self._handover, self._thread = handover, threading.get_ident()

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker's queue pickles in a thread of its own, unlike a program that copies a batch.
        if threading.get_ident() != self._thread:
            self._handover.sent = True
            return list, (list(self),)
        return list, (list(map(int, self)),)
