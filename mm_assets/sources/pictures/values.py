"""What a row holds in a picture's place: bytes, base64, a path or a web address."""

import base64
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from mm_assets.conversation import MediaContent, Stretch
from mm_assets.errors import RowRejected
from mm_assets.sources.containers.base import type_name

_NAME = re.compile(r"\.(jpe?g|jfif|png|gif|webp|bmp|tiff?|avif|hei[cf]|jp2|p[bgp]m)$", re.I)
# The first bytes of PNG, JPEG, GIF, WebP, BMP, TIFF, AVIF, HEIC or MP4, and Matroska, in base64.
BASE64_STARTS = "iVBORw0K|[/_]9j[/_]|R0lGOD|UklGR|Qk|SUkqA|TU0AK|AAAA..Z0eX|GkXfo"
_BASE64 = re.compile(rf"({BASE64_STARTS})[\w+/=\s-]{{40,}}")
_MEDIA_NAME = re.compile(r"\.(mp4|webm|mkv|avi|mov|m4[av]|wav|mp3|flac|ogg|opus|aac)$", re.I)
CLIP_SUFFIXES = (
    *("mp4", "webm", "mkv", "avi", "mov", "m4v", "mpg", "mpeg"),
    *("ts", "mts", "m2ts", "flv", "wmv", "ogv", "3gp"),
)
_CLIP_DATA = re.compile(rb"(?s)....ftyp(?!avi[fs]|hei[cx]|mif1|M4A)|\x1aE\xdf\xa3|RIFF....AVI ")
_WEB = ("http://", "https://")
HOLDERS = ("image", "image_url", "url", "path", "base64", "value", "source")


def is_picture_name(name: str) -> bool:
    return _NAME.search(name[-8:]) is not None


def is_media_name(name: str) -> bool:
    """Of a video or a sound."""
    return _MEDIA_NAME.search(name[-8:]) is not None


def name_in_address(text: str) -> str:
    """A web address without its query. Any other text as it is."""
    return re.split("[?#]", text, maxsplit=1)[0] if text[:8].lower().startswith(_WEB) else text


def points_at_picture(text: str) -> bool:
    """Whether it is a picture's name, a path, an address or base64, and not prose."""
    return is_picture_name(text.strip()) or re.fullmatch(r"[^\s/]*/\S+", text.strip()) is not None


def is_same_file(one: Any, other: Any) -> bool:
    """False only for two paths of which neither ends with the other: bytes may be any file's."""
    contents = [picture_content(one), picture_content(other)]
    paths = (posixpath.normpath(c.replace("\\", "/")) for c in contents if isinstance(c, str))
    ends = sorted((f"/{path.lstrip('/')}" for path in paths), key=len)
    return len(ends) < 2 or ends[1].endswith(ends[0])


def is_picture_data(data: bytes) -> bool:
    return _BASE64.match(base64.b64encode(data[:48]).decode()) is not None


def is_frame(value: Any) -> bool:
    """Whether it is a picture, in a list that may also be one of clips. A GIF is a clip there."""
    if isinstance(value, list) or (isinstance(value, dict) and "video" in value):
        return False
    content = picture_content(value)
    if isinstance(content, bytes):
        return is_picture_data(content) and not (content[:3] == b"GIF" or is_clip(content))
    return isinstance(content, str) and is_picture_name(content) and content[-3:].lower() != "gif"


def is_clip_name(name: str) -> bool:
    return name.rpartition(".")[2].lower() in CLIP_SUFFIXES and "." in name


def is_clip(content: MediaContent) -> bool:
    """Going by its name, or by the first bytes of MP4 and its kin, Matroska or AVI."""
    if isinstance(content, bytes):
        return _CLIP_DATA.match(content) is not None
    return is_clip_name(content) if isinstance(content, str) else isinstance(content, Stretch)


def cell_content(value: Any) -> MediaContent:
    """Bytes, a path, or an object whose `path` is used only where its `bytes` is null."""
    if isinstance(value, dict):
        data = value.get("bytes")
        if data is not None:
            return data if isinstance(data, bytes | Stretch) else _decoded(data, '"bytes"')
        value = value.get("path")
    if isinstance(value, str | bytes | Stretch | RowRejected):
        return str(value) if isinstance(value, str) else value
    if value is None:
        return RowRejected("missing_image", "the column is absent, null or empty")
    return RowRejected("missing_image", f"it holds a value of type {type_name(value)}, not a path")


def held_picture(value: Any) -> Any:
    """What an object holds under one of the usual names, however deep. None if it holds nothing."""
    while isinstance(value, dict) and value.get("bytes") is None:
        if value.get("base64"):
            return _decoded(str(value["base64"]).rpartition(",")[2], '"base64"')
        if value.get("type") == "base64" and value.get("data"):
            return _decoded(value["data"], '"data"')
        value = next((value[name] for name in HOLDERS if value.get(name)), None)
    return value


def picture_content(value: Any) -> MediaContent:
    content = cell_content(held_picture(value))
    if not isinstance(content, str):
        return content
    if content[:5].lower() == "data:":
        return _decoded(content.partition(",")[2], "the data: URI")
    if _BASE64.fullmatch(content):
        return _decoded(content, "the value")
    if content[:8].lower().startswith(_WEB):
        return RowRejected("web_address", "it is a web address, which is never fetched")
    return content.removeprefix("file://")


def in_base64(value: Any) -> Iterator[tuple[str, bytes]]:
    """Each text in a JSON value that is a whole file, with that file."""
    if isinstance(value, dict | list):
        for one in value.values() if isinstance(value, dict) else value:
            yield from in_base64(one)
    elif isinstance(value, str) and isinstance(data := picture_content(value), bytes):
        yield value, data


def content_in(members: Mapping[str, bytes | Stretch], value: Any) -> MediaContent:
    """As `picture_content`, where a path may name a file that came with the row."""
    content = picture_content(value)
    named = members and isinstance(content, str)
    return members.get(posixpath.basename(str(content)), content) if named else content


def _decoded(text: Any, what: str) -> MediaContent:
    if isinstance(text, str):
        packed = "".join(text.split()).rstrip("=")
        with suppress(ValueError):
            return base64.b64decode(packed + "=" * (-len(packed) % 4), b"-_", validate=True)
    return RowRejected("undecodable_image", f"{what} is not base64")
