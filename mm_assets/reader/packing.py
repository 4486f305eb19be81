"""Items joined into one row with no padding, and their position ids."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from mm_assets.conversation import IGNORED
from mm_assets.reader.batches import Rows, collate_images, finish, join, shows_clip
from mm_assets.reader.extras import TensorWithExtras
from mm_assets.reader.sample import Item, peek


def collate_packed(
    items: Sequence[Item], *, rows: Rows = "all", unpack: bool = True
) -> tuple[dict[str, Any], TensorWithExtras]:
    """Like `collate`, but one row of shape (1, tokens), and no `attention_mask`.

    `position_ids` is (4, 1, tokens): the place in the sample, then time, height and width.
    That is for Qwen3-VL and UniAR, without clips. Else it is (1, tokens), and `model_inputs` adds
    any other axes.
    transformers finds the boundaries from the place, but only with `use_cache=False`.
    """
    batch, packed = collate_images(items, rows)
    for name in ("input_ids", "labels"):
        batch[name] = join(items, name)[None].long()
    batch["generated_sequence_mask"] = join(items, "generated_sequence_mask")[None]
    lengths = [len(peek(item, "input_ids")) for item in items]
    bounds = torch.tensor([0, *lengths]).cumsum(0)
    # Or the end of one sample would be trained to predict the start of the next.
    batch["labels"][0, bounds[:-1]] = IGNORED
    # Each model has its own way to place a clip in time, so `model_inputs` asks the model.
    flat = any(map(shows_clip, items))
    positions = [_positions(item, flat) for item in items]
    batch["position_ids"] = torch.from_numpy(np.concatenate(positions, axis=-1))
    batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = bounds.int()
    batch["max_length_q"] = batch["max_length_k"] = max(lengths)
    return finish(batch, packed, items[0], unpack)


def _positions(item: Item, flat: bool) -> np.ndarray:
    pads, preprocessing = peek(item, "image_pad_mask"), peek(item, "preprocessing")
    if (
        flat
        or preprocessing.get("flat_positions")
        or not (merge := preprocessing.get("merge_size"))
    ):
        return np.arange(len(pads))[None]
    positions = np.tile(np.arange(len(pads)), (4, 1))
    grids = peek(item, "image_grid_thw").tolist()
    starts = np.flatnonzero(np.diff(pads, prepend=False) & pads)
    for start, (frames, height, width) in zip(starts, grids, strict=True):
        offsets = np.indices((frames, height // merge, width // merge)).reshape(3, -1)
        stop = start + offsets.shape[1]
        positions[1:, start:stop] = positions[1, start] + offsets
        # Text goes on from the image's largest position, not from its number of pads.
        positions[1:, stop:] -= offsets.shape[1] - offsets.max() - 1
    return positions[:, None]
