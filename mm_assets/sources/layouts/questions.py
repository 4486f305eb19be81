"""An evaluation row in any layout: its questions and its pictures. It needs no reply."""

import re
from collections.abc import Iterator
from typing import Any

from mm_assets.conversation import Conversation, Message, Picture
from mm_assets.errors import RowRejected
from mm_assets.sources.containers.base import Record
from mm_assets.sources.layouts.base import plain_name
from mm_assets.sources.layouts.chat import EMBEDDED, FILE_NAME, IMAGES, ChatLayout, content_of
from mm_assets.sources.layouts.messages import MESSAGES
from mm_assets.sources.layouts.pairs import TEXTS
from mm_assets.sources.layouts.prompt import PROMPT
from mm_assets.sources.layouts.turns import PicturePart, Turn, as_list, objects, turn, turns
from mm_assets.sources.pictures.values import is_picture_data

_ASKED = (MESSAGES, PROMPT, ("instruction", "problem"), ("chosen",), ("text",))
_PICTURE_FIELD = re.compile(r"(.*[_ ])?(image|img|picture|photo)s?(_?\d+|_path|_file|_url)?")


class Questions(ChatLayout):
    name = "(questions)"
    needs = "a prompt, a question, messages or a picture"
    required = ((*(name for field in _ASKED for name in field), *TEXTS, *IMAGES, *FILE_NAME),)
    fields = (*_ASKED, ("input",), TEXTS, IMAGES, EMBEDDED, FILE_NAME)

    def fits(self, names: tuple[str, ...]) -> bool:
        return super().fits(names) or bool(self._named_pictures(names))

    def picture_fields(self, names: tuple[str, ...]) -> list[str]:
        return self._named_pictures(names) or list(names)

    def may_show_pictures(self, record: Record, spelled: str) -> bool:
        return True

    def read(self, record: Record) -> Conversation:
        said = list(self._turns(record))
        values = [p.value for one in said for p in one.parts if isinstance(p, PicturePart)]
        named = self._named_pictures(record.names)
        values += [value for name in named for value in as_list(record.fields[name])]
        contents = [content_of(record, v) for v in values or self.pictures(record) if v is not None]
        others = (v for n, cell in record.fields.items() if n not in named for v in as_list(cell))
        held = (content_of(record, value) for value in others if isinstance(value, bytes | dict))
        contents += [one for one in held if isinstance(one, bytes) and is_picture_data(one)]
        # Benchmarks often keep a picture's former path beside its bytes.
        contents = [one for one in contents if isinstance(one, bytes)] or contents
        asked = tuple(
            Message("user", tuple(part for part in one.parts if isinstance(part, str)))
            for one in said
            if one.role == "user"
        )
        if not (contents or any(text.strip() for one in asked for text in one.texts)):
            raise RowRejected("empty_text", "it has neither a question nor a picture")
        return Conversation(asked, tuple(Picture(f"image_{n}", c) for n, c in enumerate(contents)))

    def _turns(self, record: Record) -> Iterator[Turn]:
        if pairs := self.get(record, TEXTS):
            yield from (turn("user", pair.get("user")) for pair in objects(pairs, "texts"))
            return
        found = (record.fields[name] for one in _ASKED for name in self.find(record.names, one))
        if asked := next(filter(None, found), None):
            for name in self.find(record.names, ("input",)):  # Alpaca's.
                if isinstance(asked, str) and isinstance(more := record.fields[name], str):
                    asked = f"{asked}\n{more}" if more != asked else asked
            listed: Any = as_list(asked)
            yield from turns(listed if listed and isinstance(listed[0], dict) else asked, "user")

    def _named_pictures(self, names: tuple[str, ...]) -> list[str]:
        listed = self.find(names, EMBEDDED) + self.find(names, IMAGES)
        return [n for n in names if n in listed or _PICTURE_FIELD.fullmatch(plain_name(n))]

    def _unused(self, names: tuple[str, ...]) -> list[str]:
        return []
