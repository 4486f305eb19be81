"""A list of questions with their answers, as The Cauldron and FineVision have it."""

from mm_assets.conversation import Conversation
from mm_assets.sources.containers.base import Record
from mm_assets.sources.layouts.chat import SHARED, ChatLayout
from mm_assets.sources.layouts.turns import objects, turn

TEXTS = ("texts",)


class Pairs(ChatLayout):
    name = "pairs"
    needs = "texts"
    required = (TEXTS,)
    fields = (*required, *SHARED)

    def read(self, record: Record) -> Conversation:
        pairs = objects(self.get(record, TEXTS), "texts")
        turns = [turn(role, pair.get(role)) for pair in pairs for role in ("user", "assistant")]
        return self.conversation(record, turns)
