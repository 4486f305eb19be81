"""Each row of a partition, accepted with its identity or rejected for the first rule it breaks."""

from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from pydantic_core import from_json, to_json

from mm_assets.conversation import Conversation, Media
from mm_assets.errors import RowRejected, ShardError, working_on
from mm_assets.settings import Settings
from mm_assets.sources.clips.files import digest_of
from mm_assets.sources.containers.base import BLANKED, ERASED
from mm_assets.sources.facts import PartitionFacts
from mm_assets.sources.identity import sample_id
from mm_assets.sources.kinds import kind_named
from mm_assets.sources.layouts import LAYOUT_SETTINGS
from mm_assets.sources.layouts.base import ShardMisread
from mm_assets.sources.rows import Row
from mm_assets.sources.written import fields_ids
from mm_assets.threads import core_count, map_ahead

VALIDATION_SETTINGS = (*LAYOUT_SETTINGS, "decode", "max_image_pixels")

_MEDIA_REASONS = (
    "web_address",
    "unsafe_image_path",
    "invalid_text",
    "missing_image",
    "image_too_large",
    "undecodable_image",
)
_RANKS = {reason: rank for rank, reason in enumerate(_MEDIA_REASONS)}
_MEDIA_REMEMBERED = 50_000
_IDS = (
    *("sample_id", "row", "content_id"),
    *("group_id", "images_group_id", "prompt_id", "images_prompt_id"),
)


@dataclass(frozen=True)
class ValidRow:
    """A conversation whose media have been checked, and its ids."""

    COLUMNS: ClassVar = (*_IDS, "fields_id", "conversation", "media")
    """Those that `from_stored` needs."""

    ids: Mapping[str, Any]
    """The columns `IDS` of the store's tables."""
    conversation: Conversation
    fields_id: str
    """Those of `fields_ids`, parted by spaces. Most rows have one."""
    frame_ids: str | None = None
    """A line for each list of frames: its digest, and then its `frame_ids`."""

    @property
    def sample_id(self) -> str:
        return self.ids["sample_id"]

    @property
    def row(self) -> int:
        return self.ids["row"]

    def stored(self) -> dict[str, Any]:
        return {
            **self.ids,
            "fields_id": self.fields_id,
            "pixels_id": self.conversation.pixels_id,
            "conversation": to_json(self.conversation.as_json()).decode(),
            "media": list(map(vars, self.conversation.media)),
            "frame_ids": self.frame_ids,
        }

    @classmethod
    def from_stored(cls, row: dict[str, Any]) -> Self:
        media = [Media(**one) for one in row["media"]]
        conversation = Conversation.from_json(from_json(row["conversation"]), media)
        ids = {name: row[name] for name in _IDS}
        return cls(ids, conversation, row["fields_id"], row.get("frame_ids"))


@dataclass(frozen=True)
class Reject:
    sample_id: str
    shard: str
    row: int
    reason: str
    detail: str
    signs: dict[str, Any] | None = None
    """Its row of `REJECT_SIGNS`, by which an exclusion finds it."""


def validate_rows(
    rows: Iterable[Row],
    facts: PartitionFacts,
    settings: Settings,
    threads: int | None = None,
    signs_of: Callable[[Row], dict[str, Any]] | None = None,
) -> Generator[ValidRow | Reject]:
    """One result for every row, in order. Pillow and hashlib free the GIL, so threads scale."""
    check = MediaCheck(settings)

    def judge(row: Row) -> ValidRow | Reject:
        address = sample_id(facts.config, facts.path, row.number)
        try:
            with working_on(f"{facts.path}, row {row.number}"):
                media, warnings = check.of_row(row), row.warnings()
                conversation = row.conversation()
                if media or warnings:
                    conversation = replace(conversation, media=media, warnings=warnings)
                groups = row.layout.group_ids(row.record, facts.config, conversation)
        except ShardMisread as fault:
            raise ShardError(f"{facts.path}, row {row.number}: {fault.detail}.") from None
        except RowRejected as rejected:
            signs = signs_of(row) if signs_of else None
            return Reject(address, facts.path, row.number, rejected.reason, rejected.detail, signs)
        ids = (address, row.number, conversation.content_id, *groups, *conversation.prompt_ids)
        written = fields_ids(row.layout, row.record, [one.sha256 for one in media])
        lists = "\n".join([f"{one.sha256} {one.frame_ids}" for one in media if one.frame_ids])
        named = dict(zip(_IDS, ids, strict=True))
        return ValidRow(named, conversation, " ".join(written), lists or None)

    def has_nothing_to_decode(row: Row) -> bool:
        try:
            with working_on(f"{facts.path}, row {row.number}"):
                return not row.conversation().media
        except RowRejected:
            return True

    threads = threads or core_count()
    return map_ahead(judge, rows, threads, 4 * threads, has_nothing_to_decode)


class MediaCheck:
    """Decodes media in full, and repeated ones only once."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._seen: dict[tuple[str, str, float | None], Media] = {}

    def of_row(self, row: Row) -> tuple[Media, ...]:
        conversation = row.conversation()
        if not conversation.media:
            return ()
        checked, faults = [], []
        drawn = {n for message in conversation.messages if message.taught for n in message.media}
        for number, media in enumerate(conversation.media):
            try:
                facts = self.describe(row, media)
                checked.append(replace(facts, key=media.key, generated=number in drawn))
            except RowRejected as rejected:
                faults.append(
                    (rejected.reason, f"{row.layout.describe(media.key)}: {rejected.detail}")
                )
        if faults:
            # The order of the reasons decides, not that of the media.
            raise RowRejected(*min(faults, key=lambda fault: _RANKS.get(fault[0], len(_RANKS))))
        return tuple(checked)

    def describe(self, row: Row, media: Media) -> Media:
        """Raises `RowRejected`."""
        contents = media.content if isinstance(media.content, tuple) else [media.content]
        if any(isinstance(one, bytes) and one.startswith(ERASED) for one in contents):
            raise RowRejected(BLANKED, "has been purged")
        with row.open(media) as file:
            media = replace(media, key="", content=None, sha256=digest_of(file))
            facts = self._seen.get(name := (media.kind, media.content_id, media.fps))
            if facts is None:
                if len(self._seen) >= _MEDIA_REMEMBERED:
                    self._seen.clear()
                facts = kind_named(media.kind).describe(file, media, self._settings)
                self._seen[name] = facts
        return facts
