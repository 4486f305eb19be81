"""Opens a pool of workers. Unless the settings name a cluster, they are this machine's.

A machine has a thread pool for CPU tasks, and one with a thread for each device. Where threads
would hold each other up, each hands its tasks to a process of its own.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any

from mm_assets.encoders.running.devices import lease, resolve_devices
from mm_assets.errors import SettingsError
from mm_assets.pipeline.executors.process import IdleProcesses
from mm_assets.pipeline.inputs import Inputs
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.worker import Cancelled, Pool, Worker
from mm_assets.threads import core_count

# Each task spreads its rows over all cores; several at once only hide their serial parts.
_TASKS_AT_ONCE = 4
# Short rows are nearly all Python, which threads cannot share. This many pay for a process's start.
ROWS_PER_PROCESS, _MOST_PROCESSES = 20_000, 16


def open_pool(
    inputs: Inputs,
    run_id: str,
    progress: Progress,
    rows: int = 0,
    idle: IdleProcesses | None = None,
) -> AbstractContextManager[Pool]:
    """`rows` are those that its CPU tasks will read, if processes would speed them up."""
    if inputs.settings.dask_scheduler is None:
        return closing(LocalPool(inputs, run_id, progress, rows, idle))
    if find_spec("distributed") is None:
        raise SettingsError('dask_scheduler needs Dask. Install "mm-assets[dask]".')
    from mm_assets.pipeline.executors.dask_pool import DaskPool

    return closing(DaskPool(inputs, run_id, progress))


class LocalPool:
    def __init__(
        self,
        inputs: Inputs,
        run_id: str,
        progress: Progress,
        rows: int = 0,
        idle: IdleProcesses | None = None,
        apart: bool = False,
    ) -> None:
        """`apart` gives every task a process, for a caller that has work of its own meanwhile."""
        self._progress, self._apart, self._closed = progress, apart, False
        self._worker = Worker(inputs, run_id, self._advance, progress.note)
        self._thread, self._held = threading.local(), ExitStack()
        self._idle = idle or self._held.enter_context(closing(IdleProcesses()))
        processes = min(rows // ROWS_PER_PROCESS, _MOST_PROCESSES, core_count())
        if processes > 1 or apart:
            # Or the pool's threads would work them out, beside this one.
            _ = inputs.pinned_settings
        at_once = 1 if apart else min(_TASKS_AT_ONCE, core_count())
        threads = processes if processes > 1 else at_once
        self._for_cpu = ThreadPoolExecutor(threads, "cpu", self._start, (["cpu"], processes))
        self._for_devices: ThreadPoolExecutor | None = None

    def submit(self, task: Callable[..., Any], *arguments: Any, on_device: bool = False) -> Future:
        if on_device and not self._for_devices:
            count = self.device_count()
            self._for_devices = ThreadPoolExecutor(
                count, "device", self._start, (self._devices, count)
            )
        executor = (on_device and self._for_devices) or self._for_cpu
        return executor.submit(lambda: self._thread.run(task, *arguments))

    def device_count(self) -> int:
        return len(self._devices)

    def close(self) -> None:
        self._closed = True
        with self._held:
            for executor in filter(None, (self._for_cpu, self._for_devices)):
                executor.shutdown(cancel_futures=True)

    @cached_property
    def _devices(self) -> list[str]:
        """Found on first use, since finding a device imports torch."""
        return resolve_devices(self._worker.inputs.settings)

    def _start(self, devices: list[str], processes: int) -> None:
        """Runs before a thread takes any task, so a GPU that another build holds delays none."""
        try:
            beat = partial(self._advance, 0)
            device = self._held.enter_context(lease(devices, self._progress.note, beat))
        except Exception as error:
            self._thread.run = partial(_raise, error)
            return
        threads = max(1, core_count() // max(1, processes))
        worker = replace(self._worker, device=device, threads=threads, models={})
        if processes > 1 or self._apart:
            self._thread.run = self._held.enter_context(self._idle.lend(worker)).run
        else:
            self._thread.run = worker.run

    def _advance(self, count: int) -> None:
        self._progress.advance(count)
        if self._closed:
            raise Cancelled


def _raise(error: Exception, *_: Any) -> None:
    raise error
