"""An interrupt stops the caller's next line too, which is often the start of training."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def losing_no_interrupt() -> Iterator[None]:
    """Raises at its end an interrupt that was dropped within it.

    Python drops one that is raised in a finaliser, and Dagster one that comes as a run ends. The
    wake-up descriptor hears every signal, whatever becomes of it.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signals, wake = os.pipe()
    os.set_blocking(signals, False)  # A process forked meanwhile could hold the other end open.
    os.set_blocking(wake, False)
    before = signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        os.close(wake)
        with open(signals, "rb") as pipe:
            heard = pipe.read() or b""
        if heard and before != -1:  # An event loop's.
            os.write(before, heard)
    if signal.SIGINT in heard:
        raise KeyboardInterrupt
