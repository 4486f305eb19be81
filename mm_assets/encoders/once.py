"""Lazy values that several threads may ask for."""

import functools
import threading
from collections.abc import Callable
from typing import TypeVar

Owner = TypeVar("Owner")
Value = TypeVar("Value")


def once(method: Callable[[Owner], Value]) -> Callable[[Owner], Value]:
    """Runs a method once for each object; other callers wait for it. A failure is not kept."""
    name = f"_{method.__name__}_value"

    @functools.wraps(method)
    def remembered(owner: Owner) -> Value:
        attributes = vars(owner)
        with attributes.setdefault(f"{name}_lock", threading.Lock()):
            if name not in attributes:
                attributes[name] = method(owner)
            return attributes[name]

    return remembered
