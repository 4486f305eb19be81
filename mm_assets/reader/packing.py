"""Items joined into one row with no padding, with Qwen3-VL's position ids."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from mm_assets.conversation import IGNORED
from mm_assets.encoders.interface import RECIPE
from mm_assets.errors import SettingsError
from mm_assets.reader.batches import Rows, collate_images, join
from mm_assets.reader.extras import TensorWithExtras
from mm_assets.reader.sample import Item, as_array
from mm_assets.reader.worker_transfer import for_transfer


def collate_packed(
    items: Sequence[Item], *, rows: Rows = "all", unpack: bool = True
) -> tuple[dict[str, Any], TensorWithExtras]:
    """Like `collate`, but one row of shape (1, tokens), and no `attention_mask`.

    `position_ids` is (4, 1, tokens): the place in the sample, then time, height and width.
    For a model with one position a token it is (1, tokens), the place alone.
    transformers finds the boundaries from the place, but only with `use_cache=False`.
    """
    batch, codes = collate_images(items, rows, unpack)
    if RECIPE in batch:
        raise SettingsError(
            "Packing has not been shown to keep this model's samples apart. Use collate, or "
            "with_cache and packed=True, which tries it first."
        )
    for name in ("input_ids", "labels"):
        batch[name] = join(items, name)[None].long()
    batch["generated_sequence_mask"] = join(items, "generated_sequence_mask")[None]
    lengths = [len(as_array(item, "input_ids")) for item in items]
    bounds = torch.tensor([0, *lengths]).cumsum(0)
    # Or the end of one sample would be trained to predict the start of the next.
    batch["labels"][0, bounds[:-1]] = IGNORED
    batch["position_ids"] = torch.from_numpy(np.concatenate(list(map(_positions, items)), axis=-1))
    batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = bounds.int()
    batch["max_length_q"] = batch["max_length_k"] = max(lengths)
    return for_transfer(batch), codes


def _positions(item: Item) -> np.ndarray:
    pads = item["image_pad_mask"].numpy()
    if item["preprocessing"].get("flat_positions"):
        return np.arange(len(pads))[None]
    positions = np.tile(np.arange(len(pads)), (4, 1))
    merge = item["preprocessing"]["merge_size"]
    starts = np.flatnonzero(np.diff(pads, prepend=False) & pads)
    for start, (frames, height, width) in zip(starts, item["image_grid_thw"].tolist(), strict=True):
        offsets = np.indices((frames, height // merge, width // merge)).reshape(3, -1)
        stop = start + offsets.shape[1]
        positions[1:, start:stop] = positions[1, start] + offsets
        # Text goes on from the image's largest position, not from its number of pads.
        positions[1:, stop:] -= offsets.shape[1] - offsets.max() - 1
    return positions[:, None]
