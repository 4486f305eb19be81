"""The digests by which an exclusion knows a row, however the row is read."""

from collections.abc import Sequence
from functools import lru_cache

from mm_assets.conversation import fields_id
from mm_assets.io.digests import digest_bytes
from mm_assets.sources.containers.base import Record
from mm_assets.sources.layouts.base import SECOND_NAMES, Layout, plain_name
from mm_assets.sources.layouts.messages import MESSAGES
from mm_assets.sources.layouts.prompt import PROMPT

_UNREAD_BY_0_2 = (*SECOND_NAMES, "decoded_image", "rejected_messages")


def fields_ids(layout: Layout, record: Record, pictures: Sequence[str]) -> list[str]:
    """Today's, and then any others that version 0.2 may have given the row.

    That version read fewer fields, took their values as they are stored, and missed some pictures.
    Its ledgers and its releases know a row only by the digest of what it read.
    """
    written, names = layout.written(record), _read_by_0_2(layout, record.names)
    today, turns = fields_id(written, pictures), layout.find(record.names, MESSAGES + PROMPT)
    tagged = pictures and any("<img>" in str(record.fields[name]) for name in turns)
    if not names or (written.keys() == names and names.isdisjoint(record.raw) and not tagged):
        return [today]
    fields = {name: record.raw.get(name, record.fields[name]) for name in names}
    if record.members and "images" in record.raw:
        pictures = list(map(digest_bytes, record.raw["images"]))
    return list(dict.fromkeys([today, fields_id(fields, pictures), fields_id(fields, ())]))


@lru_cache(256)
def _read_by_0_2(layout: Layout, names: tuple[str, ...]) -> frozenset[str]:
    unread = set(_UNREAD_BY_0_2).difference(map(plain_name, layout.chosen.values()))
    found = (name for field in layout.fields for name in layout.find(names, field))
    return frozenset(name for name in found if plain_name(name) not in unread)
