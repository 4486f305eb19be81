"""The files that stay mapped, within one budget of file descriptors for the process."""

import logging
import os
import resource
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_MOST_MAPS = 30_000
"""Linux allows a process 65,530 maps by default."""

_everyones: "weakref.WeakSet[Maps[Any]]" = weakref.WeakSet()
_descriptors: set[object] = set()
"""A mark for each that is in use, also by a closed map that an unread sample keeps alive."""
_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def over_budget(more: int = 0) -> bool:
    """Each map keeps a file descriptor, and half of the process's allowance is left to others."""
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0] % (1 << 63)
    return len(_descriptors) + more > min(allowed // 2, _MOST_MAPS)


class Maps(Generic[T]):
    """Things of one kind that a cache has mapped. Dropping it closes them."""

    def __init__(self, descriptors: int, room: float) -> None:
        """Each takes `descriptors`. `room` is in bytes: a map keeps a local copy on disk."""
        self._each, self._room, self._warned = descriptors, room, False
        self._open: dict[Hashable, tuple[T, int]] = {}
        self._size = 0

    def get(self, key: Hashable, size: int, open_it: Callable[[], T]) -> T:
        if found := self._open.get(key):
            return found[0]
        with _lock:
            _everyones.add(self)
            self._make_room(size)
        mapped, marks = open_it(), {object() for _ in range(self._each)}
        _descriptors.update(marks)
        weakref.finalize(mapped, _descriptors.difference_update, marks)
        with _lock:
            self._close(key)  # Another thread may have been quicker.
            self._open[key], self._size = (mapped, size), self._size + size
        return mapped

    def close(self) -> None:
        with _lock:
            self._open, self._size = {}, 0

    def _make_room(self, size: int) -> None:
        while self._open and self._size + size > self._room:
            if not self._warned:
                self._warned = True
                logging.getLogger(__name__).warning(
                    "The release has more to read than local_copy_gb holds. Shuffled reading will "
                    "download files again and again; raise it."
                )
            self._close(next(iter(self._open)))
        while over_budget(self._each):
            fullest = max(_everyones, key=lambda maps: maps._each * len(maps._open))
            if not fullest._open:
                return
            fullest._close(next(iter(fullest._open)))

    def _close(self, key: Hashable) -> None:
        self._size -= self._open.pop(key, (None, 0))[1]
