"""Items to a padded batch, and packed codes to the shape that a model takes."""

import json
import math
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, Literal

import numpy as np
import torch

from mm_assets.conversation import IGNORED
from mm_assets.encoders.forward.guard import NO_PIXELS
from mm_assets.encoders.interface import ENCODER, ENCODERS, PICTURES, RECIPE
from mm_assets.errors import SettingsError
from mm_assets.reader.extras import TensorWithExtras, cat_extras
from mm_assets.reader.sample import Item, peek, unread
from mm_assets.reader.stored import FEATURE_KEYS, as_features, join_features
from mm_assets.reader.worker_transfer import for_transfer

Rows = Literal["all", "generated", "observed", "none"]
_parsed = lru_cache(maxsize=16)(json.loads)


def collate(
    items: Sequence[Item], pad_token_id: int, *, rows: Rows = "all", unpack: bool = True
) -> tuple[dict[str, Any], TensorWithExtras]:
    """A batch padded on the right, and its codes in image order.

    `rows` picks the visual positions whose codes are wanted. With `unpack=False` they stay packed
    for `unpack_codes`, which can run on the GPU.
    """
    if pad_token_id is None:
        raise SettingsError("pad_token_id is None. Give any text token's id, such as the EOS id.")
    batch, packed = collate_images(items, rows)
    fills = {"input_ids": pad_token_id, "labels": IGNORED, "generated_sequence_mask": False}
    batch = _padded(items, fills) | batch
    if all("rejected_labels" in item for item in items):
        fills = {"rejected_input_ids": pad_token_id, "rejected_labels": IGNORED}
        batch |= _padded(items, fills, "rejected_attention_mask")
    return finish(batch, packed, items[0], unpack)


def _padded(
    items: Sequence[Item], fills: Mapping[str, int], mask: str = "attention_mask"
) -> dict[str, torch.Tensor]:
    lengths = [len(peek(item, next(iter(fills)))) for item in items]
    shape = (len(items), max(lengths))
    # NumPy, because its slices cost a tenth of torch's and start no threads.
    arrays: dict[str, np.ndarray] = {
        n: np.full(shape, f, np.bool_ if f is False else np.int64) for n, f in fills.items()
    }
    attended = np.zeros(shape, np.int64)
    for row, (item, length) in enumerate(zip(items, lengths, strict=True)):
        attended[row, :length] = 1
        for name, array in arrays.items():
            array[row, :length] = peek(item, name)
    return {name: torch.from_numpy(array) for name, array in {**arrays, mask: attended}.items()}


def unpack_codes(
    packed: torch.Tensor, owner: Item, rows: torch.Tensor | None = None
) -> TensorWithExtras:
    """Codes as the model takes them, on the device of `packed`. Bits become uint8 0 and 1.

    `owner` is the item that `packed` came from, or the batch collated with `unpack=False`.
    `rows` is a mask or an index over the rows of `packed`, and also cuts per-position extras.
    """
    if "visual_codes_shape" not in owner or packed.dtype != torch.uint8 or packed.ndim != 2:
        raise SettingsError(
            "These codes are not packed. Collate with unpack=False, and keep uint8."
        )
    if isinstance(packed, TensorWithExtras):
        extras, packed = packed.extras, packed.tensor
    else:
        extras = {name: extra.to(packed.device) for name, extra in owner.get("extras", {}).items()}
    if rows is not None:
        packed, extras = _choose(packed, extras, owner, rows.to(packed.device))
    return TensorWithExtras(_unpack(packed, owner), extras)


def collate_images(items: Sequence[Item], rows: Rows) -> tuple[dict[str, Any], TensorWithExtras]:
    """The packed codes, and the fields that a padded batch and a packed one have alike."""
    if not items:
        raise SettingsError("There are no items to collate.")
    # A model's older releases may have no recipe, or one that says nothing of clips.
    first = max(items, key=lambda item: len(item.get(RECIPE, "")))
    kind = _kind(first)
    for item in items:
        if _kind(item) != kind or not _same_recipe(item, first):
            raise SettingsError(
                f"Samples {first['sample_id']} and {item['sample_id']} hold different codes, "
                f"{kind} and {_kind(item)}. Collate items of one model's cache."
            )
    batch: dict[str, Any] = {
        name: join(items, name)
        for name in ("image_grid_thw", "generated_flat_mask", "generated_image_token_counts")
    }
    batch["image_roles"] = [role for item in items for role in item["image_roles"]]
    batch["sample_ids"] = [item["sample_id"] for item in items]
    batch[ENCODERS] = sorted({item[ENCODER] for item in items if ENCODER in item})
    has_clips = any(map(shows_clip, items))
    # UniAR's forward makes no loss, and its users add their own arguments to a batch.
    if (batch["image_roles"] or has_clips) and kind[0] != "bits":
        batch["pixel_values"] = NO_PIXELS
    if RECIPE in first:
        batch[RECIPE] = first[RECIPE]
    before_projector = "projectors" in _parsed(batch.get(RECIPE, "{}"))
    if has_clips or (before_projector and batch["image_roles"]):
        if rows != "all" and before_projector:
            raise SettingsError('With cut = "tower" a row is no position, so rows must be all.')
        batch[PICTURES] = json.dumps([one for item in items for one in _media(item)])

    packed, extras = _features(items)
    if rows != "all":
        packed, extras = _choose(packed, extras, first, _mask(rows, batch["generated_flat_mask"]))
    return batch, TensorWithExtras(packed, extras)


