"""What a patch's place in its picture adds: a learned vector, and a rotation in attention."""

import math
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from mm_assets.encoders.interface import Grid
from mm_assets.encoders.qwen.tower.layers import TensorOptions
from mm_assets.encoders.qwen.tower_config import TowerConfig

_CACHED_GRIDS = 16
_LARGEST_CACHED = 4096


class Positions:
    def __init__(self, config: TowerConfig, table: Tensor, options: TensorOptions) -> None:
        self._config, self._options = config, options
        side, rates = math.isqrt(len(table)), config.head_size // 4
        square = table.to(options.device, torch.float32).view(1, side, side, -1)
        self._table = square.permute(0, 3, 1, 2)
        self._rates = (1 / config.rope_theta ** (torch.arange(rates) / rates)).to(options.device)
        self._cached = lru_cache(_CACHED_GRIDS)(lambda grid, stream: self._compute(grid))

    def of(self, grid: Grid) -> tuple[Tensor, Tensor]:
        """The learned (patches, width), and the turns, complex (patches, head size / 2)."""
        if math.prod(grid) > _LARGEST_CACHED:
            return self._compute(grid)
        # A tensor is safe only on the CUDA stream that made it.
        device = self._options.device
        stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
        return self._cached(tuple(grid), stream)

    def _compute(self, grid: Grid) -> tuple[Tensor, Tensor]:
        _, down, across = grid
        device = self._options.device
        learned = functional.interpolate(
            self._table, (down, across), mode="bilinear", align_corners=True
        )
        axes = [torch.arange(size, device=device) for size in (down, across)]
        places = torch.stack(torch.meshgrid(axes, indexing="ij"), dim=-1)
        angles = self._in_patch_order((places[..., None] * self._rates).flatten(2))
        # Each also scales by the fourth root of 1 / head size, so that scores need no scaling.
        turns = torch.stack([angles.cos(), angles.sin()], dim=-1) * self._config.head_size**-0.25
        rows = self._in_patch_order(learned[0].permute(1, 2, 0).to(self._options.dtype))
        return rows, torch.view_as_complex(turns)

    def _in_patch_order(self, values: Tensor) -> Tensor:
        """(down, across, n) to (patches, n), with the patches of each position together."""
        merge = self._config.spatial_merge_size
        blocks = values.unflatten(1, (-1, merge)).unflatten(0, (-1, merge))
        return blocks.transpose(1, 2).flatten(0, 3)
