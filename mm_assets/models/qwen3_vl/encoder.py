"""Qwen3-VL's encoder: the tower and its mergers, giving what the language model takes in."""

from collections.abc import Mapping, Sequence

import torch
from PIL import Image
from torch import Tensor

from mm_assets.models.family import CODES, Grid, Step
from mm_assets.models.qwen.layers import Placement, Projection
from mm_assets.models.qwen.tower import Tower, require_finite
from mm_assets.models.qwen.tower_config import TowerConfig


class Qwen3VLEncoder:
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
        self._mergers = {CODES: Projection(weights, "merger", placement)} | {
            f"deepstack_{tap}": Projection(weights, f"deepstack_merger_list.{tap}", placement)
            for tap in range(len(config.deepstack_visual_indexes))
        }

    def prepare(self, image: Image.Image, steps: Sequence[Step]) -> Tensor:
        return self._tower.prepare(image, steps)

    @torch.inference_mode()
    def encode(self, pixels: Tensor, grids: Sequence[Grid]) -> dict[str, Tensor]:
        levels = self._tower.levels(pixels, grids)
        outputs = {
            name: merger(level)
            for (name, merger), level in zip(self._mergers.items(), levels, strict=True)
        }
        require_finite(list(outputs.values()))
        return outputs
