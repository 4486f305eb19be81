"""The workers of a Dask cluster. Dask gets every task at once, and places and retries it.

The pool adds what Dask lacks: it keeps tasks from workers that it has refused, counts a death
only against the task that was running, and fails when no fit worker comes.
"""

import asyncio
import contextlib
import itertools
import pickle
import re
import time
import uuid
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any

import distributed

from mm_assets.errors import CHANGED, ShardError, StoreError, WorkerError
from mm_assets.io.retries import describe
from mm_assets.pipeline.executors import dask_worker
from mm_assets.pipeline.executors.dask_worker import TOPIC, Order, OtherSource
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.worker import Unfit

_MARKS = "scratch/dask"
_DEATHS, _SHOWN = 3, 5
_LOOK_SECONDS, _PATIENCE_SECONDS = 0.5, 3
# Work is cut for at least this many devices, since a cluster may grow.
_LEAST_DEVICES = 4


def _entry_point() -> Callable[..., tuple[str, str, bytes]]:
    """A local function is sent as code, so neither Dask's scheduler nor this needs mm-assets."""

    def run(versions: dict[str, Any], order: bytes) -> tuple[str, str, bytes]:
        host = distributed.get_worker()
        # Waits for the scheduler to have it, in case the task kills this worker at once.
        event = [host.get_current_task(), "", "started", host.address]
        distributed.sync(host.loop, host.scheduler.log_event, topic=TOPIC, msg=event)
        try:
            from mm_assets.pipeline.executors.dask_worker import serve
        except ImportError as error:
            cause = f"cannot import mm-assets ({error}). Install it there"
            return host.address, "unfit", pickle.dumps(cause)
        return host.address, *serve(versions, order)

    return run


