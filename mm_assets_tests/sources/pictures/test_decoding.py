import io
import random
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps, PngImagePlugin

from mm_assets.errors import RowRejected
from mm_assets.sources.pictures.decoding import FORMATS, decode_image, memory_turn
from mm_assets_tests.kit.corpus import png, saved

WHITE = [255, 255, 255]


def picture():
    return Image.open(io.BytesIO(png(size=(24, 16))))


def pixels(data, mode="visual"):
    image = decode_image(data, mode)
    assert image.mode == "RGB"
    return np.asarray(image).tolist()


def two_pixel_png(depth, colour_type, samples, clear):
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", 2, 1, depth, colour_type, 0, 0, 0),
        b"tRNS": bytes(clear),
        b"IDAT": zlib.compress(bytes([0, *samples])),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        for kind, body in chunks.items()
    )


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_exif_orientation_is_applied_once(image_format):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[274] = orientation
        data = saved(picture(), image_format, exif=exif.tobytes())
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert pixels(data) == np.asarray(upright).tolist()
        assert upright.size == ((16, 24) if orientation > 4 else (24, 16))


def test_damaged_exif_leaves_a_picture_as_stored():
    assert pixels(saved(picture(), exif=b"Exif\0\0nonsense")) == np.asarray(picture()).tolist()


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_alpha_is_laid_on_white_and_plain_decoding_drops_it(mode):
    image = Image.new(mode, (3, 1))
    image.putalpha(Image.frombytes("L", (3, 1), bytes([0, 128, 255])))
    assert pixels(saved(image)) == [[WHITE, [127] * 3, [0] * 3]]
    assert pixels(saved(image), "plain") == [[[0] * 3] * 3]


@pytest.mark.parametrize("image_format", ["PNG", "GIF"])
def test_a_clear_palette_entry_is_white(image_format):
    image = Image.frombytes("P", (2, 1), bytes([0, 1]))
    image.putpalette([9, 9, 9, 200, 0, 0])
    assert pixels(saved(image, image_format, transparency=0)) == [[WHITE, [200, 0, 0]]]


@pytest.mark.parametrize(
    ("depth", "colour_type", "samples", "clear", "other"),
    [
        (2, 0, [0b0110_0000], [0, 1], [170] * 3),
        (4, 0, [0x12], [0, 1], [34] * 3),
        (8, 0, [1, 2], [0, 1], [2] * 3),
        (16, 0, [1, 2, 1, 3], [1, 2], [1] * 3),
        (8, 2, [1, 2, 3, 4, 5, 6], [0, 1, 0, 2, 0, 3], [4, 5, 6]),
        (16, 2, [1, 2, 3, 4, 5, 6, 2, 2, 4, 4, 6, 6], [1, 2, 3, 4, 5, 6], [2, 4, 6]),
    ],
)
def test_a_clear_colour_is_white_at_any_depth(depth, colour_type, samples, clear, other):
    assert pixels(two_pixel_png(depth, colour_type, samples, clear)) == [[WHITE, other]]


@pytest.mark.parametrize(
    ("image_format", "dtype", "white"),
    [
        ("PNG", "uint16", 65535),
        ("PPM", "uint16", 65535),
        ("TIFF", ">u2", 65535),
        ("TIFF", "int32", 65535),
        ("TIFF", "int32", 255),
        ("TIFF", "float32", 1),
    ],
)
def test_deep_samples_are_scaled_not_clipped(image_format, dtype, white):
    samples = (np.array([[0, 100, 255]]) * white / 255).astype(dtype)
    assert pixels(saved(Image.fromarray(samples), image_format)) == [[[0] * 3, [100] * 3, WHITE]]


def test_a_png_with_megabytes_of_text_decodes():
    text = PngImagePlugin.PngInfo()
    text.add_text("workflow", "x" * 5_000_000, zip=True)
    assert pixels(saved(picture(), pnginfo=text)) == np.asarray(picture()).tolist()


def test_a_truncated_file_is_rejected_even_after_a_library_allowed_them(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(RowRejected, match="truncated"):
        decode_image(png(size=(300, 300))[:-200], "visual")


def test_a_program_keeps_its_own_options_and_they_decide_nothing(monkeypatch):
    data = png(size=(300, 300))
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with ThreadPoolExecutor(4) as threads:
        sizes = set(threads.map(lambda _: decode_image(data, "visual").size, range(40)))
    assert sizes == {(300, 300)}
    assert (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES) == (100, True)
    assert (PngImagePlugin.MAX_TEXT_CHUNK, Image.core.get_block_size()) == (2**20, 16 * 2**20)


def test_eps_is_not_an_image():
    with pytest.raises(RowRejected, match="not one of PNG"):
        decode_image(saved(picture(), "EPS"), "visual")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("image_format", FORMATS)
def test_damage_gives_a_picture_or_a_reject(image_format):
    whole, chance = saved(picture(), image_format), random.Random(0)
    outcomes = set()
    for _ in range(60):
        data = bytearray(whole)
        data[chance.randrange(min(len(data), 300))] = 0
        try:
            outcomes.add(decode_image(bytes(data[: chance.choice([-40, None])]), "visual").mode)
        except RowRejected as rejected:
            outcomes.add(rejected.reason)
    assert "undecodable_image" in outcomes
    assert outcomes <= {"RGB", "undecodable_image", "image_too_large"}


@pytest.mark.parametrize(
    ("raised", "seen"),
    [
        (MemoryError(), MemoryError),
        (OSError("out of memory when reading image file"), MemoryError),
        (RuntimeError("a bug"), RuntimeError),
        (AttributeError("a bug"), AttributeError),
    ],
)
def test_lack_of_memory_or_a_bug_is_no_reject(monkeypatch, raised, seen):
    def fail(image):
        raise raised

    data = png()
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load_prepare", fail)
    with pytest.raises(seen):
        decode_image(data, "visual")


def test_a_huge_picture_waits_for_one_in_another_process_and_a_small_one_does_not():
    script = """
from mm_assets.sources.pictures.decoding import memory_turn
for side in (100, 10_000):
    with memory_turn((side, side)):
        print(side, flush=True)
"""
    with memory_turn((10_000, 10_000)):
        other = subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True)
        assert other.stdout.readline() == "100\n"
        with pytest.raises(subprocess.TimeoutExpired):
            other.wait(1)
    assert other.communicate(timeout=60)[0] == "10000\n"
