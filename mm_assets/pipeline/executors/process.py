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
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from mm_assets.errors import WorkerError
from mm_assets.pipeline.executors.memory import tune_memory
from mm_assets.pipeline.executors.remote import Reporter
from mm_assets.pipeline.inputs import Inputs
from mm_assets.pipeline.worker import Worker

_TRIES = 2


class WorkerProcess:
    """Stands in for `worker`. A process that dies is replaced, and its task tried once more."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._process: subprocess.Popen | None = None

    def run(self, task: Callable[..., Any], *arguments: Any) -> Any:
        for _ in range(_TRIES):
            try:
                if not self._process:
                    self._start()
                self._pipe.send((task, arguments))
                kind, packed = self._relay()
            except (EOFError, ConnectionError):
                ending = f"The worker on {self._worker.device} died (status {self.close()})"
                self._worker.note(f"{ending}.")
                continue
            if kind == "error":
                raise pickle.loads(packed)
            return pickle.loads(packed)
        raise WorkerError(
            f"{ending} {_TRIES} times at one task. If it ran out of memory, use fewer cores, or "
            "on a GPU lower max_vision_patch_tokens. Finished work is kept."
        )

    def close(self) -> int | None:
        """Returns the exit status."""
        process, self._process = self._process, None
        if process:
            with process, self._pipe:
                process.kill()
        return process.returncode if process else None

    def _start(self) -> None:
        worker, settings = self._worker, self._worker.inputs.pinned_settings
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
        self._pipe.send((settings, worker.run_id, worker.device, worker.threads))
        self._pipe.send_bytes(worker.inputs.listings.packed())

    def _relay(self) -> tuple[str, Any]:
        while True:
            kind, value = self._pipe.recv() if self._pipe.poll(0.5) else ("advance", 0)
            if kind not in ("advance", "note"):
                return kind, value
            getattr(self._worker, kind)(value)


def _serve(pipe: Connection) -> None:
    # Standard input closes however the build ends, `kill -9` included, and the worker goes with it.
    threading.Thread(target=lambda: os.read(0, 1) or os._exit(0), daemon=True).start()
    reporter = Reporter(pipe.send)
    settings, run_id, device, threads = pipe.recv()
    worker = Worker(Inputs(settings), run_id, reporter.advance, reporter.note, device, threads)
    worker.inputs.listings.adopt(pipe.recv_bytes())
    if device == "cpu":  # Rows make many objects and no cycles, and each search would see them all.
        gc.set_threshold(20_000)
    while True:
        task, arguments = pipe.recv()
        pipe.send(reporter.answer(f"on {device}", task, worker, *arguments))


if __name__ == "__main__":
    tune_memory()
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
