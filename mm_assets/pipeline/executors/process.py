"""A worker in a process of its own, so that several do not share one interpreter lock."""

import os
import queue
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from mm_assets.errors import WorkerError
from mm_assets.pipeline.executors.worker import Worker
from mm_assets.pipeline.inputs import Inputs

_TRIES = 2
_REPORT_SECONDS = 0.1


class WorkerProcess:
    """Stands in for `worker`. A process that dies is replaced, and its task tried once more."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._child: tuple[subprocess.Popen, Connection] | None = None

    def run(self, task: Callable[..., Any], *arguments: Any) -> Any:
        for _ in range(_TRIES):
            process, connection = self._child = self._child or self._start()
            try:
                connection.send((task, arguments))
                kind, value = self._relay(connection)
            except (EOFError, ConnectionError):
                self.close()
                ending = f"The worker on {self._worker.device} died (status {process.returncode})"
                self._worker.note(f"{ending}.")
                continue
            if kind == "error":
                raise value
            return value
        raise WorkerError(
            f"{ending} {_TRIES} times at one task. If it ran out of memory, use fewer cores, or "
            "on a GPU lower max_vision_patch_tokens. Finished work is kept."
        )

    def close(self) -> None:
        if self._child:
            process, connection = self._child
            connection.close()
            process.wait()
            self._child = None

    def _start(self) -> tuple[subprocess.Popen, Connection]:
        # Not multiprocessing's spawn, which would import the caller's main script again.
        worker, (ours, theirs) = self._worker, Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env={
                    **os.environ,
                    "OMP_NUM_THREADS": str(worker.threads),
                    # The tokenizer's threads spin between batches, on the other workers' cores.
                    "TOKENIZERS_PARALLELISM": "false",
                    # With -P, it imports what this process does, and not from the working folder.
                    "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
                },
                stdin=subprocess.DEVNULL,
                stdout=2,
                start_new_session=True,
            )
        ours.send((worker.inputs.pinned_settings, worker.run_id, worker.device, worker.threads))
        return process, ours

    def _relay(self, connection: Connection) -> tuple[str, Any]:
        while True:
            kind, value = connection.recv() if connection.poll(0.5) else ("advance", 0)
            if kind not in ("advance", "note"):
                return kind, value
            getattr(self._worker, kind)(value)


def _serve(connection: Connection) -> None:
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
    sending = threading.Lock()

    def listen() -> None:
        # The pipe closes however the build ends, `kill -9` included, and the worker goes with it.
        try:
            while True:
                messages.put(connection.recv())
        except (EOFError, ConnectionError):
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    def send(kind: str, value: Any) -> None:
        with sending:
            connection.send((kind, value))

    unsent, sent_at, counting = 0, 0.0, threading.Lock()

    def advance(count: int, at_once: bool = False) -> None:
        nonlocal unsent, sent_at
        with counting:
            unsent += count
            if at_once or time.monotonic() - sent_at > _REPORT_SECONDS:
                send("advance", unsent)
                unsent, sent_at = 0, time.monotonic()

    threading.Thread(target=listen, daemon=True).start()
    settings, run_id, device, threads = messages.get()
    worker = Worker(
        Inputs(settings),
        run_id,
        advance=advance,
        note=lambda text: send("note", text),
        device=device,
        threads=threads,
    )
    while True:
        task, arguments = messages.get()
        try:
            result = worker.run(task, *arguments)
            advance(0, at_once=True)
            send("result", result)
        except Exception as error:
            error.add_note(f"In the worker on {device}:\n{traceback.format_exc()}")
            send("error", error)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
