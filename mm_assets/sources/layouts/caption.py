"""A picture and its caption, as in WebDataset and an imagefolder."""

from collections.abc import Mapping
from typing import ClassVar

from mm_assets.conversation import Conversation
from mm_assets.errors import RowRejected
from mm_assets.sources.containers.base import Record
from mm_assets.sources.layouts.base import Field, as_text
from mm_assets.sources.layouts.chat import FILE_NAME, SHARED, ChatLayout
from mm_assets.sources.layouts.placing import place
from mm_assets.sources.layouts.turns import Turn

CAPTION = ("caption", "text", "txt")


class Caption(ChatLayout):
    name = "caption"
    needs = "image or file_name, with text, caption or txt"
    required = (CAPTION,)
    fields = (CAPTION, FILE_NAME, *SHARED)
    sides: ClassVar[Mapping[str, Field]] = {"assistant": CAPTION}

    def fits(self, names: tuple[str, ...]) -> bool:
        worded = "assistant" in self.templates or super().fits(names)
        return worded and bool(self.listing_fields(names))

    def read(self, record: Record) -> Conversation:
        text = as_text(self.text_of(record, "assistant"), "the caption")
        if not (pictures := self.pictures(record)):
            raise RowRejected("missing_image", "a caption needs a picture, and the row has none")
        # The pictures go to the user's turn, so a marker in the caption is only taken out.
        caption = Turn("user", [text], False)
        (placed,) = place([caption], pictures, self.settings.image_placeholder, self.ignored)
        if placed.texts != [text]:
            text = " ".join(filter(None, map(str.strip, placed.texts)))
        template = self.templates.get("user")
        asked = template.render(record) if template else self.settings.caption_prompt
        turns = [Turn("user", [asked], False), Turn("assistant", [text], True)]
        return self.conversation(record, turns)
