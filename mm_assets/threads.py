"""A bounded map over threads, and lazy values that several threads may ask for."""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_ahead(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    threads: int,
    ahead: int,
    is_quick: Callable[[Item], bool] = lambda _: False,
) -> Generator[Result]:
    """`map`, in order, with at most `ahead` items started and not yet taken.

    Quick items run in this thread, since handing one over would cost more than it does.
    """
    pool = ThreadPoolExecutor(threads)
    started: deque[Future[Result]] = deque()
    try:
        for item in items:
            if not started and is_quick(item):
                yield function(item)
                continue
            started.append(pool.submit(function, item))
            if len(started) >= ahead:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class lazy(Generic[Result]):
    """A `cached_property` without the lock that Python 3.11 takes, for objects made by the row."""

    def __init__(self, method: Callable[[Any], Result]) -> None:
        self._method, self.__doc__ = method, method.__doc__

    def __get__(self, owner: Any, kind: object = None) -> Result:
        if owner is None:
            return self  # type: ignore[return-value]
        value = owner.__dict__[self._method.__name__] = self._method(owner)
        return value


def once(method: Callable[[Item], Result]) -> Callable[[Item], Result]:
    """Runs a method once for each object; other callers wait for it. A failure is not kept."""
    name = f"_{method.__name__}_value"

    @functools.wraps(method)
    def remembered(owner: Item) -> Result:
        attributes = vars(owner)
        with attributes.setdefault(f"{name}_lock", threading.Lock()):
            if name not in attributes:
                attributes[name] = method(owner)
            return attributes[name]

    return remembered
