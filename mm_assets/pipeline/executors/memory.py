"""How the processes that this package starts treat their memory. A user's own is left as it is."""

import gc


def tune_memory() -> None:
    # Python would search all of torch for cycles eight times while importing it.
    gc.set_threshold(700, 10, 500)
    # glibc keeps freed memory up to twice the largest block that it has freed, if that was under
    # 32 MiB. Otherwise it would return each picture's pages, and fault them in for the next.
    bytes(31 << 20)
