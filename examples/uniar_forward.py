"""Shows how a batch maps onto the forward of UniAR: `python examples/uniar_forward.py [STORE]`.

With UniAR's own package, the loss on the generated images' bits would be:

    logits = model(**uniar_arguments(batch, codes)).logits  # (1, positions, levels, 4, 64, 2)
    generated = batch["generated_flat_mask"]
    loss = cross_entropy(logits[0, generated].flatten(0, -2), codes[generated].flatten().long())

That follows UniAR's source, and has never been run: the package needs transformers 4.57.
"""

import sys
from collections.abc import Mapping
from typing import Any

import torch

from mm_assets import collate, open_cache


def uniar_arguments(batch: Mapping[str, Any], codes: torch.Tensor) -> dict[str, Any]:
    return {
        "input_ids": batch["input_ids"],
        "attention_mask": batch["attention_mask"],
        "image_grid_thw": batch["image_grid_thw"],
        "is_vistok_pred": True,
        "online_rollout_codes": codes,
    }


if __name__ == "__main__":
    cache = open_cache(sys.argv[1] if sys.argv[1:] else ".mm-assets", split="train")
    # One sample: UniAR's forward needs as many visual positions in each sample of a batch.
    for name, value in uniar_arguments(*collate([cache[0]], cache.pad_token_id)).items():
        print(name, (value.dtype, tuple(value.shape)) if torch.is_tensor(value) else value)
