"""A sample's pictures at their final size and its clips' frames, within a budget of bytes."""

import base64
import io
import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from PIL import Image, ImageOps

from mm_assets.errors import RowRejected, ShardError
from mm_assets.reader.pictures import recorded_picture
from mm_assets.report.clips import evenly, small_frames
from mm_assets.sources.rows import Row
from mm_assets.store.recorded_media import RecordedClip, recorded_clips

_LARGEST_LOSSLESS = 80_000
_JPEGS = ({"quality": 85, "subsampling": 0}, {"quality": 70}, {"quality": 45})
_MOST_PIXELS = 2**23
_THUMBNAIL = (64, 64)
_OVER_BUDGET = "left out to keep the page small"


class Shown(NamedTuple):
    """How much of a sample a page shows at most."""

    media: int
    frames: int
    """Of each clip."""


class Frame(NamedTuple):
    url: str
    number: int
    seconds: float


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
    clip: RecordedClip | None = None
    frames: Sequence[Frame] = ()
    """Some or all of the clip's chosen frames, in place of `url`."""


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
    record: Mapping[str, Any], row: Row | None, shown: Sequence[int], most: Shown, budget: Budget
) -> dict[int, Figure]:
    """For the media `shown`. No `row` means no source."""
    made, clips, numbers = {}, recorded_clips(record), itertools.count()
    places = {
        index: evenly(len(clips[index].frames), most.frames) if index in clips else [0]
        for index in shown[: most.media]
    }
    total = sum(map(len, places.values()))
    for index in shown:
        image, clip, pictures = record["preprocessing"]["images"][index], clips.get(index), []
        final, absence = _final(image), _OVER_BUDGET if row else "source out of reach"
        if row and index in places and (clip or final[0] * final[1] <= _MOST_PIXELS):
            pictures = _pictures(row, record["preprocessing"], index, places[index])
            absence = absence if pictures else "no longer in the source"
        first = pictures[0] if pictures and index == shown[0] else None
        small = _saved(ImageOps.fit(first, _THUMBNAIL), "png") if first else None
        urls = [budget.data_url(picture, next(numbers), total) for picture in pictures]
        frames = [
            Frame(url, clip.frames[place], clip.seconds[place])
            for url, place in zip(urls, places.get(index, ()), strict=False)
            if clip and url
        ]
        role, decoded = record["image_roles"][index], image["sizes"]["decoded"]
        url = urls[0] if urls and not clip else None
        made[index] = Figure(image["key"], role, decoded, final, url, absence, small, clip, frames)
    return made


def _pictures(
    row: Row, preprocessing: Mapping[str, Any], index: int, places: Sequence[int]
) -> list[Image.Image]:
    """The picture, or those of a clip's chosen frames. Empty if the row no longer has them."""
    image = preprocessing["images"][index]
    with suppress(ShardError, RowRejected):
        if image.get("kind") == "video":
            file, numbers = row.open_recorded(image["key"], image["sha256"]), image["frames"]
            return (
                small_frames(file, image["parameters"], [numbers[n] for n in places])
                if file
                else []
            )
        if picture := recorded_picture(row, preprocessing, index):
            # The processor's kernel needs torch. Pillow's gives its size, and nearly its levels.
            return [picture.resize(_final(image), Image.Resampling.BICUBIC)]
    return []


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
