"""What runs inside a Dask worker: it checks that it is fit for a task, and then runs it."""

import asyncio
import pickle
import threading
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib.metadata import version
from typing import Any, NoReturn

from distributed import get_worker

from mm_assets.encoders.running.devices import lease, resolve_devices
from mm_assets.errors import CHANGED, MMAssetsError, ShardError
from mm_assets.pipeline.executors.memory import keep_few_kernels
from mm_assets.pipeline.executors.remote import Reporter
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.steps import graph_overlay, source_shards
from mm_assets.pipeline.steps.order import STAGES
from mm_assets.pipeline.worker import Cancelled, Unfit, Worker
from mm_assets.settings import Settings
from mm_assets.store.receipts import TaskSpec

# Read at import: a worker that outlives an upgrade still runs the old code.
VERSIONS = {"mm-assets": version("mm-assets"), **{s.name: s.version for s in STAGES.values()}}
TOPIC = "mm-assets"
SHARED_PATHS = "Use a bucket, or a file system that every machine mounts at the same path."


class OtherSource(Unfit):
    """The source is not what was planned: either it has changed, or this worker sees another."""


@dataclass(frozen=True)
class Order:
    settings: Settings
    run_id: str
    mark: str
    """A file that only this pool has written, so a worker that reads it has the same store."""
    task: Callable[..., Any]
    arguments: tuple[Any, ...]
    on_device: bool

    def given(self, kind: type) -> Any:
        return next((argument for argument in self.arguments if isinstance(argument, kind)), None)

    def source_fault(self, inputs: Inputs) -> str | None:
        """How the task's shard or overlay, as this process sees it, is not what was planned."""
        partition, spec = self.given(PartitionState), self.given(TaskSpec)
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


def serve(versions: dict[str, Any], order: bytes) -> tuple[str, bytes]:
    """The order stays packed until the versions agree, so this signature must never change."""
    for name, wanted in versions.items():
        if (found := VERSIONS.get(name)) != wanted:
            cause = f"has version {found} of {name}, not {wanted}. Install the same, and restart it"
            return "unfit", pickle.dumps(cause)
    # Dask knows these only on the task's own thread, and a task reports from others too.
    host = get_worker()
    key = host.get_current_task()

    def send(report: tuple[str, Any]) -> None:
        host.log_event(TOPIC, [key, str(host.name), *report])
        # Dask cannot stop a thread. It marks the task, also when the client has died.
        if getattr(host.state.tasks.get(key), "state", None) != "executing":
            raise Cancelled

    reporter = Reporter(send)
    return reporter.answer(host.address, _run, pickle.loads(order), reporter, host.state.nthreads)


def _run(order: Order, reporter: Reporter, threads: int) -> Any:
    # A process has one model, which a second task must not swap, even if Dask is told of two GPUs.
    with _device.lock if order.on_device else nullcontext():
        try:
            with _opening:
                inputs = _inputs(order.mark, order.settings.model_dump_json())
            worker = Worker(inputs, order.run_id, reporter.advance, reporter.note, threads=threads)
            worker = _device.give_to(worker) if order.on_device else worker
        except (MMAssetsError, PermissionError) as error:
            raise Unfit(str(error)) from None
        if fault := order.source_fault(inputs):
            raise OtherSource(fault)
        return order.task(worker, *order.arguments)


@lru_cache(2)
def _inputs(mark: str, settings: str) -> Inputs:
    """No two pools have the same mark, so a later run looks at source and model afresh."""
    inputs = Inputs(Settings.model_validate_json(settings))
    if inputs.store.read(mark) is None:
        place = inputs.store.location
        raise Unfit(f"{place} is not the same store here as where the build runs. {SHARED_PATHS}")
    host: Any = get_worker()
    asking = host.scheduler.get_metadata(keys=[TOPIC, inputs.store.location], default=None)
    if packed := asyncio.run_coroutine_threadsafe(asking, host.loop.asyncio_loop).result():
        inputs.listings.adopt(packed)
    return inputs


class _Device:
    """The device that this process has leased and the model on it, kept from run to run."""

    def __init__(self) -> None:
        self.lock, self._lease = threading.Lock(), ExitStack()
        self._name = ""
        self._models: dict[str, Any] = {}

    def give_to(self, worker: Worker) -> Worker:
        import torch

        def refuse(_: str) -> NoReturn:
            raise Unfit(
                f"Other processes hold every device here ({', '.join(devices)}). "
                "Start one worker for each GPU."
            )

        keep_few_kernels()
        devices = resolve_devices(worker.inputs.settings)
        if self._name not in devices:
            self._name = ""
            self._models.clear()
            torch.cuda.empty_cache()
            self._lease.close()
            self._name = self._lease.enter_context(lease(devices, refuse))
            if self._name == "cpu" and worker.inputs.settings.device == "auto":
                worker.note("It offers a GPU to Dask, but PyTorch finds none: it uses the CPU.")
        # Dask's nanny sets OMP_NUM_THREADS=1, whatever --nthreads says.
        torch.get_num_threads()
        torch.set_num_threads(worker.threads)
        return replace(worker, device=self._name, models=self._models)


_opening, _device = threading.Lock(), _Device()
