"""Qwen3-VL's vision tower, for inference alone: transformers' arithmetic, arranged for speed."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from mm_assets.conversation import Request
from mm_assets.encoders.cpu.tile_threads import TileThreads
from mm_assets.encoders.interface import CODES, steps_of
from mm_assets.encoders.pixels.recipes import final_pixels
from mm_assets.encoders.qwen.tower.attention import Attention, attention_for, pair_up
from mm_assets.encoders.qwen.tower.layers import Linear, Norm, Projection, TensorOptions, Weights
from mm_assets.encoders.qwen.tower.positions import Positions
from mm_assets.encoders.qwen.tower_config import TowerConfig

_TILE_VALUES = 768 * 1152
"""Rows times width of a CPU tile: enough to pay for reading the weights, and no more."""
_MID_GREY = 128


class Qwen3VLEncoder:
    head_names = ("merger", "deepstack_merger_list.{}")
    """Of the projection on the last block, and with its number that on each deepstack tap."""
    ragged = False

    def __init__(
        self,
        config: TowerConfig,
        weights: Weights,
        pixels: Mapping[str, Any],
        device: str,
        precision: str,
    ) -> None:
        """`pixels` has the processor's `mean`, `std` and `rescale`."""
        self._config = config
        self._options = options = TensorOptions(torch.device(device), getattr(torch, precision))
        if options.device.type == "cpu":
            self._pool = TileThreads(torch.get_num_threads(), _TILE_VALUES // config.hidden_size)
        else:
            self._pool = TileThreads(1, None)
        self.shares_cores = self._pool.is_shared
        weight, bias = _fold_patch_embedding(
            weights, pixels["mean"], pixels["std"], pixels["rescale"]
        )
        self._embed = Linear(weight, None, options)
        # Interpolation keeps a constant, so the bias can ride on the table and stay in float32.
        self._positions = Positions(config, weights["pos_embed.weight"].detach() + bias, options)
        self._blocks = self._pool.map(
            lambda number: _Block(config, weights, f"blocks.{number}", options),
            range(config.depth),
        )
        last, tapped = self.head_names
        self._heads = {CODES: (config.depth - 1, Projection(weights, last, options))}
        for n, tap in enumerate(config.deepstack_visual_indexes):
            self._heads[f"deepstack_{n}"] = tap, Projection(weights, tapped.format(n), options)

    def patches(self, request: Request) -> int:
        return math.prod(request.grid)

    def prepare(self, loaded: Image.Image, request: Request) -> Tensor:
        """(patches, side * side * 3) uint8, the patches in the image processor's order."""
        pixels = final_pixels(loaded, steps_of(request))
        side, merge = self._config.patch_size, self._config.spatial_merge_size
        blocks = pixels.reshape(-1, merge, side, pixels.shape[1] // side // merge, merge, side * 3)
        return torch.from_numpy(blocks.transpose(0, 3, 1, 4, 2, 5).reshape(-1, side * side * 3))

    @torch.inference_mode()
    def encode(self, prepared: Sequence[Tensor], requests: Sequence[Request]) -> dict[str, Tensor]:
        config, pool = self._config, self._pool
        pixels, grids = self._on_device(prepared), [request.grid for request in requests]
        lengths = [down * across for _, down, across in grids]
        if sum(lengths) != len(pixels):
            raise ValueError(f"{len(pixels)} patches were prepared for the grids {grids}")
        learned, turns = map(torch.cat, zip(*pool.map(self._positions.of, grids), strict=True))
        attention = attention_for(config, self._options, pool, lengths, turns)
        joined = config.spatial_merge_size**2
        tiles = pool.tiles(len(pixels), joined)

        states = pool.map(partial(self._enter, pixels, learned, attention), tiles)
        levels = {}
        for number in range(config.depth):
            advance = partial(self._advance, number, attention.mix(), attention)
            states = pool.map(advance, list(zip(tiles, states, strict=True)))
            for output, (tap, head) in self._heads.items():
                if tap == number:
                    levels[output] = torch.cat(pool.map(head, states))
        return {output: levels[output].view(len(pixels) // joined, -1) for output in self._heads}

    def _on_device(self, prepared: Sequence[Tensor]) -> Tensor:
        device, first = self._options.device, prepared[0]
        shape, pinned = (sum(map(len, prepared)), first.shape[1]), device.type == "cuda"
        whole = torch.empty(shape, dtype=first.dtype, pin_memory=pinned)
        return torch.cat(list(prepared), out=whole).to(device, non_blocking=pinned)

    def _enter(self, pixels: Tensor, learned: Tensor, attention: Attention, tile: slice) -> Tensor:
        # Whole numbers this small are exact in bfloat16.
        centred = pixels[tile].to(learned.dtype).sub_(_MID_GREY)
        rows = self._embed.onto(learned[tile], centred)
        attention.put(tile, self._blocks[0].before_attention(rows))
        return rows

    def _advance(
        self, number: int, mixed: Tensor, attention: Attention, state: tuple[slice, Tensor]
    ) -> Tensor:
        """From one attention to the next, rows do not depend on each other."""
        tile, rows = state
        rows = self._blocks[number].after_attention(rows, mixed[tile])
        if number + 1 < len(self._blocks):
            attention.put(tile, self._blocks[number + 1].before_attention(rows))
        return rows


class _Block:
    def __init__(
        self, config: TowerConfig, weights: Weights, name: str, options: TensorOptions
    ) -> None:
        self._config = config
        self._norm1 = Norm(weights, f"{name}.norm1", options)
        self._qkv = Linear(
            pair_up(weights[f"{name}.attn.qkv.weight"], config.num_heads),
            pair_up(weights[f"{name}.attn.qkv.bias"], config.num_heads),
            options,
        )
        self._out = Linear.read(weights, f"{name}.attn.proj", options)
        self._norm2 = Norm(weights, f"{name}.norm2", options)
        self._up = Linear.read(weights, f"{name}.mlp.linear_fc1", options)
        self._down = Linear.read(weights, f"{name}.mlp.linear_fc2", options)

    def before_attention(self, rows: Tensor) -> Tensor:
        return self._qkv(self._norm1(rows)).view(len(rows), 3, self._config.num_heads, -1)

    def after_attention(self, rows: Tensor, mixed: Tensor) -> Tensor:
        rows = self._out.onto(rows, mixed)
        hidden = self._up.then_gelu(self._norm2(rows), self._config.gelu_approximation)
        return self._down.onto(rows, hidden)


def _fold_patch_embedding(
    weights: Weights, mean: Sequence[float], std: Sequence[float], rescale: float
) -> tuple[Tensor, Tensor]:
    """The normalisation, the repeated frame and the convolution as one product, in float32.

    It takes a patch's bytes less mid-grey, channels last.
    """
    kernel = weights["patch_embed.proj.weight"].detach().float().sum(2).permute(0, 2, 3, 1)
    deviation = torch.tensor(std)
    grey = (_MID_GREY * rescale - torch.tensor(mean)) / deviation
    bias = weights["patch_embed.proj.bias"].detach() + (kernel * grey).sum((1, 2, 3))
    return (kernel * (rescale / deviation)).flatten(1), bias
