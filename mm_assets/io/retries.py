"""Requests that are made again, how long one has waited, and its failure in a safe line."""

import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from email.utils import mktime_tz, parsedate_tz
from typing import TypeVar

T = TypeVar("T")

BUGS = (TypeError, AttributeError, MemoryError)
"""Never a server's doing, so they keep their traceback."""
PATIENCE = 600.0
"""Seconds that one request waits in all: two of the Hub's windows of five minutes."""

_CREDENTIALS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN")

_waits: dict[object, float] = {}
_log = logging.getLogger(__name__)


class RateLimited(OSError):
    """The Hub asks for a longer wait than `PATIENCE`."""


def retrying(request: Callable[[], T], pause: Callable[[Exception, list[float]], float]) -> T:
    """`pause` gets each failure and the pauses so far. It gives the next in seconds, or raises."""
    pauses: list[float] = []
    while True:
        try:
            return request()
        except Exception as error:
            pauses.append(pause(error, pauses))
        time.sleep(pauses[-1])


def outlasting_limits(request: Callable[[], T]) -> T:
    """A 429 from the Hub is no outage: the request is made again when the Hub says it may be."""
    return retrying(request, _limits_pause)


def _limits_pause(error: Exception, pauses: list[float]) -> float:
    if (headers := _headers_of_429(error)) is None:
        raise error
    asked = asked_wait(headers)
    # Where the Hub names no time, the waits double.
    wait = max(min(sum(pauses), 60) if asked is None else asked, 1)
    if sum(pauses) + wait > PATIENCE:
        raise RateLimited(
            f"the Hub limits the rate of requests (429) for over {PATIENCE / 60:.0f} minutes. "
            'Try again later; with "hf auth login" or HF_TOKEN the limit is higher'
        ) from None
    _log.warning("The Hub limits the rate of requests. Waiting %.0f s.", wait)
    return wait


def asked_wait(headers: Mapping[str, str]) -> float | None:
    """Seconds, from Retry-After as a number or a date, or else from the Hub's own RateLimit."""
    after = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", after):
        return float(after)
    if until := parsedate_tz(after):
        # By the server's clock, since this machine's may differ.
        now = parsedate_tz(headers.get("date", ""))
        return mktime_tz(until) - (mktime_tz(now) if now else time.time())
    spent = re.search(r"\br=0; *t=([0-9]+)", headers.get("ratelimit", ""))
    return float(spent[1]) if spent else None


def _headers_of_429(error: BaseException | None) -> Mapping[str, str] | None:
    while error is not None:
        response = getattr(error, "response", None)
        if response is not None and getattr(response, "status_code", None) == 429:
            return response.headers
        error = error.__cause__
    return None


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
