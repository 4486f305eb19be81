"""A bounded map over threads, and lazy values that several threads may ask for."""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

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
