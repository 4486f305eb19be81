"""What runs inside a Dask worker: it checks that it is fit for a task, and then runs it."""

import pickle
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib.metadata import version
from typing import Any, NoReturn

from distributed import get_worker

from mm_assets.encoders.running.devices import lease, resolve_devices
from mm_assets.errors import CHANGED, MMAssetsError, ShardError, WorkerError
from mm_assets.pipeline.executors.worker import Cancelled, Worker
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.steps import graph_overlay, source_shards
from mm_assets.pipeline.steps.order import STAGES
from mm_assets.pipeline.steps.stage import Stage
from mm_assets.settings import Settings
from mm_assets.store.receipts import TaskSpec

TOPIC = "mm-assets"
# Read at import: a worker that outlives an upgrade still runs the old code.
VERSIONS = {"mm-assets": version("mm-assets"), **{s.name: s.version for s in STAGES.values()}}
_REPORT_SECONDS = 0.25


@dataclass(frozen=True)
class Order:
    settings: Settings
    run_id: str
    mark: str
    """A file that only this pool has written, so a worker that reads it has the same store."""
    task: Callable[..., Any]
    arguments: tuple[Any, ...]
    on_device: bool


def serve(versions: dict[str, Any], order: bytes) -> tuple[str, bytes]:
    """Answers `result`, `error`, `unfit` or `other source`, with a pickle for the client alone.

    The order stays packed until the versions agree, so this signature must never change.
    """
    for name, wanted in versions.items():
        if VERSIONS.get(name) != wanted:
            found = VERSIONS.get(name)
            cause = f"has version {found} of {name}, not {wanted}. Install the same, and restart it"
            return "unfit", pickle.dumps(cause)
    reporter = _Reporter()
    try:
        kind, value = _carry_out(pickle.loads(order), reporter)
    except Exception as error:
        error.add_note(f"In the worker {get_worker().address}:\n{traceback.format_exc()}")
        kind, value = "error", error
    reporter.flush()
    try:
        pickle.loads(answer := pickle.dumps(value))
    except Exception:
        return "error", pickle.dumps(RuntimeError("".join(traceback.format_exception(value))))
    return kind, answer


def source_fault(inputs: Inputs, arguments: Sequence[Any]) -> str | None:
    """How a task's shard or overlay file, as this process sees it, is not what was planned."""
    partition, spec = _among(arguments, PartitionState), _among(arguments, TaskSpec)
    if partition is None or spec is None:
        return None
    planned = {spec.stage: spec, **{name: r.spec for name, r in partition.receipts.items()}}
    for stage in (source_shards.STAGE, graph_overlay.STAGE):
        try:
            if stage.name in planned and stage.spec(inputs, partition) != planned[stage.name]:
                return f"{partition.shard.path} {CHANGED}."
        except ShardError as error:
            return str(error)
    return None


def _carry_out(order: Order, reporter: "_Reporter") -> tuple[str, Any]:
    stage, spec = _among(order.arguments, Stage), _among(order.arguments, TaskSpec)
    threads = get_worker().state.nthreads
    try:
        with _opening:
            inputs = _inputs(order.mark, order.settings.model_dump_json())
        worker = Worker(inputs, order.run_id, reporter.advance, reporter.note, threads=threads)
        if stage and spec:
            worker.require_contract(stage.contract, spec)
        if order.on_device:
            worker = _seat.take(worker)
    except (MMAssetsError, PermissionError) as error:
        return "unfit", f"says: {str(error).rstrip('.')}"
    if fault := source_fault(inputs, order.arguments):
        return "other source", fault
    return "result", worker.run(order.task, *order.arguments)


@lru_cache(2)
def _inputs(mark: str, settings: str) -> Inputs:
    """No two pools have the same mark, so a later run looks at source and model afresh."""
    inputs = Inputs(Settings.model_validate_json(settings))
    if inputs.store.read(mark) is None:
        raise WorkerError(
            f"{inputs.store.location} is not the same store here as where the build runs. Use a "
            "bucket, or a file system that every machine mounts at the same path."
        )
    return inputs


def _among(arguments: Sequence[Any], kind: type) -> Any:
    return next((argument for argument in arguments if isinstance(argument, kind)), None)


class _Seat:
    """The device that this process has leased and the model on it, kept from run to run."""

    def __init__(self) -> None:
        self._device: str | None = None
        self._lease = ExitStack()
        self._models: dict[str, Any] = {}

    def take(self, worker: Worker) -> Worker:
        import torch

        settings = worker.inputs.settings
        devices = resolve_devices(settings)
        if self._device not in devices:
            self._device = None
            self._models.clear()
            torch.cuda.empty_cache()
            self._lease.close()
            self._device = self._first_free(devices)
            if self._device == "cpu" and settings.device == "auto":
                worker.note("It offers a GPU to Dask, but PyTorch finds none: it uses the CPU.")
        assert self._device
        # Dask's nanny sets OMP_NUM_THREADS=1, whatever --nthreads says.
        torch.get_num_threads()
        torch.set_num_threads(worker.threads)
        return replace(worker, device=self._device, models=self._models)

    def _first_free(self, devices: Sequence[str]) -> str:
        def skip(_: str) -> NoReturn:
            raise _Taken

        for device in devices:
            try:
                self._lease.enter_context(lease(device, skip))
            except _Taken:
                continue
            return device
        raise WorkerError(
            f"Other processes hold every device here ({', '.join(devices)}). "
            "Start one worker for each GPU."
        )


class _Taken(Exception):
    """Another process has leased the device."""


class _Reporter:
    def __init__(self) -> None:
        # Dask knows these only on the task's own thread, and a task reports from others too.
        self._worker = get_worker()
        self._key = self._worker.get_current_task()
        self._lock = threading.Lock()
        self._unsent = 0
        self._sent_at = 0.0
        self._worker.log_event(TOPIC, [self._key, "started", None])

    def advance(self, count: int) -> None:
        with self._lock:
            self._unsent += count
        if time.monotonic() - self._sent_at >= _REPORT_SECONDS:
            self.flush()
        # Dask cannot stop a thread. It marks the task, also when the client has died.
        task = self._worker.state.tasks.get(self._key)
        if task is None or task.state != "executing":
            raise Cancelled

    def note(self, text: str) -> None:
        self._worker.log_event(TOPIC, [self._key, "note", f"Worker {self._worker.name}: {text}"])

    def flush(self) -> None:
        with self._lock:
            count, self._unsent, self._sent_at = self._unsent, 0, time.monotonic()
        if count:
            self._worker.log_event(TOPIC, [self._key, "advance", count])


_opening = threading.Lock()
_seat = _Seat()
