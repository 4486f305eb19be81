"""A clip's frames, read again from the source and made small enough for a page."""

from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from mm_assets.sources.kinds import kind_named

_FRAME = (160, 160)


def evenly(count: int, most: int) -> list[int]:
    """The places of at most `most` of `count` frames, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def small_frames(
    file: BinaryIO, parameters: Mapping[str, Any], numbers: Sequence[int]
) -> list[Image.Image]:
    """Raises `RowRejected`."""
    with kind_named("video").load(file, {**parameters, "frames": numbers}) as frames:
        return list(map(_small, frames))


def _small(frame: np.ndarray) -> Image.Image:
    picture = Image.fromarray(frame)
    picture.thumbnail(_FRAME)
    return picture


def side_by_side(pictures: Sequence[Image.Image]) -> Image.Image:
    return Image.fromarray(np.hstack(list(map(np.asarray, pictures))))
