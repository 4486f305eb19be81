"""Tasks for tests of a pool, in a module that a worker process can import."""

import os
import signal
import time
from pathlib import Path

from mm_assets.pipeline.executors.worker import Cancelled


def whereabouts(worker, seconds=0.0):
    time.sleep(seconds)
    return os.getpid(), [id(model) for model in worker.models.values()]


def clock(worker, seconds=0.0):
    started = time.time()
    time.sleep(seconds)
    return started


def until_cancelled(worker, folder):
    Path(folder, "started").touch()
    try:
        while True:
            worker.advance(0)
            time.sleep(0.02)
    except Cancelled:
        Path(folder, "cancelled").touch()
        raise


def chatter(worker):
    for _ in range(7):
        worker.advance(1)
    worker.note("halfway")


def fail(worker):
    return {}["a bug"]


def die(worker):
    os.kill(os.getpid(), signal.SIGKILL)


def die_after_images(count, mark):
    """Makes this worker, unless another was first, die once it has encoded `count` images."""
    from mm_assets.encoders.running import batching as pipeline

    real = pipeline.encode_images

    def doomed(*arguments, **options):
        for number, encoded in enumerate(real(*arguments, **options)):
            if number == count:
                try:
                    os.mkdir(mark)
                except FileExistsError:
                    pipeline.encode_images = real
                else:
                    die(None)
            yield encoded

    pipeline.encode_images = doomed
