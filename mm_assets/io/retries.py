"""A bounded retry for what object stores and the Hub get wrong for a moment."""

import logging
import os
import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from mm_assets.io.rate_limits import asked_wait
from mm_assets.wording import plain

T = TypeVar("T")

PAUSES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0)
"""Seconds between attempts: a minute in all, which outlasts the restart of a server."""

LONGEST_PAUSE = 60.0
"""Seconds to which a server's Retry-After may stretch one pause."""

BUGS = (TypeError, AttributeError, MemoryError)
"""Never a server's doing, so they keep their traceback."""

_STATUSES = {408, 425, 429, 500, 502, 503, 504}
_CODES = {"SlowDown", "RequestTimeout", "Throttling", "ThrottlingException", "InternalError"}

# Known by name, since the clients are optional and slow to import.
_BROKEN_CONNECTIONS = {
    *("ConnectionError", "TimeoutError"),  # Python, botocore, requests
    *("HTTPClientError", "IncompleteReadError", "ResponseParserError"),  # botocore
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    *("NetworkError", "TimeoutException", "RemoteProtocolError"),  # httpx
}

_CREDENTIALS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN")

_log = logging.getLogger(__name__)
_waits: dict[object, float] = {}


def retrying(action: Callable[[], T], what: str) -> T:
    """Calls `action`, which must be safe to repeat, until it gets past transient errors.

    Any other error, and the last transient one, is raised as it is. `what` names the action in
    the log, as in "reading s3://bucket/key".
    """
    with waiting():
        for pause in PAUSES:
            try:
                return action()
            except Exception as error:
                if not _is_transient(error):
                    raise
                _log.warning(plain(f"Trying again after a failure in {what}: {describe(error)}"))
                headers = _s3_response(error).get("ResponseMetadata", {}).get("HTTPHeaders", {})
                asked = min(asked_wait(headers) or 0, LONGEST_PAUSE)
                time.sleep(max(pause * random.uniform(0.8, 1.2), asked))
        return action()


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


def s3_answer(error: BaseException) -> tuple[int | None, str | None]:
    """The HTTP status and the S3 code behind an error of s3fs."""
    response = _s3_response(error)
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status, response.get("Error", {}).get("Code")


def _s3_response(error: BaseException) -> dict[str, Any]:
    response = getattr(error.__cause__ or error, "response", None)
    return response if isinstance(response, dict) else {}


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, FileNotFoundError | FileExistsError | PermissionError):
        return False
    status, code = s3_answer(error)
    response = getattr(error, "response", None)
    status = status or getattr(response, "status_code", None) or getattr(error, "status", None)
    if code or isinstance(status, int):
        return status in _STATUSES or code in _CODES
    if any(kind.__name__ in _BROKEN_CONNECTIONS for kind in type(error).__mro__):
        return True
    return error.__cause__ is not None and _is_transient(error.__cause__)
