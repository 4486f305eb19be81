"""Qwen3-VL's encoder: the tower and its mergers, giving what the language model takes in."""

from collections.abc import Mapping, Sequence

from PIL import Image
from torch import Tensor

from mm_assets.encoders.interface import CODES, Grid, Step
from mm_assets.encoders.qwen.tower.forward import Tower
from mm_assets.encoders.qwen.tower.layers import Placement
from mm_assets.encoders.qwen.tower_config import TowerConfig


class Qwen3VLEncoder:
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
        heads = ["merger", *(f"deepstack_merger_list.{tap}" for tap in taps)]
        placement = Placement.named(device, precision)
        self._tower = Tower(config, weights, heads, placement, mean=mean, std=std, rescale=rescale)
        self.shares_cores = self._tower.shares_cores
        self._names = [CODES, *(f"deepstack_{tap}" for tap in taps)]

    def prepare(self, image: Image.Image, steps: Sequence[Step]) -> Tensor:
        return self._tower.prepare(image, steps)

    def encode(self, pixels: Tensor, grids: Sequence[Grid]) -> dict[str, Tensor]:
        return dict(zip(self._names, self._tower(pixels, grids), strict=True))