class DaskPool:
    """All of its state belongs to its client's event loop, where each task is a coroutine."""

    def __init__(self, inputs: Inputs, run_id: str, progress: Progress) -> None:
        self._inputs, self._progress = inputs, progress
        self._address, self._timeout = inputs.settings.dask_scheduler, inputs.settings.dask_timeout
        self._mark = f"{_MARKS}/{uuid.uuid4().hex}"
        self._order = partial(Order, inputs.pinned_settings, run_id, self._mark)
        self._listings = [TOPIC, inputs.store.location]
        self._numbers = itertools.count()
        self._starts: dict[str, list[str]] = {}
        """By Dask's key, the workers that have begun a task. All but the last have died at it."""
        self._refused: dict[str, str] = {}
        self._lacking_since: dict[bool, float] = {}
        try:
            self._client = distributed.Client(
                self._address, timeout=self._timeout, set_as_default=False, name="mm-assets"
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise WorkerError(
                f"No Dask scheduler answers at {self._address}: {describe(error).rstrip('.')}. "
                "Start one, or unset dask_scheduler to build on this machine."
            ) from None
        with contextlib.ExitStack() as stack:
            stack.callback(self._client.close)
            self._client.subscribe_topic(TOPIC, self._hear)
            self._client.sync(self._start)
            # The build holds the store's lock, so any other mark was left by one that died.
            for name in inputs.store.files.list(_MARKS):
                if re.fullmatch(f"{_MARKS}/[0-9a-f]{{32}}", name):
                    inputs.store.files.delete(name)
            inputs.store.files.write(self._mark, run_id.encode())
            self._client.set_metadata(self._listings, inputs.listings.packed())
            stack.pop_all()

    def submit(self, task: Callable[..., Any], *arguments: Any, on_device: bool = False) -> Future:
        running = self._run(self._order(task, arguments, on_device), next(self._numbers))
        return asyncio.run_coroutine_threadsafe(running, self._watcher.get_loop())

    def device_count(self) -> int:
        return max(_LEAST_DEVICES, len(self._fit[True]))

    def close(self) -> None:
        # Or the scheduler would keep the names of the source's files.
        if not self._watcher.done() and (scheduler := self._client.scheduler) is not None:
            forget = partial(scheduler.set_metadata, keys=self._listings, value=None)
            with contextlib.suppress(OSError):
                self._client.sync(forget, callback_timeout=_LOOK_SECONDS + 2)
        # The scheduler cancels the tasks of a client that has gone.
        self._client.close()
        with contextlib.suppress(StoreError, OSError):
            self._inputs.store.files.delete(self._mark)

    async def _start(self) -> None:
        await self._look()
        self._watcher = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        """Ends once the scheduler is lost."""
        with contextlib.suppress(OSError):
            while True:
                await self._look()
                await asyncio.sleep(_LOOK_SECONDS)

    async def _look(self) -> None:
        """Notices workers that have come, gone or run out of work."""
        if self._client.status != "running" or self._client.scheduler is None:
            raise ConnectionError
        used = {address for starts in self._starts.values() for address in starts}
        asking = self._client.scheduler.identity(n_workers=-1)
        self._cluster = await asyncio.wait_for(asking, self._timeout)
        workers = self._cluster["workers"]
        self._gone = used - workers.keys()
        self._refused = {a: cause for a, cause in self._refused.items() if a in workers}
        running = {a for a in workers if workers[a]["status"] == "running"} - self._refused.keys()
        # By `on_device`.
        self._fit = {
            False: running,
            True: {a for a in running if workers[a]["resources"].get("GPU")},
        }
        self._idle = {a for a in running if "executing" not in workers[a]["metrics"]["task_counts"]}
        self._lacking_since = {k: t for k, t in self._lacking_since.items() if not self._fit[k]}

    async def _run(self, order: Order, number: int) -> Any:
        starts: list[str] = []
        while True:
            if not (answer := await self._offer(order, number, starts)):
                continue
            address, kind, value = *answer[:2], pickle.loads(answer[2])
            if isinstance(value, OtherSource):
                # Who is right about the source? In a thread, as it may hash.
                await asyncio.to_thread(self._inputs.listings.expire)
                if fault := await asyncio.to_thread(order.source_fault, self._inputs):
                    raise ShardError(fault)
                seen = f"{str(value).replace(CHANGED, 'differs')} {dask_worker.SHARED_PATHS}"
                kind, value = "unfit", f"does not see the same source as the build: {seen}"
            elif isinstance(value, Unfit):
                kind, value = "unfit", f"says: {value}"
            if kind == "result":
                return value
            if kind == "error":
                raise value
            del starts[-1:]
            if address not in self._refused:
                self._refused[address] = f"The worker {address} {value.rstrip('.')}."
                self._progress.note(f"Refused. {self._refused[address]}")

    async def _offer(self, order: Order, number: int, starts: list[str]) -> tuple | None:
        """A worker's address and answer, or None if the task is to be offered again."""
        self._raise_if_stuck(order, starts)
        allowed, since = self._allowed(order), time.monotonic()
        key = f"{order.task.__name__.strip('<>')}-{uuid.uuid4().hex}"
        remote = self._client.submit(
            _entry_point(),
            dask_worker.VERSIONS,
            pickle.dumps(order),
            key=key,
            priority=-number,
            workers=allowed,
            resources={"GPU": 1} if order.on_device else None,
        )
        self._starts[key], answer = starts, asyncio.ensure_future(remote)
        try:
            while not (await asyncio.wait([answer], timeout=_LOOK_SECONDS))[0]:
                self._raise_if_stuck(order, starts)
                if starts and starts[-1] not in self._gone:
                    continue
                if allowed != self._allowed(order):
                    return None
                # Dask moves tasks only from a worker with more of them than threads, though it
                # runs one at a time on its GPU, and none once it has paused.
                idle = self._idle & self._fit[order.on_device]
                if idle and time.monotonic() - since > _PATIENCE_SECONDS:
                    self._idle.remove(idle.pop())
                    return None
            return answer.result()
        except distributed.KilledWorker:
            return None  # Dask also blames the tasks that were only waiting at a dead worker.
        except CancelledError:
            raise self._scheduler_lost() from None
        finally:
            del self._starts[key]
            answer.cancel()
            remote.release()

    def _allowed(self, order: Order) -> set[str] | None:
        """Dask takes an empty set for "any worker", so the scheduler's own address is in it."""
        if not self._refused:
            return None
        return {self._cluster["address"], *self._fit[order.on_device]} - self._refused.keys()

    def _hear(self, event: tuple[float, Any]) -> None:
        key, name, kind, value = event[1]
        if key not in self._starts:
            return
        if kind == "started":
            if starts := self._starts[key]:
                self._progress.note(f"The worker {starts[-1]} has gone. Its task goes to another.")
            starts.append(value)
        elif kind == "advance":
            self._progress.advance(value)
        else:
            self._progress.note(f"Worker {name}: {value}")

    def _raise_if_stuck(self, order: Order, starts: list[str]) -> None:
        if self._watcher.done() or self._client.status != "running":
            raise self._scheduler_lost()
        if len(dead := starts if starts and starts[-1] in self._gone else starts[:-1]) >= _DEATHS:
            where = f" of {one.shard.path}" if (one := order.given(PartitionState)) else ""
            raise WorkerError(
                f"{_DEATHS} workers died at one task{where}, the last being "
                f"{dead[-1]}. Their logs say why; if it was memory, raise --memory-limit or lower "
                "max_vision_patch_tokens. Finished work is kept."
            )
        if self._fit[order.on_device]:
            return
        wanted = "a fit worker" + " with a GPU resource" * order.on_device
        if order.on_device not in self._lacking_since:
            self._lacking_since[order.on_device] = time.monotonic()
            self._progress.note(f"Waiting up to {self._timeout:g} s for {wanted}.")
        elif time.monotonic() - self._lacking_since[order.on_device] >= self._timeout:
            workers, option = self._cluster["workers"], ' --resources "GPU=1"' * order.on_device
            paused = [a for a in workers if workers[a]["status"] == "paused"]
            causes = [
                *self._refused.values(),
                *(f"The worker {a} is short of memory." for a in paused),
            ]
            raise WorkerError(
                f"For {self._timeout:g} s the Dask scheduler at {self._address} has lacked "
                f"{wanted} ({len(workers)} connected, {len(self._refused)} refused).\n"
                + "".join(f"{cause}\n" for cause in causes[:_SHOWN])
                + f"Start one with `dask worker {self._address}{option}`, or raise dask_timeout. "
                "Finished work is kept."
            )

    def _scheduler_lost(self) -> WorkerError:
        return WorkerError(
            f"The Dask scheduler at {self._address} has gone, or cancelled this build's tasks. "
            "Build again once it is back; finished work is kept."
        )
