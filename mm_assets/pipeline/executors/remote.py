"""Runs a task for a build in another process, whether that is its parent or a Dask client."""

import pickle
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

_REPORT_SECONDS = 0.2


class Reporter:
    """Sends `advance` and `note` to the build. Counts are batched, since rows are quick."""

    def __init__(self, send: Callable[[tuple[str, Any]], None]) -> None:
        self._send, self._lock = send, threading.Lock()
        self._unsent, self._sent_at = 0, 0.0

    def advance(self, count: int, at_once: bool = False) -> None:
        with self._lock:
            self._unsent += count
            if at_once or time.monotonic() - self._sent_at > _REPORT_SECONDS:
                self._send(("advance", self._unsent))
                self._unsent, self._sent_at = 0, time.monotonic()

    def note(self, text: str) -> None:
        with self._lock:
            self._send(("note", text))

    def answer(self, place: str, run: Callable[..., Any], *arguments: Any) -> tuple[str, bytes]:
        """`result` or `error`, and its pickle."""
        try:
            result = pickle.dumps(run(*arguments))
            self.advance(0, at_once=True)
            return "result", result
        except Exception as error:
            error.add_note(f"In the worker {place}:\n{traceback.format_exc()}")
            try:
                pickle.loads(packed := pickle.dumps(error))
            except Exception:
                packed = pickle.dumps(RuntimeError("".join(traceback.format_exception(error))))
            return "error", packed
