"""UniAR's encoder: the Qwen tower, and a binary quantiser on each of its levels."""

from collections.abc import Mapping, Sequence

import torch
from PIL import Image
from torch import Tensor

from mm_assets.models.family import CODES, Grid, Step
from mm_assets.models.qwen.layers import Placement, Projection
from mm_assets.models.qwen.tower import Tower, require_finite
from mm_assets.models.qwen.tower_config import TowerConfig


class UniAREncoder:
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
        placement = Placement(torch.device(device), getattr(torch, precision))
        self._tower = Tower(config, weights, placement, mean=mean, std=std, rescale=rescale)
        taps = range(len(config.deepstack_visual_indexes))
        names = ["bsq_input_proj", *(f"bsq_input_proj_list_{tap}" for tap in taps)]
        self._heads = [Projection(weights, name, placement) for name in names]
        self._patches_per_position = config.spatial_merge_size**2
        self._bit_values = torch.tensor([128, 64, 32, 16, 8, 4, 2, 1], dtype=torch.uint8).to(device)

    def prepare(self, image: Image.Image, steps: Sequence[Step]) -> Tensor:
        return self._tower.prepare(image, steps)

    @torch.inference_mode()
    def encode(self, pixels: Tensor, grids: Sequence[Grid]) -> dict[str, Tensor]:
        levels = self._tower.levels(pixels, grids)
        positions = len(pixels) // self._patches_per_position
        values = torch.stack(
            [
                head(level).view(positions, -1)
                for head, level in zip(self._heads, levels, strict=True)
            ],
            dim=1,
        )  # (positions, levels, patches of a position * bsq_dim)
        bits = (values > 0).view(positions, -1, 8)
        codes = (bits * self._bit_values).sum(-1, dtype=torch.uint8)
        require_finite([values])
        return {CODES: codes}
