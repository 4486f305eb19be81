"""Image bytes to 8-bit RGB."""

import io
import os
import struct
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from PIL import ExifTags, Image, ImageFile, ImageSequence, UnidentifiedImageError

from mm_assets.errors import RowRejected
from mm_assets.sources.pictures.options import MOST_PIXELS, pillow_options

# Each tells its size before it decodes, and none starts another program, as EPS does.
FORMATS = ("PNG", "JPEG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000")

LONGEST_SIDE = 1_000_000
"""Pillow takes memory for a whole line, and for each line, before it reads any."""
_HUGE_PIXELS = 2**25
_STRIP_PIXELS = 2**22
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
_MOST_PAGES_COUNTED = 10_000
_PREVIEW_OR_MASK = 0b101  # of a TIFF's NewSubfileType

# What Pillow's parsers raise on damaged bytes.
_DAMAGE = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    IndexError,
    OverflowError,
    struct.error,
    zlib.error,
)

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@pillow_options()
def decode_image(data: bytes, mode: str) -> Image.Image:
    """`mode` is the setting `decode`. Raises `RowRejected` for bytes that are no whole image."""
    image: Image.Image = _open(data)
    if mode != "plain":
        _scale_clear_colour(image)
    with _rejecting_damage():
        image.load()
    if mode == "plain":
        return _rgb(image)
    turn = _upright_turn(image)
    # One name for each stage, so that no more than two copies of a huge picture exist at once.
    image = _eight_bit(image)
    image = _on_white(image)
    return image if turn is None else image.transpose(turn)


def is_huge(size: tuple[int, int]) -> bool:
    return size[0] * size[1] > _HUGE_PIXELS


def memory_turn(size: tuple[int, int]) -> AbstractContextManager[object]:
    """Huge pictures take turns across threads and processes, or memory would grow with cores."""
    if not is_huge(size):
        return nullcontext()
    return FileLock(Path(tempfile.gettempdir(), f"mm-assets-huge-picture-{os.getuid()}.lock"))


def strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Bands of whole lines, each with its top, for work that would copy the whole picture."""
    lines = max(1, _STRIP_PIXELS // image.width)
    if image.height <= lines:
        yield 0, image
        return
    for top in range(0, image.height, lines):
        yield top, image.crop((0, top, image.width, min(top + lines, image.height)))


@pillow_options()
def header_size(data: bytes) -> tuple[int, int]:
    """Width and height as stored, found without decoding. Raises `RowRejected`."""
    return _open(data).size


def allowed_size(data: bytes, max_pixels: int) -> tuple[int, int]:
    """As `header_size`, and rejects a picture that is too large to decode."""
    width, height = size = header_size(data)
    shown = f"{width:,} x {height:,} pixels"
    if width * height > max_pixels:
        raise RowRejected("image_too_large", f"{shown}; max_image_pixels is {max_pixels:,}")
    if max(size) > LONGEST_SIDE:
        raise RowRejected("image_too_large", f"{shown}; a side may have {LONGEST_SIDE:,}")
    return size


@pillow_options()
def require_one_page(data: bytes) -> None:
    """Raises `RowRejected` for a TIFF of several pages, whose text may be about any of them."""
    if not data.startswith((b"II", b"MM")):
        return
    later: Iterator[Any] = islice(ImageSequence.Iterator(_open(data)), 1, _MOST_PAGES_COUNTED)
    try:
        with _rejecting_damage():
            kinds = [page.tag_v2.get(ExifTags.Base.NewSubfileType, 0) for page in later]
            pages = 1 + sum(not kind & _PREVIEW_OR_MASK for kind in kinds)
    except (TypeError, KeyError) as error:
        raise RowRejected("undecodable_image", "it is a TIFF with a damaged page") from error
    if pages > 1:
        raise RowRejected(
            "undecodable_image", f"it is a TIFF of {pages:,} pages; save each as its own picture"
        )


def _open(data: bytes) -> ImageFile.ImageFile:
    if data[4:8] == b"ftyp" and data[8:12] in _HEIC_BRANDS and b"avif" not in data[:64]:
        raise RowRejected("undecodable_image", "it is HEIC, which is not read; save it as JPEG")
    with _rejecting_damage():
        return Image.open(io.BytesIO(data), formats=FORMATS)


@contextmanager
def _rejecting_damage() -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise RowRejected("image_too_large", f"over {2 * MOST_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        # Pillow's own message holds a memory address, and a reject's detail must be repeatable.
        raise RowRejected("undecodable_image", f"not one of {', '.join(FORMATS)}") from error
    except (*_DAMAGE, RuntimeError) as error:
        if "out of memory" in str(error).lower():
            raise MemoryError(str(error)) from error
        # Only the AVIF decoder reports damage as a RuntimeError.
        if isinstance(error, RuntimeError) and not str(error).startswith("Failed to decode"):
            raise
        raise RowRejected("undecodable_image", str(error) or type(error).__name__) from error


def _scale_clear_colour(image: Any) -> None:
    """Pillow brings a PNG's samples to 8 bits, but not the one colour that stands for clear."""
    clear = image.info.get("transparency")
    if clear is None or image.format != "PNG" or not image.tile:
        return
    stored = image.tile[0].args
    if stored == "RGB;16B":
        image.info["transparency"] = tuple(sample >> 8 for sample in clear)
    elif stored in ("L;2", "L;4") and clear <= (top := 3 if stored == "L;2" else 15):
        image.info["transparency"] = clear * 255 // top


def _upright_turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except _DAMAGE:
        return None  # A viewer shows a picture with damaged EXIF as it is stored.


def _eight_bit(image: Image.Image) -> Image.Image:
    if not image.mode.startswith(("I", "F")):
        return image
    # 32-bit samples have no agreed white, so the brightest tells which scale was meant.
    brightest = max(np.nan_to_num(np.asarray(strip)).max() for _, strip in strips(image))
    deep = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    clear = image.info.get("transparency")
    whole = Image.new("L" if clear is None else "LA", image.size)
    for top, strip in strips(image):
        levels = samples = np.nan_to_num(np.asarray(strip))
        if deep or brightest > 255:
            levels = samples // 256
        elif image.mode == "F" and brightest <= 1:
            levels = np.rint(samples * 255)
        grey = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
        if clear is not None:
            grey.putalpha(Image.fromarray(samples != clear))
        whole.paste(grey, (0, top))
    return whole


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return _rgb(image)
    white = Image.new("RGB", image.size, "white")
    for top, strip in strips(image):
        layer = strip if strip.mode == "RGBA" else strip.convert("RGBA")
        white.paste(layer, (0, top), layer)
    return white


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode == "RGB":
        return image
    with _rejecting_damage():
        return image.convert("RGB")
