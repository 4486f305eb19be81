"""Tasks for tests of a pool, in a module that a worker process can import."""

import ctypes
import itertools
import os
import resource
import signal
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from mm_assets.pipeline.executors import tasks
from mm_assets.pipeline.executors.pool import open_pool
from mm_assets.pipeline.executors.saving import Saver
from mm_assets.pipeline.inputs import Inputs
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.worker import Cancelled
from mm_assets_tests.kit.servers import wait_for

_computed = tasks._computed


class Listener:
    def __init__(self):
        self.notes, self.positions = [], {}

    def note(self, text):
        self.notes.append(text)

    def show(self, position):
        self.positions[position.stage] = position


@contextmanager
def pool_of(project, progress=None, **changes):
    inputs = Inputs(project.resolved(**changes).settings)
    inputs.store.mark()  # As a build does before it opens a pool.
    with open_pool(inputs, "run", progress or Progress()) as pool:
        yield pool


def wait_until(condition, seconds=120):
    return wait_for(condition, seconds, pause=0.05)


def place(worker):
    return os.getpid(), worker.device


def meet(worker, folder, count):
    """Ends once `count` processes have run it. Returns this one's id, and its model's."""
    Path(folder).mkdir(exist_ok=True)
    Path(folder, str(os.getpid())).touch()
    wait_until(lambda: len(os.listdir(folder)) >= count)
    return os.getpid(), [id(model) for model in worker.models.values()]


def until(worker, file):
    """Runs until `file` exists. Beside it, it leaves `started` with its id, and `cancelled`."""
    Path(file).with_name(f"started-{os.getpid()}").touch()
    try:
        wait_until(lambda: worker.advance(0) or Path(file).exists())
    except Cancelled:
        Path(file).with_name("cancelled").touch()
        raise
    return os.getpid()


def started_in(folder):
    return [int(path.name.partition("-")[2]) for path in Path(folder).glob("started-*")]


def chatter(worker):
    for _ in range(7):
        worker.advance(1)
    worker.note("halfway")


def fail(worker):
    return {}["a bug"]


def crash(worker):
    """As a decoder does that reads past its buffer."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def die_after_entries(count, folder):
    """Logs what this worker's model makes. Unless another was first, it dies after `count`."""
    add, made = Saver.add, []

    def doomed(saver, key, outputs):
        if len(made) == count and not Path(folder, "died").exists():
            with suppress(FileExistsError):
                Path(folder, "died").mkdir()
                saver.close()
                os.kill(os.getpid(), signal.SIGKILL)
        made.append(key)
        with Path(folder, "made").open("a") as log:
            log.write(f"{key.hex()}\n")
        add(saver, key, outputs)

    Saver.add = doomed


def hold_model(after, hold=lambda worker: wait_until(lambda: worker.advance(0), 600)):
    """Once this process has made `after` entries, it goes on only when `hold` returns.

    Unless another is given, that lasts until the task is cancelled.
    """
    made = itertools.count()

    def held(worker, *more):
        with closing(_computed(worker, *more)) as entries:
            for entry in entries:
                if next(made) >= after:
                    hold(worker)
                yield entry

    tasks._computed = held


def free_model():
    tasks._computed = _computed


def pretend_mps(present):
    import torch

    torch.backends.mps.is_available = lambda: present
