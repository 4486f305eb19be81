"""A list of questions with their answers, as The Cauldron and FineVision have it."""

from mm_assets.conversation import Conversation
from mm_assets.sources.containers.base import Record
from mm_assets.sources.layouts.cells import objects
from mm_assets.sources.layouts.chat import SHARED, ChatLayout

TEXTS = ("texts",)
_ROLES = ("user", "assistant")


class Pairs(ChatLayout):
    name = "pairs"
    needs = "texts"
    required = (TEXTS,)
    fields = (*required, *SHARED)

    def read(self, record: Record) -> Conversation:
        pairs = objects(self.get(record, TEXTS), "texts")
        for pair in pairs:
            self.reader.require_known(pair, set(_ROLES), "a pair")
        turns = [self.reader.turn(role, pair.get(role)) for pair in pairs for role in _ROLES]
        return self.conversation(record, self.reworded(record, turns))
