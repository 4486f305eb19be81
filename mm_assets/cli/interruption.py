"""Answers Ctrl-C at once, and does not let a server that hangs keep the command running."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from mm_assets.io.retries import longest_wait

_PATIENCE_SECONDS = 3.0


@contextmanager
def answering_interrupts(say: Callable[[str], None], give_up: Callable[[], None]) -> Iterator[None]:
    """By the wake-up descriptor, since a handler would wait for a library's call to return."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    ended = threading.Event()

    def watch() -> None:
        with open(signals, "rb", buffering=0) as pipe:
            if bytes([signal.SIGINT]) not in iter(lambda: pipe.read(1), b""):
                return
            # Ctrl-C also ends a `tee` that reads the output, and Rich exits at a broken pipe.
            with suppress(OSError, SystemExit):
                say("Stopping.")
            pressed = time.monotonic()
            while not ended.wait(0.1):
                if min(longest_wait(), time.monotonic() - pressed) > _PATIENCE_SECONDS:
                    try:
                        give_up()
                    finally:
                        os._exit(130)  # As safe as any kill.

    before = signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    threading.Thread(target=watch, name="interrupts", daemon=True).start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        ended.set()
        os.close(wake)
