"""UniAR behind the family interface. transformers cannot load it, so all of it is our own code."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mm_assets.checkpoints.checkpoint import Checkpoint
from mm_assets.checkpoints.weights import LazyWeights, StoredTensor, WeightsDigest, digest_weights
from mm_assets.encoders.family import Family, tower_subfolder
from mm_assets.encoders.interface import CODES, Encoder, Output, Sizing
from mm_assets.encoders.qwen.geometry import VISION_START, QwenGeometry
from mm_assets.encoders.qwen.tower_config import (
    TOWER_PREFIX,
    Shapes,
    TowerConfig,
    positive,
    projection_shapes,
    vision_config,
)
from mm_assets.errors import ModelError
from mm_assets.settings.fields import Settings

if TYPE_CHECKING:
    import torch

    from mm_assets.chat.media import MediaTokens

_IMAGE_GEN = "<image_gen>"


class UniAR(Family):
    in_transformers = False

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        honours = (*QwenGeometry.honours, "tower", "marker_format")
        defaults = QwenGeometry.defaults(checkpoint) | {"profile": "legacy_cap_qwen"}
        super().__init__(checkpoint, settings, honours, defaults)
        self._subfolder = tower_subfolder(settings)
        if self._subfolder:
            vision: Mapping[str, Any] = checkpoint.json(f"{self._subfolder}/config.json")
        else:
            vision = vision_config(checkpoint.config)
        self._trunk, self._identity = TowerConfig.from_vision_config(vision), tower_identity(vision)
        self.geometry = QwenGeometry(checkpoint, self.settings, self._trunk)
        self.geometry.tokens = {**self.geometry.tokens, "image_gen": _IMAGE_GEN}
        levels = 1 + len(self._trunk.deepstack_visual_indexes)
        shape = (levels, self._trunk.spatial_merge_size**2, vision["bsq_dim"])
        self.outputs = {CODES: Output("bits", shape)}
        self._prefix, self._shapes = "" if self._subfolder else TOWER_PREFIX, tower_shapes(vision)

    def context(self) -> None:
        """The length decides a row's cap, and so its codes, which must not vary with the config."""

    def render_identity(self) -> dict[str, Any]:
        # Its inference uses plain ChatML, whatever template the checkpoint has.
        return {"template": "chatml", "marker_format": self.settings.marker_format}

    def media_tokens(self, sizing: Sizing, role: str) -> MediaTokens:
        plain = super().media_tokens(sizing, role)
        if role != "assistant":
            return plain
        height, width = (side // self._trunk.spatial_merge_size for side in sizing.grid[1:])
        marker = self.settings.marker_format.format(height=height, width=width)
        return replace(plain, taught=(VISION_START,), announcement=marker.partition(_IMAGE_GEN))

    def tower_identity(self) -> dict[str, Any]:
        return self._identity

    def tower_files(self) -> list[str]:
        names = {self._prefix + name for name in self._shapes}
        return self.checkpoint.weight_files(self._subfolder, names.__contains__)

    def tower_weights(self) -> Mapping[str, torch.Tensor]:
        return LazyWeights(self._tensors())

    def weigh_tower(self) -> WeightsDigest:
        return digest_weights(self._tensors())

    def read_encoder(self, device: str, precision: str) -> Encoder:
        from mm_assets.encoders.uniar.encoder import UniAREncoder

        weights, pixels = self.tower_weights(), self.geometry.pixels
        return UniAREncoder(self._trunk, weights, pixels, device, precision)

    def _tensors(self) -> dict[str, StoredTensor]:
        return self.checkpoint.checked_tensors(self._subfolder, self._prefix, self._shapes)


def tower_shapes(vision: Mapping[str, Any]) -> Shapes:
    """The weights that make codes. Mergers and the quantiser's way back are left out."""
    trunk = TowerConfig.from_vision_config(vision)
    shapes, width = trunk.tensor_shapes(), trunk.hidden_size
    taps = range(len(trunk.deepstack_visual_indexes))
    for head in ("bsq_input_proj", *(f"bsq_input_proj_list_{tap}" for tap in taps)):
        shapes |= projection_shapes(head, width, width, vision["bsq_hidden_dim"], vision["bsq_dim"])
    return shapes


def tower_identity(vision: Mapping[str, Any]) -> dict[str, Any]:
    for name in ("use_bsq", "bsq_skip_final_layernorm"):
        if not vision.get(name, True):
            raise ModelError(
                f"The vision tower in config.json has {name} switched off, and the encoder needs "
                "it on. Choose a checkpoint with UniAR's released quantiser."
            )
    sizes = {name: positive(vision, name) for name in ("bsq_hidden_dim", "bsq_dim")}
    return TowerConfig.from_vision_config(vision).identity() | sizes
