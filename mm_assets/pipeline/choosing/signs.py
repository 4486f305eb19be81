"""What ties a row to an exclusion when the row is rejected, or has lost its picture."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

from mm_assets.conversation import Conversation, Frames, Media
from mm_assets.errors import MMAssetsError, RowRejected, ShardError
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.recorded import RecordedInputs, recorded_partitions
from mm_assets.sources.clips.files import FrameList, digest_of
from mm_assets.sources.layouts.base import plain_name
from mm_assets.sources.layouts.cells import nested
from mm_assets.sources.layouts.clips import VIDEOS
from mm_assets.sources.pictures.values import content_in, is_clip, is_frame, picture_content
from mm_assets.sources.rows import OpenFile, Row
from mm_assets.sources.validation import MediaCheck
from mm_assets.sources.written import fields_ids
from mm_assets.store.contents import Contents
from mm_assets.store.exclusions import Content, Exclusions
from mm_assets.store.formats.tables import stream_rows
from mm_assets.store.purged import memos, name_id, path_id, pathless_id, text_id
from mm_assets.store.records import Damaged
from mm_assets.store.releases import readable_current
from mm_assets.store.store import Store

_MOST_PICTURES = 256


@dataclass
class Signs:
    """Of one row. Its pictures, its text and what is written in it are digests."""

    config: str
    row: int
    pictures: list[str] = field(default_factory=list)
    """Of their files and their pixels."""
    paths: dict[str, list[str]] = field(default_factory=dict)
    """Each with those digests, or with none if its file is not there."""
    lost: bool = False
    """Whether a picture may be gone, so that the row could be of any."""
    text: str | None = None
    written: list[str] = field(default_factory=list)

    def stored(self) -> dict[str, Any]:
        """As `REJECT_SIGNS` has it. Rows with other pictures may well have the same text."""
        absent = [path_id(self.config, path) for path, its in self.paths.items() if not its]
        signs = [*self.pictures, *self.written, *absent]
        if self.text and (self.lost or not self.pictures):
            signs.append(pathless_id(self.text) if absent else self.text)
        return {"row": self.row, "signs": signs, "lost": self.lost}


class SignReader:
    def __init__(self, inputs: Inputs, partition: PartitionState) -> None:
        self._inputs, self._partition = inputs, partition
        self._check = MediaCheck(inputs.settings)

    def of(self, row: Row) -> Signs:
        signs, files = Signs(self._partition.shard.config, row.number), []
        try:
            conversation = row.conversation()
            pictures, signs.text = list(conversation.media), text_of(conversation)
        except RowRejected:
            pictures = _held_media(row)
            # That may be why it cannot be read.
            signs.lost = not pictures
        for picture in pictures[:_MOST_PICTURES]:
            digests = self._digests(row, picture)
            signs.pictures += digests
            signs.lost |= not digests
            files += digests[:1]
            frames = picture.content if isinstance(picture.content, tuple) else [picture.content]
            if not digests and isinstance(picture.content, tuple):  # Some frames may be there.
                signs.pictures += chain(*(self._digests(row, Media("", one)) for one in frames))
            signs.paths.update((path, digests) for path in frames if isinstance(path, str))
        if not row.record.fault:
            signs.written = fields_ids(row.layout, row.record, files)
        signs.written += filter(None, [row.record.digest])
        return signs

    def _digests(self, row: Row, picture: Media) -> list[str]:
        """Its file's and its pixels', and then those of any frames that it lists."""
        digests, frames = [], []
        with suppress(RowRejected, ShardError):
            try:
                file = row.open(picture)
            except ShardError:  # No row that can be read names this file.
                row = replace(row, open_file=self._open_any, borrowed={})
                file = row.open(picture)
            digests.append(digest_of(file))
            frames = list(map(digest_of, file.frames)) if isinstance(file, FrameList) else []
            # A clip's digests are of its whole file, so a range that is at fault must not count.
            whole = replace(picture, start=None, end=None, fps=picture.fps or None)
            facts = self._check.describe(row, whole)
            digests.append(str(facts.pixels_sha256))
            frames = facts.frame_ids.split()
        return digests + frames

    @cached_property
    def _open_any(self) -> OpenFile:
        partition, source = self._partition, self._inputs.source
        (row,) = source.rows(partition.facts, None, [partition.facts.first_row], all_pictures=False)
        return row.open_file


def _held_media(row: Row) -> list[Media]:
    """Of a row that its layout cannot read. Frames count as their clip, and not one by one."""
    clips = list(_clips_of_frames(dict(row.record.fields), row.record.members))
    frames = {frame for clip in clips if isinstance(clip, tuple) for frame in clip}
    others = (one for one in row.held_media() if one.content not in frames)
    return [*others, *(Media("", clip, kind="video") for clip in clips)]


def _clips_of_frames(
    value: Any, members: Mapping[str, Any], is_named: bool = False
) -> Iterator[str | Frames]:
    """The lists and folders that stand under a clip's name, however deep."""
    if isinstance(value := nested(value), dict):
        for name, held in value.items():
            yield from _clips_of_frames(held, members, plain_name(str(name)) in VIDEOS)
    elif isinstance(value, list) and is_named and value and all(map(is_frame, value)):
        yield tuple(content_in(members, frame) for frame in value)
    elif isinstance(value, list):
        for held in value:
            yield from _clips_of_frames(held, members, is_named)
    elif (
        is_named and isinstance(path := picture_content(value), str) and path and not is_clip(path)
    ):
        yield path


