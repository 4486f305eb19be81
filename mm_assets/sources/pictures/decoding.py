"""Image bytes to 8-bit RGB."""

import io
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from mm_assets.errors import RowRejected

# Each tells its size before it decodes, and none starts another program, as EPS does.
FORMATS = ("PNG", "JPEG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000")

_MOST_PIXELS = 2_000_000_000  # the upper bound of the setting `max_image_pixels`
_MOST_PNG_TEXT = 64 * 2**20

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


def decode_image(data: bytes, mode: str) -> Image.Image:
    """`mode` is the setting `decode`. Raises `RowRejected` for bytes that are no whole image."""
    image = _open(data)
    if mode != "plain":
        _scale_clear_colour(image)
    with _rejecting_damage():
        image.load()
    if mode == "plain":
        return _rgb(image)
    turn = _upright_turn(image)
    visible = _on_white(_eight_bit(image))
    return visible if turn is None else visible.transpose(turn)


def header_size(data: bytes) -> tuple[int, int]:
    """Width and height as stored, found without decoding. Raises `RowRejected`."""
    return _open(data).size


def _open(data: bytes) -> ImageFile.ImageFile:
    # These are global to the process and other libraries change them, so once is not enough.
    Image.MAX_IMAGE_PIXELS = _MOST_PIXELS
    PngImagePlugin.MAX_TEXT_CHUNK = _MOST_PNG_TEXT
    ImageFile.LOAD_TRUNCATED_IMAGES = False
    with _rejecting_damage():
        return Image.open(io.BytesIO(data), formats=FORMATS)


@contextmanager
def _rejecting_damage() -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise RowRejected("image_too_large", f"over {2 * _MOST_PIXELS:,} pixels") from error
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


def _scale_clear_colour(image: ImageFile.ImageFile) -> None:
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
    samples = np.nan_to_num(np.asarray(image))
    # 32-bit samples have no agreed white, so the brightest tells which scale was meant.
    if (
        image.mode.startswith("I;16")
        or (image.mode, image.format) == ("I", "PPM")
        or samples.max() > 255
    ):
        levels = samples // 256
    elif image.mode == "F" and samples.max() <= 1:
        levels = np.rint(samples * 255)
    else:
        levels = samples
    grey = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
    if (clear := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(samples != clear))
    return grey


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return _rgb(image)
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(layer, mask=layer)
    return white


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode == "RGB":
        return image
    with _rejecting_damage():
        return image.convert("RGB")
