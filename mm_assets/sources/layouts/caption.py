"""A picture or a clip and its caption, as in WebDataset and an imagefolder."""

import re
from collections.abc import Mapping
from typing import ClassVar

from mm_assets.conversation import Conversation
from mm_assets.errors import RowRejected
from mm_assets.settings import Settings
from mm_assets.sources.containers.base import Cell, Record
from mm_assets.sources.layouts.base import Field, as_text, snake_name
from mm_assets.sources.layouts.cells import has_value, nested
from mm_assets.sources.layouts.chat import FILE_NAME, SHARED, ChatLayout
from mm_assets.sources.layouts.clips import place_clips
from mm_assets.sources.layouts.placing import place
from mm_assets.sources.layouts.turns import Turn

CAPTION = ("caption", "text", "txt")
_OF_A_QUESTION = re.compile(r"(\w+_)?(answers?|solution)|questions?(_id)?")


class Caption(ChatLayout):
    name = "caption"
    needs = "image, video or file_name, with text, caption or txt"
    required = (CAPTION,)
    fields = (CAPTION, FILE_NAME, *SHARED)
    sides: ClassVar[Mapping[str, Field]] = {"assistant": CAPTION}

    def fits(self, names: tuple[str, ...]) -> bool:
        worded = "assistant" in self.templates or super().fits(names)
        return worded and bool(self.listing_fields(names))

    def read(self, record: Record) -> Conversation:
        text = self._caption(record)
        pictures, clips = self.pictures(record), self.clips(record)
        if not (pictures or clips):
            raise RowRejected("missing_image", "a caption needs a picture, and the row has none")
        # The pictures go to the user's turn, so a marker in the caption is only taken out.
        caption = Turn("user", [text], False)
        placeholder = self.settings.image_placeholder
        marked = place_clips([caption], (), clips, None if pictures else placeholder)
        (placed,) = place(marked, pictures, placeholder, self.ignored)
        if placed.texts != [text]:
            text = " ".join(filter(None, map(str.strip, placed.texts)))
        template = self.templates.get("user")
        asked = template.render(record) if template else self.settings.caption_prompt
        if not (pictures or template) and asked == Settings.model_fields["caption_prompt"].default:
            asked = asked.replace("image", "video")
        turns = [Turn("user", [asked], False), Turn("assistant", [text], True)]
        return self.conversation(record, turns)

    def _caption(self, record: Record) -> str:
        for name in () if self.templates or self.settings.layout else self._unread(record.names):
            if _OF_A_QUESTION.fullmatch(snake_name(name)) and has_value(record.fields[name]):
                raise RowRejected(
                    "unread_field",
                    f"the field {name[:100]!r} suggests a question and its answer, not a caption; "
                    "name both in columns, as prompt and completion; or, to teach the caption "
                    "alone, list the field in ignore_fields",
                )
        value = self.text_of(record, "assistant")
        listed = nested(value) if isinstance(value, Cell) else value
        if isinstance(listed, list) and all(isinstance(one, str) for one in listed):
            if listed[1:]:
                name = self.find(record.names, CAPTION)[0]
                raise RowRejected(
                    "invalid_text",
                    f"the caption is a list of {len(listed)} texts; to teach the first, set "
                    f"""reply_template='{{{{ row["{name}"][0] }}}}'""",
                )
            value = "".join(listed)
        return as_text(value, "the caption")