def text_of(conversation: Conversation) -> str:
    return text_id(text for message in conversation.messages for text in message.texts)


def signs_in_source(
    store: Store, release_id: str, exclusions: Exclusions, rows: Mapping[str, Mapping[int, str]]
) -> dict[str, list[Content]]:
    """What a release's source tells of some rows of each partition, where it is in reach.

    Each row is given with its exclusion's digest.
    """
    found = {}
    with suppress(MMAssetsError):  # A build repairs damage, and comes here again.
        inputs = RecordedInputs(contents := Contents(store, release_id))
        for one in recorded_partitions(contents) if rows else ():
            with suppress(MMAssetsError):
                if one.key in rows:
                    found[one.key] = list(_learned(inputs, one, rows[one.key], exclusions))
    return found


def _learned(
    inputs: Inputs, partition: PartitionState, rows: Mapping[int, str], exclusions: Exclusions
) -> Iterator[Content]:
    reader = SignReader(inputs, partition)
    for row in inputs.source.rows(partition.facts, partition.overlay, rows, all_pictures=False):
        found, one = reader.of(row), exclusions.active[rows[row.number]]
        own = {one.digest, one.also}
        paths = [path for path, its in found.paths.items() if not its or own & set(its)]
        signs = [path_id(found.config, path) for path in paths]
        if found.text and (found.pictures or found.lost):
            signs += [found.text] if paths else [found.text, pathless_id(found.text)]
        yield one.knowing(signs, map(name_id, found.paths))


def learn_purged(store: Store, exclusions: Exclusions) -> None:
    """Records the signs of the current release's purged rows, and rids the memo of their names.

    A purge cannot learn those of a source that is out of reach, or of rows that come later.
    """
    gone = {digest for digest, one in exclusions.active.items() if one.purged}
    if not gone or not (current := readable_current(store)):
        return
    (release, provenance), memo, unread = current, store.files.memo, {}
    keys = {key: ["signs", receipts] for key, receipts in provenance.partition_receipts.items()}
    for one in release.partitions:
        with suppress(Damaged):
            if "purged" in one.files and not memo.get(keys[one.key]):
                rows = stream_rows(store, one.files["purged"])
                unread[one.key] = {r["row"]: r["detail"] for r in rows if r["detail"] in gone}
    if not (learned := signs_in_source(store, release.id, exclusions, unread)):
        return
    exclusions.add_purge(chain.from_iterable(learned.values()))
    exclusions.save()
    store.purged = exclusions.purged()
    for place, name, data in memos(store.files):
        if store.purged.is_in_memo(data):
            place.delete(name)
    for key in learned:
        memo.put(keys[key], "learned")
