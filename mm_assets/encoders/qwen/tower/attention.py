"""Attention within each image of a batch, in the best way that the device has.

An object serves one batch through every block. `put` takes (rows, 3, heads, head size) for some of
the rows, and then `mix` gives (patches, width), valid until its next call. Queries and keys
come with each head's two halves interleaved (`pair_up`), so that rotation is one complex product.
"""

import inspect
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from mm_assets.encoders.cpu.attention import padded, plain, two_products
from mm_assets.encoders.cpu.tile_threads import TileThreads
from mm_assets.encoders.qwen.tower.layers import TensorOptions
from mm_assets.encoders.qwen.tower_config import TowerConfig
from mm_assets.encoders.running.devices import is_out_of_memory

_TASK_ROWS = 3072
"""Patches times heads in one CPU task."""


def pair_up(qkv: Tensor, heads: int) -> Tensor:
    """A `qkv` weight or bias with each value of a query or key next to the one it rotates with."""
    order = torch.arange(len(qkv)).view(3, heads, -1)
    order[:2] = order[:2].unflatten(2, (2, -1)).transpose(2, 3).flatten(2).clone()
    return qkv.index_select(0, order.flatten())


def _rotated(values: Tensor, turns: Tensor) -> Tensor:
    """In float32. It may overwrite `values`."""
    exact = values.float()
    torch.view_as_complex(exact.unflatten(-1, (-1, 2))).mul_(turns)
    return exact


class _ByHeads:
    """For a CPU: a few heads of one image make a task for one thread."""

    def __init__(
        self,
        config: TowerConfig,
        options: TensorOptions,
        pool: TileThreads,
        lengths: Sequence[int],
        turns: Tensor,
    ) -> None:
        self._pool, self._turns = pool, turns
        self._by_products = options.dtype == torch.bfloat16 and options.has_onednn
        heads, patches, size = config.num_heads, len(turns), config.head_size
        self._size = size
        self._queries_keys = torch.empty(2, heads, patches, size, dtype=options.dtype)
        self._values = torch.ones(heads, patches, padded(size), dtype=options.dtype)
        self._mixed = torch.empty(patches, heads, size, dtype=options.dtype)
        spans = pairwise(accumulate(lengths, initial=0))
        self._tasks = [
            (slice(head, head + step), slice(start, stop))
            for start, stop in sorted(spans, key=lambda span: span[0] - span[1])
            for step in [max(1, _TASK_ROWS // (stop - start))]
            for head in range(0, heads, step)
        ]

    def put(self, tile: slice, qkv: Tensor) -> None:
        by_head = qkv.permute(1, 2, 0, 3)
        self._queries_keys[:, :, tile] = by_head[:2]
        self._values[:, tile, : self._size] = by_head[2]

    def mix(self) -> Tensor:
        self._pool.map(self._run, self._tasks)
        return self._mixed.flatten(1)

    def _run(self, task: tuple[slice, slice]) -> None:
        heads, image = task
        exact = _rotated(self._queries_keys[:, heads, image], self._turns[image])
        values, out = self._values[heads, image], self._mixed[image, heads].transpose(0, 1)
        if self._by_products:
            exact[1].sub_(exact[1].mean(1, keepdim=True))
            queries, keys = exact.to(values.dtype)
            two_products(queries, keys, values, out)
        else:
            queries, keys = exact.to(values.dtype)
            out.copy_(plain(queries, keys, values[..., : self._size]))


class _WholeBatch:
    """For a GPU: one variable-length kernel for the batch, or else one kernel an image."""

    def __init__(self, lengths: Sequence[int], turns: Tensor, varlen: bool) -> None:
        self._lengths, self._turns = list(lengths), turns[:, None, None]
        bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        self._bounds = bounds.to(turns.device) if varlen else None

    def put(self, tile: slice, qkv: Tensor) -> None:
        qkv[:, :2] = _rotated(qkv[:, :2], self._turns[tile])
        self._qkv = qkv

    def mix(self) -> Tensor:
        if self._bounds is not None:
            queries, keys, values = self._qkv.unbind(1)
            return varlen(queries, keys, values, self._bounds, max(self._lengths)).flatten(1)
        return _each_image(self._qkv, self._lengths).flatten(1)


Attention = _ByHeads | _WholeBatch


def attention_for(
    config: TowerConfig,
    options: TensorOptions,
    pool: TileThreads,
    lengths: Sequence[int],
    turns: Tensor,
) -> Attention:
    if options.device.type == "cpu":
        return _ByHeads(config, options, pool, lengths, turns)
    return _WholeBatch(lengths, turns, _has_varlen(options, config.head_size))


def _each_image(qkv: Tensor, lengths: list[int]) -> Tensor:
    images = qkv.permute(1, 2, 0, 3).split(lengths, dim=2)
    return torch.cat([plain(*image).transpose(0, 1) for image in images])


def varlen(
    queries: Tensor, keys: Tensor, values: Tensor, bounds: Tensor, longest: int, scale: float = 1.0
) -> Tensor:
    """Each is (patches, heads, head size). Patches attend between neighbouring `bounds`."""
    from torch.nn.attention.varlen import varlen_attn

    options: dict[str, Any] = {"scale": scale}
    if "num_splits" in inspect.signature(varlen_attn).parameters:
        # It rules out cuDNN, which would spend 40 ms on a plan for each new shape, in each thread.
        options["num_splits"] = 1
    mixed = varlen_attn(queries, keys, values, bounds, bounds, longest, longest, **options)
    assert isinstance(mixed, Tensor)
    return mixed


@cache
def _has_varlen(options: TensorOptions, head_size: int) -> bool:
    """The kernel needs a recent NVIDIA GPU and half precision. It must also prove itself right."""
    generator = torch.Generator().manual_seed(0)
    qkv = options.put(torch.randn(200, 3, 2, head_size, generator=generator) / 2)
    bounds = torch.tensor([0, 40, 200], dtype=torch.int32, device=options.device)
    wanted = _each_image(qkv, [40, 160])
    try:
        return torch.allclose(
            varlen(qkv[:, 0], qkv[:, 1], qkv[:, 2], bounds, 160), wanted, rtol=0.02, atol=0.02
        )
    except (ImportError, RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        return False
