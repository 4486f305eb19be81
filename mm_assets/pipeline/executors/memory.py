"""How the processes that this package starts treat their memory. A user's own keeps its ways."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

# Every new image size compiles kernels of about half a megabyte each, and by default thousands are
# kept. 128 hold all that one batch needs. oneDNN and PyTorch read these at their first product.
_FEW_KERNELS = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128", "LRU_CACHE_CAPACITY": "128"}


def tune_memory() -> None:
    # Python would search all of torch for cycles eight times while importing it.
    gc.set_threshold(700, 10, 500)
    # glibc keeps freed memory up to twice the largest block that it has freed, if that was under
    # 32 MiB. Otherwise it would return each picture's pages, and fault them in for the next.
    bytes(31 << 20)
    keep_few_kernels()


def keep_few_kernels() -> list[str]:
    """Returns the variables that it has set, which are those that the user has not."""
    unset = {name: value for name, value in _FEW_KERNELS.items() if name not in os.environ}
    os.environ.update(unset)
    return list(unset)


@contextmanager
def few_kernels() -> Iterator[None]:
    """For a build in a user's process, whose environment is afterwards as it was."""
    names = keep_few_kernels()
    try:
        yield
    finally:
        for name in names:
            os.environ.pop(name, None)
