"""The workers of one machine: some for CPU tasks, and a leased one for each device."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from mm_assets.encoders.running.devices import lease, resolve_devices
from mm_assets.pipeline.executors.process import WorkerProcess
from mm_assets.pipeline.executors.worker import Cancelled, Worker
from mm_assets.pipeline.inputs import Inputs
from mm_assets.pipeline.progress import Progress
from mm_assets.threads import core_count

# Each task spreads its rows over all cores; several at once only hide their serial parts.
_SHARDS_AT_ONCE = 4
# Short rows are nearly all Python, which threads cannot share. This many pay for a process's start.
_ROWS_PER_PROCESS, _MOST_PROCESSES = 20_000, 16


class LocalPool:
    def __init__(self, inputs: Inputs, run_id: str, progress: Progress, rows: int = 0) -> None:
        """`rows` are those that its CPU tasks will read."""
        self._progress = progress
        self._closed = threading.Event()
        self._worker = Worker(inputs, run_id, self._advance, progress.note)
        processes = min(rows // _ROWS_PER_PROCESS, _MOST_PROCESSES, core_count())
        self._processes: dict[int, WorkerProcess] | None = {} if processes > 1 else None
        self._share = core_count() // max(1, processes)
        self._threads = ThreadPoolExecutor(
            processes if processes > 1 else min(_SHARDS_AT_ONCE, core_count())
        )
        self._queue: queue.SimpleQueue[tuple[Future, Callable[..., Any], tuple] | None]
        self._queue = queue.SimpleQueue()
        self._serving: list[threading.Thread] = []

    def submit(self, task: Callable[..., Any], *arguments: Any, on_device: bool = False) -> Future:
        if not on_device:
            return self._threads.submit(self._run, task, *arguments)
        assert self._devices
        future: Future = Future()
        self._queue.put((future, task, arguments))
        return future

    def device_count(self) -> int:
        return len(self._devices)

    def close(self) -> None:
        self._closed.set()
        self._queue.put(None)
        self._threads.shutdown(cancel_futures=True)
        for process in (self._processes or {}).values():
            process.close()
        for thread in list(self._serving):
            thread.join()

    def _run(self, task: Callable[..., Any], *arguments: Any) -> Any:
        if self._processes is None:
            return self._worker.run(task, *arguments)
        unstarted = WorkerProcess(replace(self._worker, threads=self._share))
        return self._processes.setdefault(threading.get_ident(), unstarted).run(task, *arguments)

    @cached_property
    def _devices(self) -> list[str]:
        """Started on first use, since finding a device imports torch."""
        devices = resolve_devices(self._worker.inputs.settings)
        for device in devices:
            threading.Thread(target=self._serve, args=(device, len(devices)), daemon=True).start()
        return devices

    def _advance(self, count: int) -> None:
        self._progress.advance(count)
        if self._closed.is_set():
            raise Cancelled

    def _serve(self, device: str, devices: int) -> None:
        # The lease comes before the first task, so a GPU that another build holds delays nothing.
        threads = max(1, core_count() // devices)
        worker = replace(self._worker, device=device, threads=threads, models={})
        with ExitStack() as stack:
            run: Callable[..., Any]
            try:
                stack.enter_context(lease(device, self._progress.note))
            except Exception as error:
                run = partial(_raise, error)
            else:
                alone = devices == 1
                run = (
                    worker.run if alone else stack.enter_context(closing(WorkerProcess(worker))).run
                )
            self._serving.append(threading.current_thread())
            while (item := self._queue.get()) and not self._closed.is_set():
                future, task, arguments = item
                try:
                    future.set_result(run(task, *arguments))
                except BaseException as error:
                    future.set_exception(error)
            self._queue.put(None)


def _raise(error: Exception, *_: Any) -> None:
    raise error
