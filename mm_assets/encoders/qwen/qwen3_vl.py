"""Qwen3-VL behind the family interface."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from mm_assets.checkpoints.checkpoint import Checkpoint
from mm_assets.encoders.interface import CODES, Encoder, Output
from mm_assets.encoders.qwen.family import TOWER_PREFIX, QwenFamily, grid_inputs
from mm_assets.encoders.qwen.tower_config import TowerConfig, projection_shapes
from mm_assets.encoders.special import TowerSpec, positive, section
from mm_assets.errors import ModelError
from mm_assets.io.digests import Memo
from mm_assets.settings.fields import Settings

if TYPE_CHECKING:
    import torch


class Qwen3VL(QwenFamily):
    title = "Qwen3-VL"
    honours = (*QwenFamily.honours, "feature_dtype")

    def __init__(self, checkpoint: Checkpoint, settings: Settings, memo: Memo) -> None:
        super().__init__(checkpoint, settings, memo)
        self._trunk = TowerConfig.from_vision_config(section(checkpoint.config, "vision_config"))
        self.tower = self.tower_of(checkpoint.config)
        self.read_processor(self._trunk)
        output = Output(settings.precision, (self.tower.identity["out_hidden_size"],))
        extras = _deepstack_names(self._trunk.deepstack_visual_indexes)
        self.outputs = dict.fromkeys([CODES, *extras], output)

    @classmethod
    def tower_of(cls, config: Mapping[str, Any]) -> TowerSpec:
        vision = section(config, "vision_config")
        trunk = TowerConfig.from_vision_config(vision)
        out = positive(vision, "out_hidden_size", 3584)
        merged = trunk.hidden_size * trunk.spatial_merge_size**2
        shapes = trunk.tensor_shapes()
        # The last merger normalises each patch; the others, the patches of a position together.
        shapes |= projection_shapes("merger", trunk.hidden_size, merged, merged, out)
        for tap in range(len(trunk.deepstack_visual_indexes)):
            shapes |= projection_shapes(f"deepstack_merger_list.{tap}", merged, merged, merged, out)
        return TowerSpec(trunk.identity() | {"out_hidden_size": out}, shapes, TOWER_PREFIX)

    def encoder_class(self) -> Callable[..., Encoder]:
        from mm_assets.encoders.qwen.qwen3_vl_encoder import Qwen3VLEncoder

        return Qwen3VLEncoder

    @staticmethod
    def model_inputs(
        model: Any,
        batch: Mapping[str, Any],
        codes: torch.Tensor,
        extras: Mapping[str, torch.Tensor],
    ) -> dict[str, Any]:
        from mm_assets.encoders.transformers.features import as_output

        names = _deepstack_names(model.config.vision_config.deepstack_visual_indexes)
        if missing := [name for name in names if name not in extras]:
            raise ModelError(
                f"The codes lack the extras {', '.join(missing)}, without which Qwen3-VL reads "
                "images badly. Pass the codes just as collate returned them."
            )
        form = {"class": "BaseModelOutputWithDeepstackFeatures", "pooler": (True, 2)}
        levels = {"levels": [form["pooler"]] * len(names)}
        features = as_output(model, form | levels, {**extras, CODES: codes})
        return {
            **grid_inputs(batch),
            "mm_token_type_ids": (batch["input_ids"] == model.config.image_token_id).int(),
            "mm_encoder_outputs": {"image": features},
        }


def _deepstack_names(taps: Any) -> list[str]:
    return [f"deepstack_{tap}" for tap in range(len(taps))]
