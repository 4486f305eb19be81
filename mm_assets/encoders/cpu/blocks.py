"""Gives each block of a stock tower a faster copy, which must first agree with it.

The copy has packed weights, a fused GELU and our attention, and gives each core a tile of its own.
"""

import copy
import logging
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from mm_assets.encoders.cpu import onednn
from mm_assets.encoders.cpu.attention import padded, two_products
from mm_assets.encoders.cpu.tile_threads import TileThreads
from mm_assets.encoders.running.devices import is_out_of_memory

_ATTENTION = "mm_assets_cpu"
_FEWEST_PATCHES = 256
"""Below this, a loop over heads costs more than it gains."""


def speed_up(blocks: Sequence[nn.Module], device: torch.device, dtype: torch.dtype) -> bool:
    """Whether it applies here. The blocks then serve inference alone."""
    if not (blocks and device.type == "cpu" and dtype == torch.bfloat16 and onednn.usable(dtype)):
        return False
    AttentionInterface.register(_ATTENTION, _attend)
    pool, all_cores = TileThreads(torch.get_num_threads(), None), threading.Lock()
    for block in blocks:
        vars(block)["forward"] = FastBlock(block, pool, all_cores)
    return True


class FastBlock:
    def __init__(self, block: nn.Module, pool: TileThreads, all_cores: threading.Lock) -> None:
        self._stock, self._pool, self._all_cores = block.forward, pool, all_cores
        shared = {id(tensor): tensor for tensor in (*block.parameters(), *block.buffers())}
        self._fast = copy.deepcopy(block, shared)
        for part in list(self._fast.modules()):
            _tune(part)
        self._trying = threading.Lock()
        self.agrees: dict[Hashable, bool] = {}
        """With the block, for each form of call."""

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        hidden = arguments[0] if arguments else named.get("hidden_states")
        if not isinstance(hidden, Tensor):
            return self._stock(*arguments, **named)
        tiles = len(hidden) if hidden.ndim > 2 else 1

        def call(forward: Any, rows: Tensor, some: slice = slice(None)) -> Any:
            """With `rows` in place of the block's input, and only `some` of the tiles."""

            def given(value: Any) -> Any:
                value = rows if value is hidden else value
                by_tile = isinstance(value, Tensor) and value.ndim > 2 and len(value) == tiles > 1
                return value[some] if by_tile else value

            return forward(*map(given, arguments), **{n: given(v) for n, v in named.items()})

        form = tiles > 1, *named, *map(type, (*arguments, *named.values()))
        # Patch embeddings come transposed, and every residual sum would keep them so.
        rows, output = hidden.contiguous(), None
        with self._trying:  # Or two lanes would each pay for the trial.
            if form not in self.agrees:
                output = self._try(call, rows, tiles)
                self.agrees[form] = _noted(output is not None, "blocks")
        if output is None and self.agrees[form]:
            output = self._run(call, rows, tiles)
        if output is None:
            with self._all_cores:
                return self._stock(*arguments, **named)
        return output

    def _run(self, call: Callable[..., Any], rows: Tensor, tiles: int) -> Tensor:
        if tiles == 1:
            with self._all_cores:
                return call(self._fast, rows)
        output, each = torch.empty_like(rows), [slice(tile, tile + 1) for tile in range(tiles)]
        self._pool.map(lambda tile: output[tile].copy_(call(self._fast, rows, tile)), each)
        return output

    def _try(self, call: Callable[..., Any], rows: Tensor, tiles: int) -> Tensor | None:
        """The copy's output, unless it fails or differs on the first two tiles."""
        some = slice(2 if tiles > 1 else None)
        try:
            # On clones, since a block may work in place.
            output = self._run(call, rows.clone(), tiles)
            with self._all_cores:
                wanted = call(self._stock, rows.clone(), some).float()
            # Against what the block adds, which its input would otherwise drown.
            allowed = 0.05 * (wanted - rows[some]).norm() + 2**-8 * wanted.norm()
            return output if (output[some] - wanted).norm() <= allowed else None
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return None


class _Packed(nn.Module):
    def __init__(self, linear: nn.Linear, approximation: str | None) -> None:
        super().__init__()
        self._weight, self.bias = onednn.pack(linear.weight.detach()), linear.bias
        self._then = ("gelu", approximation) if approximation else ()

    def forward(self, rows: Tensor) -> Tensor:
        return onednn.linear(rows, self._weight, self.bias, *self._then)


def _tune(part: nn.Module) -> None:
    if getattr(getattr(part, "config", None), "_attn_implementation", None) == "sdpa":
        part.config._attn_implementation_internal = _ATTENTION  # type: ignore[union-attr]
    children = dict(part.named_children())
    linears = {name: one for name, one in children.items() if type(one) is nn.Linear}
    approximation = None
    if (len(linears), len(children)) == (2, 3):
        (name,) = children.keys() - linears.keys()
        if approximation := _gelu_approximation(children[name]):
            part.add_module(name, nn.Identity())
    for name, linear in linears.items():
        if linear.weight.dtype == torch.bfloat16:
            part.add_module(name, _Packed(linear, approximation))
        approximation = None


def _gelu_approximation(activation: nn.Module) -> str | None:
    values = torch.linspace(-4, 4, 33)
    with suppress(Exception):  # It may be any module.
        for approximation in ("none", "tanh"):
            wanted = gelu(values, approximate=approximation)
            if torch.allclose(activation(values.clone()), wanted, atol=1e-5):
                return approximation
    return None


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **named: Any
) -> tuple[Tensor, None]:
    def stock(tiles: slice = slice(None)) -> tuple[Tensor, None]:
        own = (one[tiles] for one in (query, key, value))
        return sdpa_attention_forward(module, *own, attention_mask, **named)

    causal = named.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    usual = query.shape == key.shape == value.shape and query.dtype == torch.bfloat16
    plain = not causal and attention_mask is None and named.get("position_bias") is None
    agrees = vars(module).get(_ATTENTION)
    if not (usual and plain) or query.shape[2] < _FEWEST_PATCHES or agrees is False:
        return stock()
    out = _by_two_products(query, key, value, named.get("scaling") or query.shape[3] ** -0.5)
    # A trial of its own, since a block's may have had a picture that does not come this far.
    if agrees is None:
        wanted = stock(slice(1))[0].float()
        agrees = bool((out[:1] - wanted).norm() <= 0.05 * wanted.norm())
        vars(module)[_ATTENTION] = _noted(agrees, "attention")
    return (out, None) if agrees else stock()


@cache
def _noted(agrees: bool, part: str) -> bool:
    if not agrees:
        logging.getLogger("mm_assets").warning(
            "Some of the tower's %s will run as stock, which is slower but as exact.", part
        )
    return agrees


def _by_two_products(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    tiles, heads, patches, size = query.shape
    out = query.new_empty(tiles, patches, heads, size)
    # A sample of the keys centres them as well as all would.
    centres = key[:, :, :: patches // 32].mean(2, keepdim=True)
    # A head at a time, so that its copies stay in the core's cache.
    queries, keys = query.new_empty(2, 1, patches, size)
    values = value.new_ones(1, patches, padded(size))
    for tile, head in product(range(tiles), range(heads)):
        torch.mul(query[tile, head], scale, out=queries[0])
        torch.sub(key[tile, head], centres[tile, head], out=keys[0])
        values[0, :, :size] = value[tile, head]
        two_products(queries, keys, values, out[None, tile, :, head])
    return out
