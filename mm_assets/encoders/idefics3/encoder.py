"""Idefics3's encoder: transformers' own vision tower and connector, with no language model."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import InterpolationMode, functional
from transformers import Idefics3Config
from transformers.models.idefics3 import modeling_idefics3

from mm_assets.checkpoints.processor import Normalisation
from mm_assets.encoders.cpu.blocks import speed_up
from mm_assets.encoders.interface import CODES, Grid, Step
from mm_assets.encoders.pixels.recipes import processor_steps

_TILES_AT_ONCE = 32


class _PatchProjection(torch.nn.Module):
    """The patch convolution as a matrix product: by default cuDNN rounds float32 to TF32."""

    def __init__(self, convolution: torch.nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias = convolution.weight, convolution.bias

    def forward(self, pixels: Tensor) -> Tensor:
        side = self.weight.shape[-1]
        # (tiles, rows, columns, 3 * side * side)
        patches = pixels.unfold(2, side, side).unfold(3, side, side).movedim(1, 3).flatten(3)
        return torch.nn.functional.linear(patches, self.weight.flatten(1), self.bias).movedim(3, 1)


class Idefics3Encoder:
    least_patches = 1

    def __init__(
        self,
        tower: Mapping[str, Any],
        weights: Mapping[str, Tensor],
        *,
        normalisation: Normalisation,
        resampling: str,
        precision: str,
        device: str,
    ) -> None:
        vision = dict(tower)
        config = Idefics3Config(
            scale_factor=vision.pop("scale_factor"),
            text_config={"hidden_size": vision.pop("out_hidden_size"), "num_attention_heads": 1},
            vision_config=vision,
            attn_implementation="sdpa",
        )
        self._device, self._dtype = torch.device(device), getattr(torch, precision)
        with torch.device("meta"):
            self._vision = modeling_idefics3.Idefics3VisionTransformer(config.vision_config)
            self._connector = modeling_idefics3.Idefics3Connector(config)
        parts = torch.nn.ModuleDict({"vision_model": self._vision, "connector": self._connector})
        placed = {name: weights[name].to(self._device, self._dtype) for name in weights}
        parts.load_state_dict(placed, assign=True)
        embeddings = self._vision.embeddings
        embeddings.add_module("patch_embedding", _PatchProjection(embeddings.patch_embedding))
        parts.eval()
        self.shares_cores = speed_up(self._vision.encoder.layers, self._device, self._dtype)

        self._interpolation = InterpolationMode(resampling)
        self._tile, self._patch = vision["image_size"], vision["patch_size"]
        # The tower never looks at a margin narrower than a patch.
        self._seen = self._tile - self._tile % self._patch
        self._mean, self._std = (
            torch.tensor(values, device=self._device).view(3, 1, 1) * (1 / normalisation.rescale)
            for values in (normalisation.mean, normalisation.std)
        )

    def prepare(self, image: Image.Image, steps: Sequence[Step]) -> Tensor:
        pixels = processor_steps(image, steps, self._resize)
        tile = self._tile
        tiles = [piece for row in pixels.split(tile, dim=1) for piece in row.split(tile, dim=2)]
        if len(tiles) > 1:
            tiles.append(self._resize(pixels, tile, tile))
        # As many rows as patches, which is what batching counts; `encode` folds them back.
        return torch.stack(tiles)[..., : self._seen, : self._seen].reshape(-1, 3 * self._patch**2)

    @torch.inference_mode()
    def encode(self, pixels: Tensor, grids: Sequence[Grid]) -> dict[str, Tensor]:
        tiles = pixels.to(self._device, non_blocking=True).view(-1, 3, self._seen, self._seen)
        features = torch.cat([self._features(some) for some in tiles.split(_TILES_AT_ONCE)])
        return {CODES: features.flatten(0, 1)}

    def _features(self, tiles: Tensor) -> Tensor:
        values = ((tiles.float() - self._mean) / self._std).to(self._dtype)
        return self._connector(self._vision(values).last_hidden_state)  # (tiles, pads, width)

    def _resize(self, pixels: Tensor, height: int, width: int) -> Tensor:
        try:
            return functional.resize(pixels, [height, width], self._interpolation, antialias=True)
        except NotImplementedError:  # An older torchvision has Lanczos only through Pillow.
            picture = functional.to_pil_image(pixels)
            return functional.pil_to_tensor(
                functional.resize(picture, [height, width], self._interpolation)
            )
