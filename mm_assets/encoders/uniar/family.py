"""UniAR behind the family interface."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from mm_assets.checkpoints.checkpoint import Checkpoint
from mm_assets.encoders.interface import CODES, Encoder, Output, Sizing
from mm_assets.encoders.qwen.family import TOWER_PREFIX, VISION_START, QwenFamily, grid_inputs
from mm_assets.encoders.qwen.tower_config import TowerConfig, projection_shapes
from mm_assets.encoders.special import TowerSpec, positive, section
from mm_assets.errors import ModelError
from mm_assets.io.digests import Memo
from mm_assets.settings.fields import Settings

if TYPE_CHECKING:
    import torch

    from mm_assets.chat.labels import Scaffold

_IMAGE_GEN = "<image_gen>"


class UniAR(QwenFamily):
    title = "UniAR"
    honours = (*QwenFamily.honours, "tower", "marker_format")
    tokens = MappingProxyType({**QwenFamily.tokens, "image_gen": _IMAGE_GEN})
    in_transformers = False

    def __init__(self, checkpoint: Checkpoint, settings: Settings, memo: Memo) -> None:
        super().__init__(checkpoint, settings, memo)
        if self.subfolder:
            vision: Mapping[str, Any] = checkpoint.json(f"{self.subfolder}/config.json")
        else:
            vision = section(checkpoint.config, "vision_config")
        self._trunk = TowerConfig.from_vision_config(vision)
        self.tower = _tower(vision, "" if self.subfolder else TOWER_PREFIX)
        self.read_processor(self._trunk)
        levels = 1 + len(self._trunk.deepstack_visual_indexes)
        shape = (levels, self._trunk.spatial_merge_size**2, vision["bsq_dim"])
        self.outputs = {CODES: Output("bits", shape)}

    @classmethod
    def tower_of(cls, config: Mapping[str, Any]) -> TowerSpec:
        return _tower(section(config, "vision_config"), TOWER_PREFIX)

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"profile": "legacy_cap_qwen"}

    def context(self) -> None:
        """The length decides a row's cap, and so its codes, which must not vary with the config."""

    def render_identity(self) -> dict[str, Any]:
        # Its inference uses plain ChatML, whatever template the checkpoint has.
        return {"template": "chatml", "marker_format": self.settings.marker_format}

    def scaffold(self, sizing: Sizing, role: str) -> Scaffold:
        plain = super().scaffold(sizing, role)
        if role != "assistant":
            return plain
        height, width = (side // self._trunk.spatial_merge_size for side in sizing.grid[1:])
        marker = self.settings.marker_format.format(height=height, width=width)
        return replace(plain, taught=(VISION_START,), announcement=marker.partition(_IMAGE_GEN))

    def encoder_class(self) -> Callable[..., Encoder]:
        from mm_assets.encoders.uniar.encoder import UniAREncoder

        return UniAREncoder

    @staticmethod
    def model_inputs(
        model: Any,
        batch: Mapping[str, Any],
        codes: torch.Tensor,
        extras: Mapping[str, torch.Tensor],
    ) -> dict[str, Any]:
        counts = (batch["input_ids"] == model.config.image_token_id).sum(dim=1).tolist()
        if sum(counts) % len(counts):
            raise ModelError(
                "UniAR's forward needs a batch's visual positions to divide by its samples, and "
                f"these have {counts}. Use uniar_loss, which sees to that."
            )
        return {
            **grid_inputs(batch),
            "is_vistok_pred": True,
            "online_rollout_codes": codes,
        }


def _tower(vision: Mapping[str, Any], prefix: str) -> TowerSpec:
    for name in ("use_bsq", "bsq_skip_final_layernorm"):
        if not vision.get(name, True):
            raise ModelError(
                f"The vision tower in config.json has {name} switched off, and the encoder needs "
                "it on. Choose a checkpoint with UniAR's released quantiser."
            )
    trunk = TowerConfig.from_vision_config(vision)
    sizes = {name: positive(vision, name) for name in ("bsq_hidden_dim", "bsq_dim")}
    shapes = trunk.tensor_shapes()
    taps = range(len(trunk.deepstack_visual_indexes))
    for head in ("bsq_input_proj", *(f"bsq_input_proj_list_{tap}" for tap in taps)):
        shapes |= projection_shapes(head, trunk.hidden_size, trunk.hidden_size, *sizes.values())
    return TowerSpec(trunk.identity() | sizes, shapes, prefix)
