"""UniAR's encoder: the Qwen tower, and a binary quantiser on each of its levels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mm_assets.conversation import Request
from mm_assets.encoders.interface import CODES
from mm_assets.encoders.qwen.tower.forward import Qwen3VLEncoder
from mm_assets.errors import ModelError


class UniAREncoder(Qwen3VLEncoder):
    head_names = ("bsq_input_proj", "bsq_input_proj_list_{}")

    def encode(self, prepared: Sequence[Tensor], requests: Sequence[Request]) -> dict[str, Tensor]:
        levels = super().encode(prepared, requests)
        values = torch.cat(list(levels.values()), 1)  # (positions, levels * 4 * bsq_dim)
        if not values.isfinite().all():  # Their signs would hide it from the check of every batch.
            raise ModelError(
                "The vision tower gave values that are not finite, so its codes would mean "
                "nothing. Fetch the checkpoint's weights again, or set precision to float32."
            )
        bits = (values > 0).view(len(values), -1, 8).byte()
        shifts = torch.arange(7, -1, -1, dtype=torch.uint8, device=bits.device)
        return {CODES: (bits << shifts).sum(-1, dtype=torch.uint8)}
