"""Requests that are made again, how long one has waited, and its failure in a safe line."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

BUGS = (TypeError, AttributeError, MemoryError)
"""Never a server's doing, so they keep their traceback."""

_CREDENTIALS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN")

_waits: dict[object, float] = {}


def retrying(request: Callable[[], T], pause: Callable[[Exception, list[float]], float]) -> T:
    """`pause` gets each failure and the pauses so far. It gives the next in seconds, or raises."""
    pauses: list[float] = []
    while True:
        try:
            return request()
        except Exception as error:
            pauses.append(pause(error, pauses))
        time.sleep(pauses[-1])


@contextmanager
def waiting() -> Iterator[None]:
    """Marks a request to a server."""
    _waits[request := object()] = time.monotonic()
    try:
        yield
    finally:
        del _waits[request]


def longest_wait() -> float:
    """The seconds for which the oldest unanswered request has been under way."""
    now = time.monotonic()
    return now - min(_waits.copy().values(), default=now)


def describe(error: BaseException) -> str:
    """An error in one line, less credentials and the parts of any URL that can hold one."""
    text = " ".join(str(error).split()) or type(error).__name__
    for name in _CREDENTIALS:
        if len(value := os.environ.get(name, "")) >= 8:
            text = text.replace(value, "***")
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", text)
