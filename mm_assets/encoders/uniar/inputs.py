"""The arguments with which UniAR's forward takes codes in place of pixels."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from mm_assets.encoders.forward.recipe import require_pads
from mm_assets.errors import ModelError


def uniar_inputs(model: Any, batch: Mapping[str, Tensor], codes: Tensor) -> dict[str, Any]:
    pads = require_pads(batch["input_ids"] == model.config.image_token_id, codes)
    if "position_ids" in batch:
        raise ModelError(
            "UniAR's forward works out its own positions and mask, so packed samples would see "
            "each other. Use collate."
        )
    if not pads:
        return {}
    if pads % len(batch["input_ids"]):
        counts = (batch["input_ids"] == model.config.image_token_id).sum(dim=1).tolist()
        raise ModelError(
            "UniAR's forward needs a batch's visual positions to divide by its samples, and "
            f"these have {counts}. Use uniar_loss, which sees to that."
        )
    return {
        "image_grid_thw": batch["image_grid_thw"],
        "is_vistok_pred": True,
        "online_rollout_codes": codes,
    }
