"""The processor and the control tokens that UniAR and Qwen3-VL have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import asdict
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar

from mm_assets.checkpoints.processor import ProcessorConfig
from mm_assets.encoders.interface import Encoder, Sizing
from mm_assets.encoders.qwen.geometry import Processor, QwenGeometry
from mm_assets.encoders.qwen.tower_config import TowerConfig
from mm_assets.encoders.special import SpecialFamily
from mm_assets.errors import ModelError, SettingsError
from mm_assets.settings.fields import CAPS

if TYPE_CHECKING:
    import torch

    from mm_assets.chat.labels import Scaffold

IMAGE_PAD = "<|image_pad|>"
VISION_START = "<|vision_start|>"
IMAGE = f"{VISION_START}{IMAGE_PAD}<|vision_end|>"
TOWER_PREFIX = "model.visual."

_PROCESSOR_DEFAULTS = {
    "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280},
    "patch_size": 14,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "resample": 3,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


class QwenFamily(SpecialFamily):
    honours: ClassVar[tuple[str, ...]] = (
        "chat_template",
        "profile",
        "max_long_edge",
        "min_pixels",
        "max_pixels",
        "target_canvas_size",
        "target_background",
    )
    tokens: Mapping[str, str] = MappingProxyType(
        {
            "im_start": "<|im_start|>",
            "im_end": "<|im_end|>",
            "vision_start": VISION_START,
            "vision_end": "<|vision_end|>",
            "image_pad": IMAGE_PAD,
        }
    )
    token_settings: ClassVar[Mapping[str, str]] = {
        "vision_start": "vision_start_token_id",
        "vision_end": "vision_end_token_id",
        "image_pad": "image_token_id",
        "image_gen": "image_gen_token_id",
    }
    placeholder = IMAGE
    input_embeddings = "model.language_model.embed_tokens.weight"
    _trunk: TowerConfig

    @abstractmethod
    def encoder_class(self) -> Callable[..., Encoder]:
        """A method, because an encoder's module imports torch."""

    def scaffold(self, sizing: Sizing, role: str) -> Scaffold:
        from mm_assets.chat.labels import Scaffold

        return Scaffold(IMAGE, IMAGE_PAD, (sizing.positions,))

    def make_encoder(
        self, weights: Mapping[str, torch.Tensor], device: str, precision: str
    ) -> Encoder:
        return self.encoder_class()(
            self._trunk,
            weights,
            **asdict(self.normalisation),
            precision=precision,
            device=device,
        )

    def read_processor(self, trunk: TowerConfig) -> None:
        checkpoint, settings = self.checkpoint, self.settings
        config = ProcessorConfig(checkpoint, _PROCESSOR_DEFAULTS)
        for name, size in {
            "patch_size": trunk.patch_size,
            "merge_size": trunk.spatial_merge_size,
            "temporal_patch_size": trunk.temporal_patch_size,
        }.items():
            config.require(name, config.size(name) == size, f"the vision tower's {size}")
        least = settings.min_pixels or config.size(
            "min_pixels", "size.min_pixels", "size.shortest_edge"
        )
        most = settings.max_pixels or config.size(
            "max_pixels", "size.max_pixels", "size.longest_edge"
        )
        if least > most:
            error = SettingsError if settings.min_pixels or settings.max_pixels else ModelError
            raise error(
                f"The lower pixel bound for {checkpoint}, {least}, is above the upper one, {most}. "
                "Set min_pixels and max_pixels so that it is not."
            )
        if settings.profile == "checkpoint" and settings.max_long_edge != CAPS[0]:
            raise SettingsError(
                "max_long_edge belongs to the profile legacy_cap_qwen, and this build's is "
                "checkpoint. Set that profile, or bound pictures with max_pixels."
            )
        processor = Processor(trunk.patch_size, trunk.spatial_merge_size, least, most)
        self.geometry = QwenGeometry(processor, settings)
        self.processor_identity = asdict(processor)
        self.normalisation = config.normalisation()
        self.resampling = config.resampling("bicubic")


def grid_inputs(batch: Mapping[str, Any]) -> dict[str, Any]:
    # A model that is handed positions works out none itself.
    if "position_ids" in batch and batch["position_ids"].ndim != 3:
        raise ModelError(
            "position_ids has no axes for height and width, so this model would read each image "
            "as a line of text. Pack with collate_packed, or leave position_ids out."
        )
    return {"image_grid_thw": batch["image_grid_thw"]}
