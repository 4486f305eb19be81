"""What the layouts of ordinary fine-tuning data share: all that follows once a row has turns."""

import json
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from mm_assets.conversation import Conversation, Message, Picture, joined
from mm_assets.errors import RowRejected
from mm_assets.sources.containers.base import Cell, Record
from mm_assets.sources.layouts.base import Layout, as_json, as_text
from mm_assets.sources.layouts.placing import place
from mm_assets.sources.layouts.turns import PicturePart, Turn, as_list, nested, objects, turn
from mm_assets.sources.pictures.values import (
    held_picture,
    is_picture_data,
    is_picture_name,
    picture_content,
)
from mm_assets.wording import printable

IMAGES = ("images", "image", "jpg", "jpeg", "png", "webp")
EMBEDDED = ("image_bytes",)
FILE_NAME = ("file_name", "file_names")
SYSTEM = ("system", "system_prompt")
TOOLS = ("tools",)
MEDIA = ("video", "videos", "audio", "audios")
REASONING = ("reasoning_content",)
LABEL = ("label",)
SHARED = (IMAGES, EMBEDDED, SYSTEM, TOOLS, MEDIA, REASONING)


class ChatLayout(Layout):
    def picture_fields(self, names: tuple[str, ...]) -> list[str]:
        listed = self.find(names, EMBEDDED) + self.find(names, IMAGES) + self.find(names, FILE_NAME)
        return listed or [name for name in names if name not in self.unused(names)]

    def may_show_pictures(self, record: Record, spelled: str) -> bool:
        """Within a turn a key or a type says "image", though JSON in a cell may escape that."""
        listed = any(self.find(record.names, field) for field in (EMBEDDED, IMAGES, FILE_NAME))
        return listed or "image" in spelled or "\\u" in spelled

    def pictures(self, record: Record) -> list[Any]:
        """Embedded bytes outrank paths. A `file_name` counts only if it names a picture."""
        listed = as_list(self.get(record, EMBEDDED) or self.get(record, IMAGES))
        if listed:
            return listed
        names = as_list(self.get(record, FILE_NAME))
        return names if all(isinstance(n, str) and is_picture_name(n) for n in names) else []

    def conversation(
        self, record: Record, turns: Sequence[Turn], rejected: Sequence[Turn] = ()
    ) -> Conversation:
        if media := [n for n in self.find(record.names, MEDIA) if as_list(record.fields[n])]:
            raise RowRejected("unsupported_media", f"it has {media[0]!r}; only pictures are read")
        if not any(one.role == "user" for one in turns):
            raise RowRejected("invalid_message", "no message is the user's")
        first = turns[0]
        if first.role != "system" or not any(str(part).strip() for part in first.parts):
            system = self.get(record, SYSTEM)
            turns = turns if system is None else [turn("system", system), *turns]
        turns, markers = place(turns, self.pictures(record), self.settings.image_placeholder)
        values = [p.value for one in turns for p in one.parts if isinstance(p, PicturePart)]
        messages, other = list(_messages(turns)), list(_messages(rejected))
        taught = [number for number, message in enumerate(messages) if message.taught]
        if not taught:
            raise RowRejected("nothing_to_learn", "no assistant's turn is taught")
        if other and any(message.images for message in (*messages[taught[0] :], *other)):
            raise RowRejected("invalid_message", "a reply of a preference pair holds a picture")
        if reasoning := as_text(self.get(record, REASONING), "the reasoning").strip():
            last = messages[taught[-1]]
            messages[taught[-1]] = replace(last, extra={REASONING[0]: reasoning, **last.extra})
        if self.settings.taught_turns == "last" and not other:
            messages = [replace(m, taught=n == taught[-1]) for n, m in enumerate(messages)]
        tools = nested(self.get(record, TOOLS))
        tools = as_json(objects(tools, "tools")) if tools else []
        structured = [tools, *(message.extra for message in (*messages, *other))]
        characters = sum(len(text) for message in (*messages, *other) for text in message.texts)
        self.require_size(
            characters + sum(len(json.dumps(s)) for s in structured if s), len(values)
        )
        warnings = [f"unknown_placeholder:{marker}" for marker in markers]
        contents = [content_of(record, value) for value in values]
        warnings += self._unused_pictures(record, contents)
        return Conversation(
            tuple(messages),
            tuple(Picture(f"image_{n}", content) for n, content in enumerate(contents)),
            tuple(other),
            tools,
            self.metadata(record),
            warnings=tuple(warnings),
        )

    def refuse_undesirable(self, record: Record) -> None:
        """Unpaired preference data marks a bad reply so."""
        labels = (record.fields[name] for name in self.find(record.names, LABEL))
        if any(v is False or (isinstance(v, Cell) and v.lower() == "false") for v in labels):
            raise RowRejected(
                "nothing_to_learn",
                "its label is false, which marks a reply to avoid; rename that field if it "
                "means something else",
            )

    def _unused_pictures(self, record: Record, used: Sequence[Any]) -> Iterator[str]:
        for name in self.unused(record.names):
            if any(_is_another(record, value, used) for value in as_list(record.fields[name])):
                yield f"unused_picture_field:{printable(name)[:100]}"


def _is_another(record: Record, value: Any, used: Sequence[Any]) -> bool:
    """Whether a value looks like a picture, and is not one of those `used` or its origin."""
    content = content_of(record, value)
    if isinstance(content, bytes):
        return is_picture_data(content) and content not in used
    if not isinstance(content, str):
        return (
            not used
            and content.reason == "web_address"
            and is_picture_name(str(held_picture(value)))
        )
    return is_picture_name(content) and not any(
        isinstance(one, bytes) or f"/{one}".endswith(f"/{content}") or content.endswith(f"/{one}")
        for one in used
    )


def content_of(record: Record, value: Any) -> Any:
    content = picture_content(value)
    named = record.members and isinstance(content, str)
    return record.members.get(posixpath.basename(str(content)), content) if named else content


def _messages(turns: Sequence[Turn]) -> Iterator[Message]:
    indexes = count()
    for one in turns:
        parts = joined(part if isinstance(part, str) else next(indexes) for part in one.parts)
        says = "tool_calls" in one.extra or any(isinstance(p, int) or p.strip() for p in parts)
        if says or one.role == "tool":
            yield Message(one.role, parts, one.taught, one.extra)
        elif one.role != "system":
            raise RowRejected("empty_text", f"a turn of the {one.role} is missing, null or blank")
