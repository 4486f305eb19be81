"""A picture and its caption, as in WebDataset and an imagefolder."""

from dataclasses import replace

from mm_assets.conversation import Conversation
from mm_assets.errors import RowRejected
from mm_assets.sources.containers.base import Record
from mm_assets.sources.layouts import placing
from mm_assets.sources.layouts.base import as_text
from mm_assets.sources.layouts.chat import EMBEDDED, FILE_NAME, IMAGES, SHARED, ChatLayout
from mm_assets.sources.layouts.turns import turn
from mm_assets.wording import counted

CAPTION = ("caption", "text", "txt")


class Caption(ChatLayout):
    name = "caption"
    needs = "image or file_name, with text, caption or txt"
    required = (CAPTION, (*IMAGES, *EMBEDDED, *FILE_NAME))
    fields = (CAPTION, FILE_NAME, *SHARED)

    def read(self, record: Record) -> Conversation:
        text = as_text(self.get(record, CAPTION), "the caption")
        if not (pictures := len(self.pictures(record))):
            raise RowRejected("missing_image", "a caption needs a picture, and the row has none")
        # The pictures go to the user's turn, so a placeholder in the caption is only taken out.
        placeholder = placing.placeholder_of([text], self.settings.image_placeholder, pictures)
        pieces = placing.split(text, placeholder)
        if len(pieces) > 1:
            if len(pieces) - 1 != pictures:
                places = counted(len(pieces) - 1, f"{placeholder} placeholder")
                raise placing.mismatch(places, pictures)
            text = " ".join(filter(None, map(str.strip, pieces)))
        turns = [turn("user", self.settings.caption_prompt), turn("assistant", text)]
        markers = placing.unknown_markers([text], pictures) if len(pieces) == 1 else []
        warnings = tuple(f"unknown_placeholder:{marker}" for marker in markers)
        return replace(self.conversation(record, turns), warnings=warnings)
