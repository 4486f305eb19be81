"""The images and clips that a stored row carries in base64, as a thumbnail in its metadata.

No model sees them, but the store has their bytes, so an exclusion of one applies to the row.
"""

import io
import json
import re
from collections.abc import Iterator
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
    """The digest of each file in that JSON, and then those of its pixels, however it is decoded."""
    if not _SIGN.search(conversation):
        return
    whole = (data for _, data in in_base64(json.loads(conversation)))
    within = (picture_content(f"data:,{text}") for text in _WITHIN_TEXT.findall(conversation))
    for data in dict.fromkeys(one for one in (*whole, *within) if isinstance(one, bytes)):
        ids = [digest_bytes(data)]
        for settings in (Settings(decode="visual"), Settings(decode="plain")):
            with suppress(RowRejected):
                ids += _pixels_ids(data, ids[0], settings)
        yield ids


def _pixels_ids(data: bytes, sha256: str, settings: Settings) -> list[str]:
    if is_clip(data):
        require_library("av", "18.1", "Checking a clip in metadata against the exclusions")
        clip = Media("", kind="video", sha256=sha256)
        return [str(kind_named("video").describe(io.BytesIO(data), clip, settings).pixels_sha256)]
    require_library("pillow", "13.0", "Checking an image in metadata against the exclusions")
    # Not through `describe`, whose sketch needs a library that the reader alone lacks.
    from mm_assets.sources.pictures import decoding, sketches
    from mm_assets.sources.pictures.options import pillow_options

    with pillow_options():
        width, height = decoding.header_size(data)
        if width * height > settings.max_image_pixels:
            return []
        with decoding.memory_turn((width, height)):
            return [sketches.pixels_digest(decoding.decode_image(data, settings.decode))]
