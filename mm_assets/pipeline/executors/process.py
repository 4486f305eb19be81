"""A worker in a process of its own, so that several do not share one interpreter lock.

Neither loky nor ProcessPoolExecutor would spare the pipe: they carry no progress, and their
workers outlive a build that is killed. The latter also runs the user's main script again.
"""

import gc
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from mm_assets.errors import WorkerError
from mm_assets.pipeline.executors.memory import tune_memory
from mm_assets.pipeline.executors.remote import Reporter
from mm_assets.pipeline.inputs import Inputs
from mm_assets.pipeline.worker import Worker
from mm_assets.settings import Settings

_TRIES = 2


class WorkerProcess:
    """Stands in for `worker`. A process that dies is replaced, and its task tried once more."""

    def __init__(self, worker: Worker) -> None:
        self._process: subprocess.Popen | None = None
        self.is_idle = False
        """Whether it has a process, and that has answered all that it was asked."""
        self.stand_in_for(worker)

    def stand_in_for(self, worker: Worker) -> None:
        """The process keeps its imports, and looks at the source, store and model afresh."""
        self._worker, self._is_briefed = worker, False

    def run(self, task: Callable[..., Any], *arguments: Any) -> Any:
        for _ in range(_TRIES):
            try:
                self.is_idle = False
                if not self._process:
                    self._start()
                if not self._is_briefed:
                    self._brief()
                self._pipe.send((task, arguments))
                kind, packed = self._relay()
            except (EOFError, ConnectionError):
                ending = f"The worker on {self._worker.device} died (status {self.close()})"
                self._worker.note(f"{ending}.")
                continue
            except BaseException:
                self.close()  # Or its answer would be taken for that of the next task.
                raise
            self.is_idle = True
            if kind == "error":
                raise pickle.loads(packed)
            return pickle.loads(packed)
        raise WorkerError(
            f"{ending} {_TRIES} times at one task. If it ran out of memory, use fewer cores, or "
            "on a GPU lower max_vision_patch_tokens. Finished work is kept."
        )

    def close(self) -> int | None:
        """Returns the exit status."""
        process, self._process, self._is_briefed = self._process, None, False
        if process:
            with process, self._pipe:
                process.kill()
        return process.returncode if process else None

    def _start(self) -> None:
        worker = self._worker
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-X", "faulthandler", "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env={
                    **os.environ,
                    "OMP_NUM_THREADS": str(worker.threads),
                    # The tokenizer's threads spin between batches, on the other workers' cores.
                    "TOKENIZERS_PARALLELISM": "false",
                    # With -P, it imports what this process does, and not from the working folder.
                    "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
                },
                stdin=subprocess.PIPE,
                stdout=2,
                start_new_session=True,
            )

    def _brief(self) -> None:
        worker, inputs = self._worker, self._worker.inputs
        about = worker.run_id, worker.device, worker.threads
        self._pipe.send((None, (inputs.pinned_settings, inputs.listings.packed(), *about)))
        self._is_briefed = True

    def _relay(self) -> tuple[str, Any]:
        while True:
            kind, value = self._pipe.recv() if self._pipe.poll(0.5) else ("advance", 0)
            if kind not in ("advance", "note"):
                return kind, value
            getattr(self._worker, kind)(value)


class IdleProcesses:
    """Those that one pool of CPU tasks leaves to the next, since each takes a second to start."""

    def __init__(self) -> None:
        self._by_threads: dict[int, list[WorkerProcess]] = {}

    @contextmanager
    def lend(self, worker: Worker) -> Iterator[WorkerProcess]:
        idle = self._by_threads.setdefault(worker.threads, [])
        try:
            (process := idle.pop()).stand_in_for(worker)
        except IndexError:
            process = WorkerProcess(worker)
        try:
            yield process
        finally:
            if process.is_idle:
                idle.append(process)
            else:
                process.close()

    def close(self) -> None:
        for idle in self._by_threads.values():
            while idle:
                idle.pop().close()


def _serve(pipe: Connection) -> None:
    # Standard input closes however the build ends, `kill -9` included, and the worker goes with it.
    threading.Thread(target=lambda: os.read(0, 1) or os._exit(0), daemon=True).start()
    reporter = Reporter(pipe.send)

    def briefed(
        settings: Settings, listings: bytes, run_id: str, device: str, threads: int
    ) -> Worker:
        (inputs := Inputs(settings)).listings.adopt(listings)
        if device == "cpu":  # Rows make many objects and no cycles, and each search would see all.
            gc.set_threshold(20_000)
        return Worker(inputs, run_id, reporter.advance, reporter.note, device, threads)

    while True:
        task, arguments = pipe.recv()
        if task is None:
            worker = briefed(*arguments)
        else:
            pipe.send(reporter.answer(f"on {worker.device}", task, worker, *arguments))


if __name__ == "__main__":
    tune_memory()
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
