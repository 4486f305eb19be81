"""The images and clips that a stored row carries in base64, as a thumbnail in its metadata.

No model sees them, but the store has their bytes, so an exclusion of one applies to the row.
"""

import base64
import io
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

import pyarrow.compute as pc

from mm_assets.conversation import Media
from mm_assets.errors import RowRejected
from mm_assets.io.digests import digest_bytes
from mm_assets.libraries import require_library
from mm_assets.settings import Settings
from mm_assets.sources.kinds import kind_named
from mm_assets.sources.pictures.values import BASE64_STARTS, in_base64, is_clip, picture_content
from mm_assets.store.formats.tables import stream_tables
from mm_assets.store.records import FileRef
from mm_assets.store.store import Store

# Arrow reads it too. It is matched in JSON, where a line break is an escape.
_SIGN = re.compile(rf'"({BASE64_STARTS})[\w+/=\\ -]{{40}}|"(?i:data):|;base64,')
_WITHIN_TEXT = re.compile(r";base64,([A-Za-z0-9+/_-]+)")


def carrying_rows(store: Store, rows: FileRef) -> Iterator[tuple[int, list[str]]]:
    """A row and one file's `carried_ids`, for each such file in a table of rows."""
    for table in stream_tables(store, rows, ["row", "conversation"]):
        likely = table.filter(pc.match_substring_regex(table["conversation"], _SIGN.pattern))
        for row in likely.to_pylist():
            yield from ((row["row"], ids) for ids in carried_ids(row["conversation"]))


def carried_ids(conversation: str) -> Iterator[list[str]]:
    """The digest of each file in that JSON, and then its `pixels_ids`."""
    for data in carried_files(conversation):
        yield [digest_bytes(data), *pixels_ids(data, Settings())]


def carried_files(text: str) -> list[bytes]:
    """Each file that is a whole value of that JSON, or a data URL within one."""
    if not _SIGN.search(text):
        return []
    whole = (data for _, data in in_base64(json.loads(text)))
    return list(dict.fromkeys([*whole, *filter(None, map(_within, _WITHIN_TEXT.finditer(text)))]))


def with_marks(text: str, marks: Mapping[str, bytes]) -> str:
    """With a mark in place of each of `carried_files` whose digest has one.

    No value gets shorter, or one that was too long to be metadata would become that.
    """

    def marked(data: bytes, start: str, length: int) -> str | None:
        mark = marks.get(digest_bytes(data))
        return f"{start};base64,{base64.b64encode(mark).decode()}".ljust(length) if mark else None

    for value, data in in_base64(json.loads(text)):
        if uri := marked(data, "data:image/png", len(old := json.dumps(value)) - 2):
            text = text.replace(old, f'"{uri}"')
    return _WITHIN_TEXT.sub(lambda url: marked(_within(url), "", len(url[0])) or url[0], text)


def _within(url: re.Match[str]) -> bytes:
    data = picture_content(f"data:,{url[1]}")
    return data if isinstance(data, bytes) else b""


def pixels_ids(data: bytes, settings: Settings) -> list[str]:
    """Under each value of `decode`, since an exclusion may be from a build with either."""
    with suppress(RowRejected):
        return _of_clip(data) if is_clip(data) else _of_image(data, settings)
    return []


def _of_clip(data: bytes) -> list[str]:
    require_library("av", "18.1", "Checking a clip in metadata against the exclusions")
    clip = Media("", kind="video", sha256=digest_bytes(data))
    return [str(kind_named("video").describe(io.BytesIO(data), clip, Settings()).pixels_sha256)]


def _of_image(data: bytes, settings: Settings) -> list[str]:
    require_library("pillow", "13.0", "Checking an image in metadata against the exclusions")
    # Not through `describe`, whose sketch needs a library that the reader alone lacks.
    from mm_assets.sources.pictures import decoding, sketches
    from mm_assets.sources.pictures.options import pillow_options

    def digest(mode: str) -> str | None:
        image = decoding.decode_image(data, mode)
        # Without its transparency, any drawing in one colour is a blank, and so like any other.
        is_blank = mode != settings.decode and image.getcolors(1)
        return None if is_blank else sketches.pixels_digest(image)

    most = max(settings.max_image_pixels, Settings().max_image_pixels)
    with pillow_options(), decoding.memory_turn(decoding.allowed_size(data, most)):
        return list(filter(None, map(digest, ("visual", "plain"))))
