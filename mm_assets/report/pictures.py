"""A sample's pictures at their final size, and pictures as data URLs within a budget of bytes."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageOps

from mm_assets.errors import ShardError
from mm_assets.reader.pictures import recorded_picture
from mm_assets.sources.rows import Row

_LARGEST_LOSSLESS = 80_000
_JPEGS = ({"quality": 85, "subsampling": 0}, {"quality": 70}, {"quality": 45})
_MOST_PIXELS = 2**23
_THUMBNAIL = (64, 64)
_OVER_BUDGET = "left out to keep the page small"

Address = Callable[[Image.Image, int, int], str | None]
"""Given a picture, its number and how many are shown, its URL. None leaves it out."""


@dataclass(frozen=True)
class Figure:
    key: str
    role: str
    decoded: Sequence[int]
    final: Sequence[int]
    """Width and height."""
    url: str | None
    absence: str
    """Why there is no `url`, if there is none."""
    thumbnail: str | None
    """Only a sample's first picture has one."""


@dataclass
class Budget:
    bytes: int

    def data_url(self, picture: Image.Image, number: int = 0, count: int = 1) -> str | None:
        """Drawings are small without loss. A photograph is the best JPEG that fits its share."""
        share, best = self.bytes // (count - number), _saved(picture, "png", compress_level=2)
        if len(best) > min(share, _LARGEST_LOSSLESS):
            for options in _JPEGS:
                best = min(best, _saved(picture, "jpeg", **options), key=len)
                if len(best) <= share:
                    break
        self.bytes -= len(best)
        return best if self.bytes >= 0 else None


def figures(
    record: Mapping[str, Any], row: Row | None, shown: Sequence[int], most: int, address: Address
) -> dict[int, Figure]:
    """For the pictures `shown`, of which at most `most` are made. No `row` means no source."""
    made = {}
    for number, index in enumerate(shown):
        image, url, small = record["preprocessing"]["images"][index], None, None
        final, absence = _final(image), _OVER_BUDGET if row else "source out of reach"
        if row and number < most and final[0] * final[1] <= _MOST_PIXELS:
            if picture := _picture(row, record["preprocessing"], index):
                small = None if number else _saved(ImageOps.fit(picture, _THUMBNAIL), "png")
                url = address(picture, number, min(len(shown), most))
            else:
                absence = "no longer in the source"
        role, decoded = record["image_roles"][index], image["sizes"]["decoded"]
        made[index] = Figure(image["key"], role, decoded, final, url, absence, small)
    return made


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


def _saved(picture: Image.Image, kind: str, **options: Any) -> str:
    # A colour profile would make a browser show other levels than the model gets.
    picture.info.clear()
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
