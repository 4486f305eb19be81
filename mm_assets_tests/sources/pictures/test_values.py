import base64
import hashlib
import io
import struct
import zlib

import pytest
from PIL import Image

from mm_assets_tests.kit.chats import said
from mm_assets_tests.kit.corpus import png, saved, write_rows
from mm_assets_tests.kit.validation import results

DATA = png()
BASE64 = base64.b64encode(DATA).decode()
URI = f"data:image/png;base64,{BASE64}"


def judged(tmp_path, row, data=DATA):
    (tmp_path / "p.png").write_bytes(data)
    (found,) = results(write_rows(tmp_path / "a.jsonl", [row]))
    return found


def digests(row):
    return [image.sha256 for image in row.conversation.media]


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image", "image": "p.png"},
        {"type": "image", "path": "p.png", "text": None},
        {"type": "image", "url": URI},
        {"type": "image", "value": "p.png"},
        {"type": "image", "base64": BASE64},
        {"type": "image", "image": {"bytes": None, "path": "p.png"}},
        {"type": "image", "source": {"type": "base64", "data": BASE64}},
        {"type": "image_url", "image_url": {"url": URI, "detail": "low"}},
        {"type": "input_image", "image_url": URI},
        {"image": "p.png"},
    ],
    ids=",".join,
)
def test_a_part_holds_its_picture_under_any_usual_name(tmp_path, part):
    assert digests(judged(tmp_path, said([part], "a"))) == [hashlib.sha256(DATA).hexdigest()]


@pytest.mark.parametrize("encode", [base64.encodebytes, base64.urlsafe_b64encode])
@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF", "AVIF"])
def test_bare_base64_is_told_from_a_path(tmp_path, image_format, encode):
    data = saved(Image.open(io.BytesIO(DATA)), image_format)
    row = said("q", "a", image=encode(data).decode().rstrip("="))
    assert digests(judged(tmp_path, row)) == [hashlib.sha256(data).hexdigest()]


@pytest.mark.parametrize(
    ("value", "reason", "detail"),
    [
        ("https://pictures.invalid/a.png", "web_address", "never fetched"),
        ("data:image/png;base64,?", "undecodable_image", "not base64"),
        ([None], "missing_image", "null"),
        ([True], "missing_image", "boolean"),
    ],
)
def test_what_is_no_picture_is_a_reject_that_says_why(tmp_path, value, reason, detail):
    found = judged(tmp_path, said("q", "a", images=value))
    assert (found.reason, detail in found.detail) == (reason, True)


@pytest.mark.parametrize("size", [(90_000_000, 1), (1, 90_000_000), (2**31 - 1, 2**31 - 1)])
def test_a_tiny_png_that_declares_a_huge_side_is_a_reject(tmp_path, size):
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", *size, 8, 2, 0, 0, 0),
        b"IDAT": zlib.compress(bytes(100)),
        b"IEND": b"",
    }
    data = b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        for kind, body in chunks.items()
    )
    assert len(data) == 69
    assert judged(tmp_path, said("q", "a", image="p.png"), data).reason == "image_too_large"


@pytest.mark.parametrize("brands", [b"heic\0\0\0\0mif1heic", b"mif1\0\0\0\0mif1heic"])
def test_heic_is_named_whatever_its_file_is_called(tmp_path, brands):
    found = judged(tmp_path, said("q", "a", image="p.png"), b"\0\0\0\x18ftyp" + brands + bytes(99))
    assert found.reason == "undecodable_image"
    assert found.detail == "image_0: it is HEIC, which is not read; save it as JPEG"
