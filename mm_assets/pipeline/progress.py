"""How far a build is. Workers count from any thread; watchers hear it on the build's own."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from datetime import timedelta
from typing import Protocol

_SECONDS_BETWEEN_SHOWS = 0.25
_FIRST_LINE_SECONDS, _LINE_SECONDS = 3.0, 30.0


@dataclass(frozen=True)
class Position:
    stage: str
    unit: str
    done: int
    total: int | None
    """None while it is unknown, as an iterator's length is."""
    seconds: float

    def __str__(self) -> str:
        """Always with the time so far, since one batch can hold the count still for minutes."""
        if self.total is None:
            return f"{self.done:,} {self.unit} so far, in {_clock(self.seconds)}"
        taken = f"{self.done:,}/{self.total:,} {self.unit} in {_clock(self.seconds)}"
        if self.done in (0, self.total):
            return taken
        return f"{taken}, {_clock(self.seconds * (self.total - self.done) / self.done)} left"


def _clock(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))


class Watcher(Protocol):
    def show(self, position: Position) -> None: ...

    def note(self, text: str, /) -> None: ...


class Lines:
    """A watcher for a log, which gets a line now and then."""

    def __init__(self, write: Callable[[str], None], warn: Callable[[str], None]) -> None:
        self._write, self.note = write, warn
        self._written: dict[str, float] = {}

    def show(self, position: Position) -> None:
        last = self._written.get(position.stage, 0)
        pause = min(max(last, _FIRST_LINE_SECONDS), _LINE_SECONDS)
        if position.done == position.total or position.seconds - last >= pause:
            self._written[position.stage] = position.seconds
            self._write(f"{position.stage}: {position}")


class Progress:
    def __init__(self, *watchers: Watcher) -> None:
        self._watchers = watchers
        self._lock = threading.Lock()
        self._notes: deque[str] = deque()
        self._task: tuple[str, str, int | None, float] | None = None
        self._done, self._due = 0, 0.0

    def start(self, stage: str, total: int | None, unit: str) -> None:
        with self._lock:
            self._task, self._done = (stage, unit, total, time.monotonic()), 0
        self._due = 0.0
        self.tick()

    def finish(self) -> None:
        """Ends a task whose total was not known for sure."""
        if self._task:
            stage, unit, _, started = self._task
            self._task = stage, unit, self._done, started
        self.tick()

    def advance(self, count: int) -> None:
        with self._lock:
            self._done += count

    def note(self, text: str) -> None:
        self._notes.append(text)

    def say(self, text: str) -> None:
        """`note`, from the build's own thread, where it can be passed on at once."""
        self.note(text)
        self.tick()

    def wait_for(self, future: Future) -> None:
        while not wait([future], timeout=0.5).done:
            self.tick()
        self.tick()

    def tick(self) -> None:
        """Watchers hear every task's start and end, and what lies between a few times a second."""
        while self._notes:
            text = self._notes.popleft()
            for watcher in self._watchers:
                watcher.note(text)
        if self._task:
            stage, unit, total, started = self._task
            # A task that is tried again counts some of its work twice.
            done = self._done if total is None else min(self._done, total)
            if (now := time.monotonic()) >= self._due or done == total:
                self._due = now + _SECONDS_BETWEEN_SHOWS
                for watcher in self._watchers:
                    watcher.show(Position(stage, unit, done, total, now - started))
            if done == total:
                self._task = None
