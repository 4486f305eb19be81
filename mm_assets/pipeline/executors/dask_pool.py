"""The workers of a Dask cluster.

Dask carries each task, but the pool chooses the worker, and only when that one has a thread free.
Left to itself, Dask deals out all tasks that need a resource at once, so some wait behind a long
one whatever their priority, and it retries a task on the very worker that has been refused.
"""

import asyncio
import contextlib
import pickle
import re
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
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.progress import Progress

_MARKS = "scratch/dask"
_RESOURCE = "GPU"
_CPU_TASKS_AT_ONCE = 4
_DEATHS = 3
_LOOK_SECONDS = 0.5
_SHOWN = 5


@dataclass(frozen=True)
class _Call:
    """Unpickling it runs the task. So the scheduler sees only bytes, and needs no mm-assets."""

    order: Order

    def __reduce__(self) -> tuple[Any, ...]:
        return serve, (VERSIONS, pickle.dumps(self.order))


class DaskPool:
    """All of its state belongs to its client's event loop, where each task is a coroutine."""

    def __init__(self, inputs: Inputs, run_id: str, progress: Progress) -> None:
        self._inputs, self._progress = inputs, progress
        self._address = inputs.settings.dask_scheduler
        self._id = uuid.uuid4().hex
        self._mark = f"{_MARKS}/{self._id}"
        self._order = partial(Order, inputs.pinned_settings, run_id, self._mark)
        # By `on_device`. A turn ends with a worker's address and its count of GPUs.
        self._turns: dict[bool, deque[asyncio.Future]] = {False: deque(), True: deque()}
        self._unserved_since: dict[bool, float] = {}
        self._busy: Counter[tuple[str, bool]] = Counter()
        self._started: set[str] = set()
        self._stalls: Counter[str] = Counter()
        self._refused: dict[str, str] = {}
        self._workers: dict[str, Any] = {}
        with contextlib.ExitStack() as stack:
            self._client = self._connect()
            stack.callback(self._client.close)
            self._client.subscribe_topic(TOPIC, self._hear)
            self._client.sync(self._start)
            # The build holds the store's lock, so any other mark was left by one that died.
            for name in inputs.store.files.list(_MARKS):
                if re.fullmatch(f"{_MARKS}/[0-9a-f]{{32}}", name):
                    inputs.store.files.delete(name)
            inputs.store.files.write(self._mark, run_id.encode())
            stack.pop_all()

    def submit(self, task: Callable[..., Any], *arguments: Any, on_device: bool = False) -> Future:
        order = self._order(task, arguments, on_device)
        return asyncio.run_coroutine_threadsafe(self._run(order), self._watcher.get_loop())

    def device_count(self) -> int:
        return max(1, len(self._candidates(on_device=True)))

    def close(self) -> None:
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

    async def _start(self) -> None:
        await self._look()
        self._watcher = asyncio.create_task(self._watch())

    async def _watch(self) -> WorkerError:
        """Ends with the failure that ends every task."""
        try:
            while True:
                await asyncio.sleep(_LOOK_SECONDS)
                await self._look()
        except WorkerError as error:
            return error

    async def _look(self) -> None:
        """Notices workers that have come and gone, and work that nobody is there to do."""
        client, timeout = self._client, self._inputs.settings.dask_timeout
        if client.status != "running" or client.scheduler is None:
            raise self._scheduler_lost()
        try:
            found = await asyncio.wait_for(client.scheduler.identity(n_workers=-1), timeout)
        except OSError:
            raise self._scheduler_lost() from None
        self._workers = found["workers"]
        self._refused = {a: cause for a, cause in self._refused.items() if a in self._workers}
        for on_device, turns in self._turns.items():
            wanted = turns or any(kind == on_device for _, kind in +self._busy)
            if not wanted or self._candidates(on_device):
                self._unserved_since.pop(on_device, None)
            elif on_device not in self._unserved_since:
                self._unserved_since[on_device] = time.monotonic()
                self._progress.note(f"Waiting up to {timeout:g} s for {_wanted(on_device)}.")
            elif time.monotonic() - self._unserved_since[on_device] >= timeout:
                raise self._nobody(on_device)
        self._hand_out()

    def _candidates(self, on_device: bool) -> dict[str, Any]:
        return {
            address: worker
            for address, worker in self._workers.items()
            if address not in self._refused
            and worker["status"] == "running"
            and (_gpus(worker) or not on_device)
        }

    def _hand_out(self) -> None:
        busy = self._busy

        def room(address: str, on_device: bool) -> int:
            worker = self._workers[address]
            threads = worker["nthreads"]
            # One thread is kept for the GPU, unless it is the only one.
            for_cpu = min(_CPU_TASKS_AT_ONCE, max(1, threads - bool(_gpus(worker))))
            free = threads - busy[address, True] - busy[address, False]
            return min(free, (1 if on_device else for_cpu) - busy[address, on_device])

        # CPU tasks first: an assembly turns checkpoints into a finished shard, and is short.
        for on_device, turns in self._turns.items():
            candidates = self._candidates(on_device) if turns else {}
            while turns and (free := [a for a in candidates if room(a, on_device) > 0]):
                address = min(
                    free, key=lambda a: (self._stalls[a], busy[a, False], _gpus(candidates[a]))
                )
                turns.popleft().set_result((address, _gpus(candidates[address])))
                busy[address, on_device] += 1

    async def _run(self, order: Order) -> Any:
        turns, deaths = self._turns[order.on_device], 0
        turns.append(turn := asyncio.get_running_loop().create_future())
        while True:
            self._hand_out()
            await asyncio.wait([turn, self._watcher], return_when=asyncio.FIRST_COMPLETED)
            if self._watcher.done():
                raise self._watcher.result()
            address, gpus = turn.result()
            try:
                kind, value = await self._attempt(order, address, gpus)
            finally:
                self._busy[address, order.on_device] -= 1
                # Not at once: a task that must run again takes its place in front first.
                turn.get_loop().call_soon(self._hand_out)
            if kind == "result":
                return value
            if kind == "error":
                raise value
            if kind == "died":
                if (deaths := deaths + 1) == _DEATHS:
                    raise _deadly(order, address)
                self._progress.note(f"The worker {address} has gone. Its task goes to another.")
            elif kind == "stalled":
                self._stalls[address] += 1
                self._progress.note(
                    f"The worker {address} is too busy to start a task, which is offered again."
                )
            elif address not in self._refused:
                self._refused[address] = f"The worker {address} {value}."
                self._progress.note(f"Refused. {self._refused[address]}")
            turns.appendleft(turn := turn.get_loop().create_future())

    async def _attempt(self, order: Order, address: str, gpus: float) -> tuple[str, Any]:
        """Answers `result`, `error`, `unfit`, `died` or `stalled`."""
        remote = self._client.submit(
            pickle.loads,
            pickle.dumps(_Call(order)),
            key=f"{order.task.__name__.strip('<>')}-{self._id}-{uuid.uuid4().hex}",
            workers=[address],
            # All of them: a process has one model, which another build must not swap meanwhile.
            resources={_RESOURCE: gpus} if order.on_device else None,
        )
        answer = asyncio.ensure_future(remote)
        deadline = time.monotonic() + self._inputs.settings.dask_timeout
        try:
            while not (await asyncio.wait([answer], timeout=_LOOK_SECONDS))[0]:
                if self._watcher.done():
                    return "error", self._watcher.result()
                if address not in self._workers:
                    return "died", None
                # Its worker has paused, or another client's task holds the thread or the GPU.
                if remote.key not in self._started and time.monotonic() >= deadline:
                    return "stalled", None
            kind, packed = answer.result()
        except distributed.KilledWorker:
            return "died", None
        except ImportError as error:
            return "unfit", f"cannot import mm-assets ({error}). Install it there"
        except CancelledError:
            return "error", self._scheduler_lost()
        finally:
            answer.cancel()
            remote.release()
        if kind != "other source":
            return kind, pickle.loads(packed)
        # Who is right about the source? In a thread, as it may hash.
        if fault := await asyncio.to_thread(source_fault, self._inputs, order.arguments):
            return "error", ShardError(fault)
        seen = pickle.loads(packed).replace(CHANGED, "differs")
        return "unfit", (
            f"does not see the same source as the build: {seen} Use a bucket, or a file system "
            "that every machine mounts at the same path"
        )

    def _hear(self, event: tuple[float, Any]) -> None:
        key, kind, value = event[1]
        if self._id in key and kind == "started":
            self._started.add(key)
        elif self._id in key:
            (self._progress.advance if kind == "advance" else self._progress.note)(value)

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


def _deadly(order: Order, address: str) -> WorkerError:
    where = "".join(f" of {a.shard.path}" for a in order.arguments if isinstance(a, PartitionState))
    return WorkerError(
        f"{_DEATHS} workers died at one task{where}, the last being {address}. "
        "Their logs say why; if it was memory, raise --memory-limit or lower "
        "max_vision_patch_tokens. Finished work is kept."
    )


def _gpus(worker: dict[str, Any]) -> float:
    return worker["resources"].get(_RESOURCE, 0)


def _wanted(on_device: bool) -> str:
    return f"a fit worker with a {_RESOURCE} resource" if on_device else "a fit worker"
