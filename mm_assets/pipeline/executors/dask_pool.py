"""The workers of a Dask cluster.

Dask carries each task, but the pool chooses the worker, and only when that one has a thread free.
Left to itself, Dask deals out all tasks that need a resource at once, which undoes "largest
first", and would hand a task again to a worker that has been refused.
"""

import contextlib
import itertools
import pickle
import queue
import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import distributed

from mm_assets.errors import CHANGED, ShardError, StoreError, WorkerError
from mm_assets.io.retries import describe
from mm_assets.pipeline.executors.dask_worker import TOPIC, VERSIONS, Order, serve, source_fault
from mm_assets.pipeline.inputs import Chain, Inputs
from mm_assets.pipeline.progress import Progress

_MARKS = "scratch/dask"
_RESOURCE = "GPU"
_CPU_TASKS_AT_ONCE = 4
_DEATHS = 3
_LOOK_SECONDS = 0.5
_SHOWN = 5


@dataclass(eq=False)
class _Job:
    order: Order
    future: Future
    deaths: int = 0


@dataclass(frozen=True, eq=False)
class _Attempt:
    job: _Job
    address: str
    remote: distributed.Future
    sent_at: float


@dataclass(frozen=True)
class _Call:
    """Unpickling it runs the task. So the scheduler sees only bytes, and needs no mm-assets."""

    order: Order

    def __reduce__(self) -> tuple[Any, ...]:
        return serve, (VERSIONS, pickle.dumps(self.order))


