"""The trunk of Qwen3-VL's vision tower, for inference alone."""

import math
from collections.abc import Mapping, Sequence

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from mm_assets.errors import ModelError
from mm_assets.models.family import Grid, Step
from mm_assets.models.pixels import final_pixels
from mm_assets.models.qwen.layers import Linear, Norm, Placement, pair
from mm_assets.models.qwen.tower_config import TowerConfig


class _Block:
    def __init__(
        self, config: TowerConfig, weights: Mapping[str, Tensor], name: str, placement: Placement
    ) -> None:
        self._config = config
        self._norm1 = Norm(*pair(weights, f"{name}.norm1"), placement)
        self._qkv = Linear(*pair(weights, f"{name}.attn.qkv"), placement)
        self._out = Linear(*pair(weights, f"{name}.attn.proj"), placement)
        self._norm2 = Norm(*pair(weights, f"{name}.norm2"), placement)
        self._up = Linear(*pair(weights, f"{name}.mlp.linear_fc1"), placement)
        self._down = Linear(*pair(weights, f"{name}.mlp.linear_fc2"), placement)

    def __call__(self, rows: Tensor, angles: Tensor, lengths: list[int]) -> Tensor:
        qkv = self._qkv(self._norm1(rows)).view(len(rows), 3, self._config.num_heads, -1)
        first, second = qkv[:, :2].float().chunk(2, -1)
        cos, sin = angles.cos()[:, None, None], angles.sin()[:, None, None]
        qkv[:, :2] = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
        mixed = [
            functional.scaled_dot_product_attention(*image.permute(1, 2, 0, 3)[:, None])[
                0
            ].transpose(0, 1)
            for image in qkv.split(lengths)
        ]
        rows = rows + self._out(torch.cat(mixed).flatten(1))
        hidden = functional.gelu(
            self._up(self._norm2(rows)), approximate=self._config.gelu_approximation
        )
        return rows + self._down(hidden)


class Tower:
    def __init__(
        self,
        config: TowerConfig,
        weights: Mapping[str, Tensor],
        placement: Placement,
        *,
        mean: Sequence[float],
        std: Sequence[float],
        rescale: float,
    ) -> None:
        self._config, self._placement = config, placement
        self._mean = torch.tensor(mean, device=placement.device) / rescale
        self._std = torch.tensor(std, device=placement.device) / rescale
        weight, bias = pair(weights, "patch_embed.proj")
        self._embed = Linear(weight.float().sum(2).permute(0, 2, 3, 1).flatten(1), bias, placement)
        side = math.isqrt(config.num_position_embeddings)
        self._table = (
            weights["pos_embed.weight"]
            .to(placement.device, torch.float32)
            .view(1, side, side, -1)
            .permute(0, 3, 1, 2)
        )
        self._blocks = [
            _Block(config, weights, f"blocks.{number}", placement) for number in range(config.depth)
        ]

    def prepare(self, image: Image.Image, steps: Sequence[Step]) -> Tensor:
        pixels = final_pixels(image, steps)
        side, merge = self._config.patch_size, self._config.spatial_merge_size
        blocks = pixels.reshape(-1, merge, side, pixels.shape[1] // side // merge, merge, side * 3)
        return torch.from_numpy(blocks.transpose(0, 3, 1, 4, 2, 5).reshape(-1, side * side * 3))

    def _ordered(self, values: Tensor) -> Tensor:
        merge = self._config.spatial_merge_size
        return (
            values.unflatten(1, (-1, merge)).unflatten(0, (-1, merge)).transpose(1, 2).flatten(0, 3)
        )

    def levels(self, pixels: Tensor, grids: Sequence[Grid]) -> list[Tensor]:
        config, device = self._config, self._placement.device
        scaled = (pixels.to(device).view(-1, 3) - self._mean) / self._std
        rows = self._embed(self._placement.put(scaled).view(len(pixels), -1))
        quarter = config.head_size // 4
        rates = config.rope_theta ** -(torch.arange(quarter, device=device) / quarter)
        learned, angles = [], []
        for _, down, across in grids:
            table = functional.interpolate(
                self._table, (down, across), mode="bilinear", align_corners=True
            )
            learned.append(self._ordered(table[0].permute(1, 2, 0)))
            places = torch.cartesian_prod(torch.arange(down), torch.arange(across)).to(device)
            angles.append(self._ordered((places[..., None] * rates).view(down, across, -1)))
        rows += torch.cat(learned)
        taps = []
        for number, block in enumerate(self._blocks):
            rows = block(rows, torch.cat(angles), [down * across for _, down, across in grids])
            if number in config.deepstack_visual_indexes:
                taps.append(rows)
        return [rows, *taps]


def require_finite(outputs: Sequence[Tensor]) -> None:
    if not torch.stack([output.isfinite().all() for output in outputs]).all():
        raise ModelError(
            "The vision tower gave values that are not finite, so its codes would mean nothing. "
            "The checkpoint's weights may be damaged: fetch them again, or try precision=float32."
        )
