"""Saves a model's results as segments, beside the model and not in its way."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from mm_assets.store.formats.segments import SEGMENT_BYTES, Outputs

Entries = dict[bytes, Outputs]

_SAVES_AT_ONCE = 3
"""One core hashes fewer bytes than a GPU makes, and hashes none while it waits for the disk."""


class Saver:
    """A few saves run while the next is gathered."""

    def __init__(self, save: Callable[[Entries], None], seconds: float) -> None:
        self._save, self._seconds = save, seconds
        self._threads = ThreadPoolExecutor(_SAVES_AT_ONCE, "save")
        self._running: deque[tuple[Future[None], Entries]] = deque()
        self._unsaved: Entries = {}
        self._size, self._saved_at = 0, time.monotonic()

    def add(self, key: bytes, outputs: Outputs) -> None:
        """Raises what an earlier save raised."""
        self._unsaved[key] = outputs
        self._size += sum(map(len, outputs.values()))
        self._settle(_SAVES_AT_ONCE)
        if self._size >= SEGMENT_BYTES or time.monotonic() - self._saved_at >= self._seconds:
            self._settle(_SAVES_AT_ONCE - 1)
            self._start()

    def close(self) -> None:
        with self._threads:
            self._start()
            try:
                self._settle(0)
            finally:  # What a failure left, if anything.
                self._start()
                self._settle(0)

    def _start(self) -> None:
        entries, self._unsaved = self._unsaved, {}
        if entries:
            self._running.append((self._threads.submit(self._save, entries), entries))
        self._size, self._saved_at = 0, time.monotonic()

    def _settle(self, most: int) -> None:
        """Waits until `most` saves run. The entries of one that failed go with the next."""
        while self._running and (len(self._running) > most or self._running[0][0].done()):
            future, entries = self._running.popleft()
            if error := future.exception():
                self._unsaved = entries | self._unsaved
                raise error