class DaskPool:
    """All of its state belongs to one thread, which others reach through `_inbox`."""

    def __init__(self, inputs: Inputs, run_id: str, progress: Progress) -> None:
        self._inputs, self._progress = inputs, progress
        self._address = inputs.settings.dask_scheduler
        self._id = uuid.uuid4().hex
        self._mark = f"{_MARKS}/{self._id}"
        self._order = partial(Order, inputs.pinned_settings, run_id, self._mark)
        self._numbers = itertools.count()
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        # By `on_device`.
        self._waiting: dict[bool, deque[_Job]] = {False: deque(), True: deque()}
        self._unserved_since: dict[bool, float] = {}
        self._attempts: set[_Attempt] = set()
        self._started: set[str] = set()
        self._stalls: Counter[str] = Counter()
        self._refused: dict[str, str] = {}
        self._workers: dict[str, Any] = {}
        self._looked_at = 0.0
        self._failure: BaseException | None = None
        with contextlib.ExitStack() as stack:
            self._client = self._connect()
            stack.callback(self._client.close)
            self._client.subscribe_topic(TOPIC, self._hear)
            self._look()
            # The build holds the store's lock, so any other mark was left by one that died.
            for name in inputs.store.files.list(_MARKS):
                inputs.store.files.delete(name)
            inputs.store.files.write(self._mark, run_id.encode())
            stack.pop_all()
        self._thread = threading.Thread(target=self._run, name="dask-pool", daemon=True)
        self._thread.start()

    def submit(self, task: Callable[..., Any], *arguments: Any, on_device: bool = False) -> Future:
        job = _Job(self._order(task, arguments, on_device), Future())
        self._inbox.put(partial(self._waiting[on_device].append, job))
        return job.future

    def device_count(self) -> int:
        return max(1, len(self._candidates(on_device=True)))

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()
        # The scheduler cancels the tasks of a client that has gone.
        self._client.close()
        with contextlib.suppress(StoreError, OSError):
            self._inputs.store.files.delete(self._mark)

    def _connect(self) -> distributed.Client:
        timeout = self._inputs.settings.dask_timeout
        try:
            return distributed.Client(
                self._address, timeout=timeout, set_as_default=False, name="mm-assets"
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise WorkerError(
                f"No Dask scheduler answers at {self._address}: {describe(error).rstrip('.')}. "
                "Start one, or unset dask_scheduler to build on this machine."
            ) from None

    def _run(self) -> None:
        while True:
            try:
                with contextlib.suppress(queue.Empty):
                    if (action := self._inbox.get(timeout=_LOOK_SECONDS)) is None:
                        return
                    action()
                if self._failure is None:
                    if time.monotonic() - self._looked_at >= _LOOK_SECONDS:
                        self._look()
                    self._hand_out()
            except BaseException as error:
                self._failure = self._failure or error
            if self._failure:
                jobs = [*self._waiting[False], *self._waiting[True]]
                for job in [*jobs, *(attempt.job for attempt in self._attempts)]:
                    job.future.set_exception(self._failure)
                self._attempts.clear()
                for waiting in self._waiting.values():
                    waiting.clear()

    def _look(self) -> None:
        """Notices workers that have come and gone, and work that nobody is there to do."""
        client, timeout = self._client, self._inputs.settings.dask_timeout
        if client.status != "running" or client.scheduler is None:
            raise self._scheduler_lost()
        try:
            found = client.sync(client.scheduler.identity, n_workers=-1, callback_timeout=timeout)
        except OSError:
            raise self._scheduler_lost() from None
        self._workers, self._looked_at = found["workers"], time.monotonic()
        self._refused = {a: cause for a, cause in self._refused.items() if a in self._workers}
        for attempt in [a for a in self._attempts if a.address not in self._workers]:
            attempt.remote.cancel()
            self._bury(attempt)
        for attempt in [a for a in self._attempts if a.remote.key not in self._started]:
            if self._looked_at - attempt.sent_at >= timeout:
                self._take_back(attempt)
        for on_device, waiting in self._waiting.items():
            wanted = waiting or any(a.job.order.on_device == on_device for a in self._attempts)
            if not wanted or self._candidates(on_device):
                self._unserved_since.pop(on_device, None)
            elif on_device not in self._unserved_since:
                self._unserved_since[on_device] = self._looked_at
                self._progress.note(f"Waiting up to {timeout:g} s for {_wanted(on_device)}.")
            elif self._looked_at - self._unserved_since[on_device] >= timeout:
                raise self._nobody(on_device)

    def _take_back(self, attempt: _Attempt) -> None:
        """Its worker has paused, or another client's task holds the thread or the GPU."""
        attempt.remote.cancel()
        self._attempts.remove(attempt)
        self._waiting[attempt.job.order.on_device].appendleft(attempt.job)
        self._stalls[attempt.address] += 1
        self._progress.note(
            f"The worker {attempt.address} is too busy to start a task, which is offered again."
        )

    def _candidates(self, on_device: bool) -> dict[str, Any]:
        return {
            address: worker
            for address, worker in self._workers.items()
            if address not in self._refused
            and worker["status"] == "running"
            and (_gpus(worker) or not on_device)
        }

    def _hand_out(self) -> None:
        busy = Counter((a.address, a.job.order.on_device) for a in self._attempts)

        def room(address: str, on_device: bool) -> int:
            worker = self._workers[address]
            threads = worker["nthreads"]
            # One thread is kept for the GPU, unless it is the only one.
            for_cpu = min(_CPU_TASKS_AT_ONCE, max(1, threads - bool(_gpus(worker))))
            free = threads - busy[address, True] - busy[address, False]
            return min(free, (1 if on_device else for_cpu) - busy[address, on_device])

        # CPU tasks first: an assembly turns checkpoints into a finished shard, and is short.
        for on_device, waiting in self._waiting.items():
            candidates = self._candidates(on_device) if waiting else {}
            while waiting and (free := [a for a in candidates if room(a, on_device) > 0]):
                address = min(
                    free, key=lambda a: (self._stalls[a], busy[a, False], _gpus(candidates[a]))
                )
                self._send(waiting[0], address)
                waiting.popleft()
                busy[address, on_device] += 1

    def _send(self, job: _Job, address: str) -> None:
        on_device = job.order.on_device
        name = job.order.task.__name__.strip("<>")
        remote = self._client.submit(
            pickle.loads,
            pickle.dumps(_Call(job.order)),
            key=f"{name}-{self._id}-{next(self._numbers)}",
            workers=[address],
            # All of them: a process has one model, which another build must not swap meanwhile.
            resources={_RESOURCE: _gpus(self._workers[address])} if on_device else None,
        )
        attempt = _Attempt(job, address, remote, time.monotonic())
        self._attempts.add(attempt)
        threading.Thread(target=self._await, args=(attempt,), daemon=True).start()

    def _await(self, attempt: _Attempt) -> None:
        try:
            kind, packed = attempt.remote.result()
            value = pickle.loads(packed)
            # Who is right about the source? Here and not on the pool's thread, as it may hash.
            if kind == "other source":
                if fault := source_fault(self._inputs, attempt.job.order.arguments):
                    kind, value = "error", ShardError(fault)
                else:
                    kind, value = "unfit", self._other_source(value)
        except distributed.KilledWorker:
            kind, value = "died", None
        except ImportError as error:
            kind, value = "unfit", f"cannot import mm-assets ({error}). Install it there"
        except CancelledError:
            kind, value = "error", self._scheduler_lost()
        except BaseException as error:
            kind, value = "error", error
        self._inbox.put(partial(self._settle, attempt, kind, value))

    def _settle(self, attempt: _Attempt, kind: str, value: Any) -> None:
        if attempt not in self._attempts:
            return
        if kind == "died":
            self._bury(attempt)
            return
        self._attempts.remove(attempt)
        job = attempt.job
        if kind == "result":
            job.future.set_result(value)
        elif kind == "error":
            job.future.set_exception(value)
        else:
            self._waiting[job.order.on_device].appendleft(job)
            if attempt.address not in self._refused:
                self._refused[attempt.address] = f"The worker {attempt.address} {value}."
                self._progress.note(f"Refused. {self._refused[attempt.address]}")

    def _bury(self, attempt: _Attempt) -> None:
        job = attempt.job
        job.deaths += 1
        if job.deaths == _DEATHS:
            chains = [argument for argument in job.order.arguments if isinstance(argument, Chain)]
            where = "".join(f" of {chain.shard.path}" for chain in chains)
            raise WorkerError(
                f"{_DEATHS} workers died at one task{where}, the last being {attempt.address}. "
                "Their logs say why; if it was memory, raise --memory-limit or lower "
                "max_vision_patch_tokens. Finished work is kept."
            )
        self._attempts.remove(attempt)
        self._waiting[job.order.on_device].appendleft(job)
        self._progress.note(f"The worker {attempt.address} has gone. Its task goes to another.")

    def _hear(self, event: tuple[float, Any]) -> None:
        key, kind, value = event[1]
        if self._id in key and kind == "started":
            self._inbox.put(partial(self._started.add, key))
        elif self._id in key:
            (self._progress.advance if kind == "advance" else self._progress.note)(value)

    def _other_source(self, fault: str) -> str:
        seen = fault.replace(CHANGED, "differs")
        return (
            f"does not see the same source as the build: {seen} Use a bucket, or a file system "
            "that every machine mounts at the same path"
        )

    def _scheduler_lost(self) -> WorkerError:
        return WorkerError(
            f"The Dask scheduler at {self._address} has gone, or cancelled this build's tasks. "
            "Build again once it is back; finished work is kept."
        )

    def _nobody(self, on_device: bool) -> WorkerError:
        paused = [a for a, worker in self._workers.items() if worker["status"] == "paused"]
        causes = [*self._refused.values(), *(f"The worker {a} is short of memory." for a in paused)]
        option = f' --resources "{_RESOURCE}=1"' if on_device else ""
        return WorkerError(
            "\n".join(
                [
                    f"For {self._inputs.settings.dask_timeout:g} s the Dask scheduler at "
                    f"{self._address} has lacked {_wanted(on_device)} "
                    f"({len(self._workers)} connected, {len(self._refused)} refused).",
                    *causes[:_SHOWN],
                    f"Start one with `dask worker {self._address}{option}`, or raise dask_timeout. "
                    "Finished work is kept.",
                ]
            )
        )


def _gpus(worker: dict[str, Any]) -> float:
    return worker["resources"].get(_RESOURCE, 0)


def _wanted(on_device: bool) -> str:
    return f"a fit worker with a {_RESOURCE} resource" if on_device else "a fit worker"
