"""An evaluation row in any layout: its questions and its pictures. It needs no reply."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from mm_assets.conversation import Conversation, Media, Message
from mm_assets.errors import RowRejected
from mm_assets.settings import Settings
from mm_assets.sources.containers.base import Record
from mm_assets.sources.layouts.base import per_names, plain_name
from mm_assets.sources.layouts.cells import as_list, held_pictures, objects
from mm_assets.sources.layouts.chat import EMBEDDED, FILE_NAME, IMAGES, by_number
from mm_assets.sources.layouts.clips import VIDEOS, clip_media
from mm_assets.sources.layouts.messages import MESSAGES
from mm_assets.sources.layouts.pairs import TEXTS
from mm_assets.sources.layouts.placing import with_inline_pictures
from mm_assets.sources.layouts.prompt import PROMPT, Prompt
from mm_assets.sources.layouts.turns import ClipPart, PicturePart, Turn, TurnReader
from mm_assets.sources.pictures.values import content_in, is_clip, is_picture_data

_ASKED = (MESSAGES, PROMPT, ("instruction", "problem"), ("chosen",), ("text",))
_PICTURE_FIELD = re.compile(
    r"(?!(has|is|n|num)_)(.*[_ ])?(image|img|picture|photo)s?(_?\d+|_path|_file|_url)?"
)


class Questions(Prompt):
    name = "(questions)"
    needs = "a prompt, a question, messages or a picture"
    required = (
        (*(name for field in _ASKED for name in field), *TEXTS, *IMAGES, *VIDEOS, *FILE_NAME),
    )
    fields = (*_ASKED, ("input",), TEXTS, IMAGES, EMBEDDED, VIDEOS, FILE_NAME)

    def __init__(
        self, settings: Settings, tags: Mapping[str, str] | None = None, held_out: bool = False
    ) -> None:
        super().__init__(settings, tags, held_out)
        # Nothing of the row is taught, so no key can change its meaning.
        self.reader = TurnReader(lambda key: True, self.tags)

    def fits(self, names: tuple[str, ...]) -> bool:
        worded = "user" in self.templates or self.find(names, self.required[0])
        return bool(worded or self._named_pictures(names))

    def picture_fields(self, names: tuple[str, ...]) -> list[str]:
        named = self._named_pictures(names)
        return [*named, *self.find(names, VIDEOS)] if named else list(names)

    def may_show_pictures(self, record: Record, spelled: str) -> bool:
        return True

    def read(self, record: Record) -> Conversation:
        said = list(map(with_inline_pictures, self._turns(record)))
        values = [p.value for one in said for p in one.parts if isinstance(p, PicturePart)]
        named = self._named_pictures(record.names)
        for value in (value for name in named for value in as_list(record.fields[name])):
            values += (by_number(value) or {0: value}).values()
        values = values or list(self.pictures(record).values())
        contents = [content_in(record.members, value) for value in values if value is not None]
        others = (v for n, cell in record.fields.items() if n not in named for v in as_list(cell))
        held = (content_in(record.members, v) for v in others if isinstance(v, bytes | dict))
        contents += [one for one in held if isinstance(one, bytes) and is_picture_data(one)]
        # Benchmarks often keep a picture's former path or address beside it.
        embedded = [one for one in contents if isinstance(one, bytes)]
        paths = [one for one in contents if isinstance(one, str)]
        unnamed = (value for name, value in record.fields.items() if not self.ignored(name))
        parts = [p for one in said for p in one.parts if isinstance(p, ClipPart) and p.value]
        clips = parts or self.clips(record, said)
        contents = [*(embedded or paths or contents or (() if clips else held_pictures(unnamed)))]
        media = [
            Media(f"image_{n}", c) for n, c in enumerate(c for c in contents if not is_clip(c))
        ]
        clips = clips or [ClipPart(one) for one in contents if is_clip(one)]
        # Evaluation sets are matched by whole clips, so their ranges need not be read.
        rate = {"fps": self.get(record, ("fps",))} if clips else {}
        media += (
            clip_media(f"video_{n}", ClipPart(clip.value), rate | _rate(clip), record.members)
            for n, clip in enumerate(clips, len(media))
        )
        asked = tuple(Message("user", tuple(one.texts)) for one in said if one.role == "user")
        if not (media or any(text.strip() for one in asked for text in one.texts)):
            raise RowRejected("empty_text", "it has neither a question nor a picture")
        return Conversation(asked, tuple(media))

    def _turns(self, record: Record) -> Iterator[Turn]:
        turn = self.reader.turn
        if template := self.templates.get("user"):
            yield turn("user", template.render(record))
            return
        if pairs := self.get(record, TEXTS):
            yield from (turn("user", pair.get("user")) for pair in objects(pairs, "texts"))
            return
        found = (record.fields[name] for one in _ASKED for name in self.find(record.names, one))
        if asked := next(filter(None, found), None):
            for name in self.find(record.names, ("input",)):  # Alpaca's.
                if isinstance(asked, str) and isinstance(more := record.fields[name], str):
                    asked = f"{asked}\n{more}" if more != asked else asked
            listed: Any = as_list(asked)
            asked = listed if listed and isinstance(listed[0], dict) else asked
            yield from (turns := self.reader.turns(asked, "user"))
            # As a turn of their own, since a copy of the question may come with or without them.
            with suppress(RowRejected):
                said = "".join(text for one in turns for text in one.texts)
                if lines := self.further_lines(record, said):
                    yield turn("user", "\n".join(lines))

    def _named_pictures(self, names: tuple[str, ...]) -> list[str]:
        listed = self.find(names, EMBEDDED) + self.find(names, IMAGES)
        listed += self.other_pictures(names)
        likely = [name for name in self.free(names) if _PICTURE_FIELD.fullmatch(plain_name(name))]
        return [name for name in names if name in listed or name in likely]

    @per_names
    def unused(self, names: tuple[str, ...]) -> list[str]:
        return []


def _rate(clip: ClipPart) -> dict[str, Any]:
    return {key: value for key, value in clip.timing.items() if key == "fps"}
