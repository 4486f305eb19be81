"""A record together with the layout that reads it and the files that it names."""

import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import BinaryIO

from mm_assets.conversation import Conversation, Media, Stretch
from mm_assets.errors import RowRejected
from mm_assets.sources.clips.files import ClipFile, FrameList, digest_of
from mm_assets.sources.containers.base import Record
from mm_assets.sources.layouts.base import Layout
from mm_assets.sources.layouts.cells import held_pictures
from mm_assets.sources.pictures.values import is_clip

OpenFile = Callable[..., BinaryIO]
"""Given a path as it was typed, and True if that is of a clip."""
_OF_A_CLIP = {"missing_image": "missing_video", "undecodable_image": "undecodable_video"}


@dataclass
class Row:
    """Any thread may use it, also after its stream has ended."""

    record: Record
    layout: Layout
    open_file: OpenFile
    borrowed: Mapping[str, OpenFile] = field(default_factory=dict)
    """For the pictures that come from an overlay, by key."""
    _conversation: Conversation | None = None

    @property
    def number(self) -> int:
        return self.record.number

    def conversation(self) -> Conversation:
        """Raises `RowRejected`."""
        if self.record.fault:
            raise self.record.fault
        self._conversation = self._conversation or self.layout.read(self.record)
        return self._conversation

    def open(self, media: Media) -> BinaryIO:
        """Its file, for its kind to read. Raises `RowRejected`."""
        content = media.content
        if isinstance(content, Stretch):
            return ClipFile(content)
        if media.kind == "video":
            return self._open_clip(media)
        if isinstance(content, RowRejected):
            raise content
        if isinstance(content, str):
            return self.borrowed.get(media.key.casefold(), self.open_file)(content)
        if not (content and isinstance(content, bytes)):
            raise RowRejected("missing_image", "the column is absent, null or empty")
        return io.BytesIO(content)

    def _open_clip(self, media: Media) -> BinaryIO:
        content = media.content
        if isinstance(content, str):
            return self.open_file(content, True)
        if content and isinstance(content, tuple):
            return FrameList([self.open(replace(media, content=frame)) for frame in content])
        if content and isinstance(content, bytes):
            return io.BytesIO(content)
        if isinstance(content, RowRejected):
            raise RowRejected(_OF_A_CLIP.get(content.reason, content.reason), content.detail)
        raise RowRejected("missing_video", "it is null or empty")

    def warnings(self) -> tuple[str, ...]:
        conversation = self.conversation()
        spare = self.layout.spare_pictures(self.record, conversation)
        if spare and any(map(self._is_there, spare)):
            return ("unreferenced_picture", *conversation.warnings)
        return conversation.warnings

    def _is_there(self, picture: Media) -> bool:
        try:
            return bool(self.open(picture))
        except RowRejected as rejected:
            return rejected.reason != "missing_image"

    def image_bytes(self, key: str) -> bytes | None:
        """None if the row has no such picture."""
        try:
            named = (picture for picture in self.conversation().media if picture.key == key)
            return next((self.open(picture).read() for picture in named), None)
        except RowRejected:
            return None

    def held_media(self) -> Iterator[Media]:
        """Whatever looks like a picture or a clip, for a row that its layout cannot read."""
        for content in held_pictures([*self.record.fields.values(), self.record.members]):
            yield Media("", content, kind="video" if is_clip(content) else "image")

    def open_recorded(self, key: str, sha256: str) -> BinaryIO | None:
        """The file of a stored sample's media. None if the row no longer has it.

        The version that released the row may have numbered its pictures otherwise, or accepted
        what this one rejects, so the digest outranks the key.
        """
        named = []
        with suppress(RowRejected):
            named = [media for media in self.conversation().media if media.key == key]
        for media in chain(named, self.held_media()):
            with suppress(RowRejected):
                if digest_of(file := self.open(media)) == sha256:
                    return file
        return None

    def recorded_bytes(self, key: str, sha256: str) -> bytes | None:
        return file.read() if (file := self.open_recorded(key, sha256)) else None
