"""What a task is given, and what a pool of workers offers."""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from mm_assets.encoders.running.devices import describe, within_memory, working_precision
from mm_assets.errors import MMAssetsError, WorkerError
from mm_assets.pipeline.inputs import Inputs
from mm_assets.store.receipts import TaskSpec
from mm_assets.threads import core_count

Loaded = TypeVar("Loaded")
Item = TypeVar("Item")
_REPORT_SECONDS = 0.01


class Cancelled(Exception):
    """Raised inside a task, by `advance`, once its build has ended."""


class Unfit(WorkerError):
    """This worker cannot do the build's tasks, though another may."""


@dataclass(frozen=True)
class Worker:
    inputs: Inputs
    run_id: str
    advance: Callable[[int], None] = lambda count: None
    note: Callable[[str], None] = lambda text: None
    device: str = "cpu"
    threads: int = field(default_factory=core_count)
    models: dict[str, Any] = field(default_factory=dict)
    """The model on the device, by fingerprint. A pool passes the same dict to task after task."""
    only_checks: bool = False
    """As an audit's, which leaves no note that a later build would follow."""

    def run(self, task: Callable[..., Any], *arguments: Any) -> Any:
        return task(self, *arguments)

    def counting(self, rows: Iterable[Item]) -> Iterator[Item]:
        """Reports rows as they are taken, but no more often than is worth the time."""
        unreported, due = 0, 0.0
        for row in rows:
            yield row
            unreported += 1
            if (now := time.monotonic()) >= due:
                self.advance(unreported)
                unreported, due = 0, now + _REPORT_SECONDS
        self.advance(unreported)

    def require_contract(self, kind: str | None, spec: TaskSpec) -> None:
        try:
            found = kind and self.inputs.contract(kind).fingerprint
        except (MMAssetsError, PermissionError) as error:
            raise Unfit(str(error)) from None
        if kind and found and found != spec.inputs[kind]:
            raise Unfit(
                f"A worker's {kind} has fingerprint {found[:12]}, but the build's has "
                f"{spec.inputs[kind][:12]}. Give every worker the same checkpoint."
            )

    def warm(self, kind: str, load: Callable[[str], Loaded]) -> Loaded:
        fingerprint = self.inputs.contract(kind).fingerprint
        if fingerprint not in self.models:
            self.models.clear()
            precision = self.inputs.settings.precision
            if working_precision(self.device, precision) != precision:
                self.note(
                    f"{describe(self.device)} has no {precision} arithmetic, so it computes in "
                    "float32. What is stored has the same type and fingerprint."
                )
            with within_memory(self.device, f"The {kind}", "Free it, or choose another device."):
                self.models[fingerprint] = load(self.device)
        return self.models[fingerprint]


class Pool(Protocol):
    def submit(self, task: Callable[..., Any], *arguments: Any, on_device: bool = False) -> Future:
        """Runs `task(worker, *arguments)`. Tasks start in about this order, and may run twice."""

    def device_count(self) -> int: ...

    def close(self) -> None:
        """Cancels what has not finished."""
