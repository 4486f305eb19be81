"""What runs inside a Dask worker: it checks that it is fit for a task, and then runs it."""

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
from mm_assets.errors import MMAssetsError, ShardError, SourceError
from mm_assets.pipeline.executors.remote import Reporter
from mm_assets.pipeline.inputs import Inputs
from mm_assets.pipeline.steps.order import STAGES
from mm_assets.pipeline.worker import Cancelled, Unfit, Worker
from mm_assets.settings import Settings

# Read at import: a worker that outlives an upgrade still runs the old code.
VERSIONS = {"mm-assets": version("mm-assets"), **{s.name: s.version for s in STAGES.values()}}
TOPIC = "mm-assets"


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
        try:
            return order.task(worker, *order.arguments)
        except (ShardError, SourceError) as error:
            where = f"This is as the worker {get_worker().address} sees the source"
            raise ShardError(f"{error} {where}, which must be the build's.") from None


@lru_cache(2)
def _inputs(mark: str, settings: str) -> Inputs:
    """No two pools have the same mark, so a later run looks at source and model afresh."""
    inputs = Inputs(Settings.model_validate_json(settings))
    if inputs.store.read(mark) is None:
        raise Unfit(
            f"{inputs.store.location} is not the same store here as where the build runs. Use a "
            "bucket, or a file system that every machine mounts at the same path."
        )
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