def finish(
    batch: dict[str, Any], packed: TensorWithExtras, first: Item, unpack: bool
) -> tuple[dict[str, Any], TensorWithExtras]:
    about = {name: first[name] for name in ("visual_codes_dtype", "position_extras")}
    about["visual_codes_shape"] = (len(packed), *first["visual_codes_shape"][1:])
    if not unpack:
        return for_transfer(batch | about, lambda: packed, bits=False)
    bits = about["visual_codes_dtype"] == "bits"
    return for_transfer(batch, partial(unpack_codes, packed, about), bits)


def join(items: Sequence[Item], name: str) -> torch.Tensor:
    return torch.from_numpy(np.concatenate([peek(item, name) for item in items]))


def _features(items: Sequence[Item]) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    found = [unread(item, name) for item in items for name in FEATURE_KEYS]
    stored = [one for one in found if one and found[0] and one.encoding is found[0].encoding]
    if len(stored) == len(found):
        return join_features(stored[:: len(FEATURE_KEYS)], to_send=True)
    packed = np.concatenate([item["visual_codes_packed"] for item in items])
    return torch.from_numpy(packed), cat_extras([item["extras"] for item in items])


def shows_clip(item: Item) -> bool:
    stored = unread(item, "video_spans")
    return stored.has_clips if stored else bool(item.get("video_spans"))


def _media(item: Item) -> list[dict[str, Any]]:
    """Its pictures and clips, in the order of their pads."""
    preprocessing, found = peek(item, "preprocessing"), {}
    for kind in ("image", "video") if shows_clip(item) else ("image",):
        for one, spans in zip(preprocessing[f"{kind}s"], peek(item, f"{kind}_spans"), strict=True):
            positions = sum(stop - start for start, stop in spans)
            entry = found[spans[0][0]] = {"inputs": one.get("inputs"), "positions": positions}
            entry |= {"kind": kind} if kind == "video" else {}
    return [found[start] for start in sorted(found)]


def _same_recipe(item: Item, first: Item) -> bool:
    if item.get(RECIPE) in (None, first.get(RECIPE)):
        return True
    own, fullest = _parsed(item[RECIPE]), _parsed(first[RECIPE])
    return all(own[name] == fullest.get(name) for name in own.keys() - {"token_types"})


def _kind(item: Item) -> tuple[Any, ...]:
    return item["visual_codes_dtype"], *item["visual_codes_shape"][1:]


def _mask(rows: str, generated: torch.Tensor) -> torch.Tensor:
    masks = {"generated": generated, "observed": ~generated, "none": torch.zeros_like(generated)}
    if not isinstance(rows, str) or rows not in masks:
        raise SettingsError(f"rows must be all, generated, observed or none, not {rows!r}.")
    return masks[rows]


def _choose(
    packed: torch.Tensor, extras: Mapping[str, torch.Tensor], owner: Item, rows: torch.Tensor
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    if rows.dtype == torch.bool:
        if rows.shape != packed.shape[:1]:
            raise SettingsError(
                f"The mask has shape {tuple(rows.shape)}, but there are {len(packed)} rows of "
                "codes. Use a mask over visual positions, such as generated_flat_mask."
            )
        rows = rows.nonzero()[:, 0]
    return packed.index_select(0, rows), {
        name: extra.index_select(0, rows) if name in owner["position_extras"] else extra
        for name, extra in extras.items()
    }


def _unpack(packed: torch.Tensor, owner: Item) -> torch.Tensor:
    dtype, *shape = _kind(owner)
    if dtype != "bits":
        return as_features(packed, dtype, shape)
    if packed.device.type == "cpu":
        values = torch.from_numpy(np.unpackbits(packed.numpy()))
    else:
        values = shift_out_bits(packed)
    values = values.reshape(len(packed), 8 * packed.shape[1])[:, : math.prod(shape)]
    return values.reshape(len(packed), *shape).contiguous()


def shift_out_bits(packed: torch.Tensor) -> torch.Tensor:
    """(rows, bytes) to (rows, bits), most significant first, on any device."""
    shifts = torch.arange(7, -1, -1, dtype=torch.uint8, device=packed.device)
    return (packed.unsqueeze(-1) >> shifts).bitwise_and_(1).flatten(1)
