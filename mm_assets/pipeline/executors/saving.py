"""Saves a model's results as segments, beside the model and not in its way."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from mm_assets.store.formats.segments import SEGMENT_BYTES, Outputs


class Saver:
    """One save runs while the next is gathered."""

    def __init__(self, save: Callable[[dict[bytes, Outputs]], None], seconds: float) -> None:
        self._save, self._seconds = save, seconds
        self._thread = ThreadPoolExecutor(1, "save")
        self._running: Future[None] | None = None
        self._saving: dict[bytes, Outputs] = {}
        self._unsaved: dict[bytes, Outputs] = {}
        self._size, self._saved_at = 0, time.monotonic()

    def add(self, key: bytes, outputs: Outputs) -> None:
        """Raises what an earlier save raised."""
        self._unsaved[key] = outputs
        self._size += sum(map(len, outputs.values()))
        if self._size >= SEGMENT_BYTES or time.monotonic() - self._saved_at >= self._seconds:
            self._start()

    def close(self) -> None:
        with self._thread:
            try:
                self._start()
                self._wait()
            finally:  # What a failure left, if anything.
                self._start()
                self._wait()

    def _start(self) -> None:
        self._wait()
        self._saving, self._unsaved = self._saving | self._unsaved, {}
        if self._saving:
            self._running = self._thread.submit(self._save, self._saving)
        self._size, self._saved_at = 0, time.monotonic()

    def _wait(self) -> None:
        """After a failure its entries stay, and go with the next save."""
        running, self._running = self._running, None
        if running:
            running.result()
            self._saving = {}
