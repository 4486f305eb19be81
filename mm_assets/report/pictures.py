"""A sample's pictures at their final size, as data URLs within a budget of bytes."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageOps

from mm_assets.errors import ShardError
from mm_assets.reader.pictures import recorded_picture
from mm_assets.sources.rows import Row

_LARGEST_LOSSLESS = 80_000
_JPEGS = ({"quality": 85, "subsampling": 0}, {"quality": 70}, {"quality": 45})
_MOST_PIXELS = 2**23
_THUMBNAIL, _SMALL, _SMALL_BYTES = (64, 64), (256, 256), 20_000
_OVER_BUDGET = "left out to keep the page small"


@dataclass(frozen=True)
class Figure:
    key: str
    role: str
    decoded: Sequence[int]
    final: Sequence[int]
    """Width and height."""
    url: str | None
    absence: str | None
    """Why there is no `url`."""
    thumbnail: str | None
    """Only a sample's first picture has one."""


def figures(
    record: Mapping[str, Any], row: Row | None, shown: Sequence[int], most: int, budget: int
) -> dict[int, Figure]:
    """For the pictures `shown`, of which at most `most` are made. No `row` means no source."""
    made = {}
    for number, index in enumerate(shown):
        image = record["preprocessing"]["images"][index]
        decoded, final = image["sizes"]["decoded"], _final(image)
        url = absence = thumbnail = None
        if row is None:
            absence = "source out of reach"
        elif number >= most or budget <= 0 or final[0] * final[1] > _MOST_PIXELS:
            absence = _OVER_BUDGET
        elif (picture := _picture(row, record["preprocessing"], index)) is None:
            absence = "no longer in the source"
        else:
            url = _data_url(picture, budget // (min(len(shown), most) - number))
            budget -= len(url)
            if budget < 0:
                url, absence = None, _OVER_BUDGET
            if number == 0:
                thumbnail = _saved(ImageOps.fit(picture, _THUMBNAIL), "png")
        role = record["image_roles"][index]
        made[index] = Figure(image["key"], role, decoded, final, url, absence, thumbnail)
    return made


def small_url(picture: Image.Image) -> str:
    picture.thumbnail(_SMALL)
    return _data_url(picture, _SMALL_BYTES)


def _picture(row: Row, preprocessing: Mapping[str, Any], index: int) -> Image.Image | None:
    try:
        picture = recorded_picture(row, preprocessing, index)
    except ShardError:
        return None
    # The processor's own kernel needs torch. Pillow's gives its size, and nearly its levels.
    size = _final(preprocessing["images"][index])
    return picture and picture.resize(size, Image.Resampling.BICUBIC)


def _final(image: Mapping[str, Any]) -> tuple[int, int]:
    """A checkpoint's own processor does not say; such a picture is shown as it goes in."""
    width, height = image["sizes"].get("final") or image["sizes"]["decoded"]
    shrink = 1 if "final" in image["sizes"] else max(1, max(width, height) / 2048)
    return max(1, round(width / shrink)), max(1, round(height / shrink))


def _data_url(picture: Image.Image, share: int) -> str:
    """Drawings are small without loss. A photograph becomes the best JPEG that fits `share`."""
    best = _saved(picture, "png", compress_level=2)
    if len(best) > min(share, _LARGEST_LOSSLESS):
        for options in _JPEGS:
            best = min(best, _saved(picture, "jpeg", **options), key=len)
            if len(best) <= share:
                break
    return best


def _saved(picture: Image.Image, kind: str, **options: Any) -> str:
    # A colour profile would make a browser show other levels than the model gets.
    picture.info.clear()
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
