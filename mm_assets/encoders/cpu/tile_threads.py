"""Sharing one forward pass among CPU threads, a tile of work to each.

PyTorch's own threads split every operator and meet at its end, which costs much of an operator as
small as one attention head. A pool's threads each run whole chains of operators on data that stays
in their own cache, and a thread that is held up by a decoder simply takes fewer tiles.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeVar

import torch

from mm_assets.encoders.running.pools import torch_pool

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_MEMBERS = 8
"""Members share the interpreter lock, so further cores go to each member's operators instead."""


class TileThreads:
    """Uses `threads` cores. A tile has at most about `tile_rows` rows; None means any number."""

    def __init__(self, threads: int, tile_rows: int | None) -> None:
        self._size = max(size for size in range(1, _MAX_MEMBERS + 1) if threads % size == 0)
        self._tile_rows = tile_rows
        self._pool = (
            torch_pool(self._size, threads // self._size, "tower") if self._size > 1 else None
        )
        self.is_shared = self._pool is not None

    def tiles(self, rows: int, multiple: int) -> list[slice]:
        """Near-equal runs that cover `rows`, as many for each member, cut only at `multiple`."""
        rounds = math.ceil(rows / self._size / (self._tile_rows or rows))
        units = rows // multiple
        count = min(rounds * self._size, units)
        cuts = [units * number // count * multiple for number in range(count + 1)]
        return [slice(start, stop) for start, stop in pairwise(cuts)]

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        task = torch.inference_mode()(function)
        return list(self._pool.map(task, items) if self._pool else map(task, items))
