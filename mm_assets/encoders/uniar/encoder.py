"""UniAR's encoder: the Qwen tower, and a binary quantiser on each of its levels."""

from collections.abc import Mapping, Sequence

import torch
from PIL import Image
from torch import Tensor

from mm_assets.encoders.interface import CODES, Grid, Step
from mm_assets.encoders.qwen.tower.forward import Tower
from mm_assets.encoders.qwen.tower.layers import Placement
from mm_assets.encoders.qwen.tower_config import TowerConfig


class UniAREncoder:
    least_patches = 1

    def __init__(
        self,
        config: TowerConfig,
        weights: Mapping[str, Tensor],
        *,
        mean: Sequence[float],
        std: Sequence[float],
        rescale: float,
        precision: str,
        device: str,
    ) -> None:
        taps = range(len(config.deepstack_visual_indexes))
        heads = ["bsq_input_proj", *(f"bsq_input_proj_list_{tap}" for tap in taps)]
        placement = Placement.named(device, precision)
        self._tower = Tower(config, weights, heads, placement, mean=mean, std=std, rescale=rescale)
        self.shares_cores = self._tower.shares_cores
        self._bit_values = torch.tensor([128, 64, 32, 16, 8, 4, 2, 1], dtype=torch.uint8).to(device)

    def prepare(self, image: Image.Image, steps: Sequence[Step]) -> Tensor:
        return self._tower.prepare(image, steps)

    def encode(self, pixels: Tensor, grids: Sequence[Grid]) -> dict[str, Tensor]:
        values = torch.cat(self._tower(pixels, grids), dim=1)  # (positions, levels * 4 * bsq_dim)
        bits = (values > 0).view(len(values), -1, 8)
        return {CODES: (bits * self._bit_values).sum(-1, dtype=torch.uint8)}
