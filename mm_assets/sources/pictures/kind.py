"""Pictures, as a `MediaKind`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, BinaryIO

from PIL import Image

from mm_assets.conversation import Media
from mm_assets.errors import RowRejected
from mm_assets.io.folder import LFS_POINTER
from mm_assets.settings import Settings
from mm_assets.sources.pictures import decoding, sketches
from mm_assets.sources.pictures.options import pillow_options


@pillow_options()
def describe(file: BinaryIO, media: Media, settings: Settings) -> Media:
    data = file.read()
    if data.startswith(LFS_POINTER):
        raise RowRejected("undecodable_image", 'a Git LFS pointer; run "git lfs pull"')
    size = decoding.allowed_size(data, settings.max_image_pixels)
    decoding.require_one_page(data)
    with decoding.memory_turn(size):
        image = decoding.decode_image(data, settings.decode)
        width, height = image.size
        pixels, small = sketches.pixels_digest(image), sketches.thumbnail_of(image)
        del image  # Before the next huge picture has its turn.
    sketch = sketches.sketch_of(small)
    return replace(media, width=width, height=height, pixels_sha256=pixels, sketch=sketch)


@contextmanager
def load(file: BinaryIO, parameters: Mapping[str, Any]) -> Iterator[Image.Image]:
    data = file.read()
    with pillow_options(), decoding.memory_turn(decoding.header_size(data)):
        yield decoding.decode_image(data, parameters["decode"])
