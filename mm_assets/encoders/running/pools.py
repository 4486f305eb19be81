"""Thread pools whose threads each use a set number of cores for PyTorch's operators."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

_STARTING = threading.Lock()


def torch_pool(threads: int, cores_each: int, name: str) -> ThreadPoolExecutor:
    """In a plain pool every thread would split each of its operators over all the cores."""
    pool = ThreadPoolExecutor(threads, name)
    all_started = threading.Barrier(threads)

    def settle(_: int) -> None:
        # A thread's first question to PyTorch resets its count, so ask before setting it.
        torch.get_num_threads()
        torch.set_num_threads(cores_each)
        all_started.wait()

    with _STARTING:
        before = torch.get_num_threads()
        try:
            list(pool.map(settle, range(threads)))
        finally:
            all_started.abort()
            # The count is each thread's own, but the last one set is the default of later threads.
            torch.set_num_threads(before)
    return pool
