"""A dict of Python's values as JSON, with its files and images beside it."""

import io
import json
import os
import struct
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np
from PIL import ExifTags, Image

from mm_assets.errors import SourceError
from mm_assets.sources.containers.base import DEEPEST, ClassName
from mm_assets.sources.memory.shards import PackedRow

LARGEST_ROW = 2**30
_PLAIN = (str, int, float, bool, type(None))
_IN_PNG, _IN_TIFF = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B"), ("CMYK", "I", "F")
_KEPT_FORMATS = ("JPEG", "MPO", "PNG", "WEBP", "GIF")
_WITHOUT_PIXELS = (
    "was a PIL image, of which Dataset.map has kept the attributes and lost the pixels. Leave the "
    'images in their own column, "image" or "images", with {"type": "image"} in their places in '
    "the messages; or give build a generator, as in (to_chat(row) for row in dataset)"
)
_MAYBE_TURNED = (
    "was made from a photo whose EXIF says that it lies turned, and may or may not have been "
    "turned upright since. Give its path, or apply PIL.ImageOps.exif_transpose right after "
    "Image.open. If it is upright as it is, call its getexif().clear()"
)

_Place = tuple[str | int, ...]


def packed(row: Any, name: str) -> PackedRow:
    """`name` is what a message calls the row. Nothing of `row` is referred to afterwards."""
    if not isinstance(row, Mapping):
        raise SourceError(f"{name} is a {type(row).__name__}. Each row must be a dict.")
    packer = _Packer(name)
    fields = json.dumps(packer.plain(row, ()), separators=(",", ":"))
    places = json.dumps([packer.of_files, packer.of_classes])
    if (one := PackedRow.of(fields, places, packer.files)).size > LARGEST_ROW:
        raise SourceError(f"{name} holds over 1 GiB. Give its clips or images as paths.")
    return one


class _Packer:
    def __init__(self, name: str) -> None:
        self._name = name
        self.files: list[bytes] = []
        self.of_files: list[_Place] = []
        self.of_classes: list[tuple[_Place, int]] = []

    def plain(self, value: Any, place: _Place) -> Any:
        if type(value) in _PLAIN:
            return value
        if len(place) > DEEPEST:
            raise self._refusal(place[:1], f"is nested over {DEEPEST} deep. Remove it")
        if isinstance(value, Mapping):
            if "has_transparency_data" in value:
                raise self._refusal(place, _WITHOUT_PIXELS)
            # Beside its bytes, a file's path says only where it once lay.
            is_file = place and value.keys() == {"bytes", "path"} and value["bytes"] is not None
            keys = ["bytes"] if is_file else list(value)
            if len(set(map(str, keys))) < len(keys):
                raise self._refusal(place, "has two keys that are written alike. Rename one")
            return {str(key): self.plain(value[key], (*place, str(key))) for key in keys}
        if isinstance(value, list | tuple):
            return [self.plain(one, (*place, number)) for number, one in enumerate(value)]
        if isinstance(value, bytes | bytearray | memoryview):
            self.files.append(bytes(value))
            self.of_files.append(place)
            return None
        if isinstance(value, ClassName):
            self.of_classes.append((place, value.number))
        if isinstance(value, _PLAIN):
            return value
        return self.plain(self._simpler(value, place), place)

    def _simpler(self, value: Any, place: _Place) -> Any:
        if isinstance(value, Image.Image):
            try:
                value.load()  # This turns a TIFF, and drops its orientation.
                # Only what `Image.open` gave has a format, and no method turns an image in place.
                if _orientation(value) != 1 and not value.format:
                    raise self._refusal(place, _MAYBE_TURNED)
                return {"bytes": _own_file(value) or _lossless(value)}
            except (OSError, ValueError, SyntaxError) as error:
                cause = f"is an image that cannot be read ({error}). Give its path, or leave it out"
                raise self._refusal(place, cause) from error
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, io.BytesIO):
            return value.getvalue()
        if isinstance(value, date | time | timedelta | Decimal | UUID):
            return str(value) if value == value else None  # pandas' NaT is a date.
        if isinstance(value, np.floating):
            return float(str(value))
        if hasattr(value, "tolist") and getattr(value, "ndim", 3) < 3:
            return list(value) if isinstance(value, np.ndarray) and value.ndim else value.tolist()
        if source := getattr(value, "_hf_encoded", None):  # A clip that `datasets` has opened.
            return source
        raise self._refusal(
            place,
            f"is a {type(value).__name__}, which cannot be stored. Give an image as a PIL image, "
            "bytes or a path, a clip as bytes or a path, and anything else as JSON's types",
        )

    def _refusal(self, place: _Place, cause: str) -> SourceError:
        return SourceError(f"{self._name}: row{''.join(f'[{key!r}]' for key in place)} {cause}.")


def _orientation(image: Image.Image) -> int:
    with suppress(OSError, ValueError, SyntaxError, struct.error):
        if (orientation := image.getexif().get(ExifTags.Base.Orientation, 1)) in range(2, 9):
            return int(orientation)
    return 1


def _own_file(image: Image.Image) -> bytes | None:
    """The file that it was opened from, if that still shows exactly the same."""

    def shown(one: Image.Image) -> tuple[Any, ...]:
        return one.tobytes(), one.mode, one.size, one.getpalette(), one.info.get("transparency")

    if image.format in _KEPT_FORMATS and (path := getattr(image, "filename", None)):
        with suppress(OSError, ValueError, SyntaxError):
            again = Image.open(io.BytesIO(data := Path(os.fsdecode(path)).read_bytes()))
            if shown(again) == shown(image) and _orientation(again) == _orientation(image):
                return data
    return None


def _lossless(image: Image.Image) -> bytes:
    """With its orientation, so that it is decoded as its file would be."""
    exif = Image.Exif()
    if (orientation := _orientation(image)) != 1:
        exif[ExifTags.Base.Orientation] = orientation
    if image.mode not in (*_IN_PNG, *_IN_TIFF):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    file = io.BytesIO()
    if image.mode in _IN_PNG:
        image.save(file, "PNG", compress_level=1, exif=exif or None)
    else:
        # Pillow would carry over all the tags of a file.
        Image.frombytes(image.mode, image.size, image.tobytes()).save(file, "TIFF", exif=exif)
    return file.getvalue()
