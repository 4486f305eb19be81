"""A list of messages, as LLaVA, LLaMA-Factory, TRL and OpenAI write it."""

from mm_assets.conversation import Conversation
from mm_assets.sources.containers.base import Record
from mm_assets.sources.layouts.chat import SHARED, ChatLayout

MESSAGES = ("messages", "conversations")


class Messages(ChatLayout):
    name = "messages"
    needs = "messages or conversations"
    required = (MESSAGES,)
    fields = (*required, *SHARED)

    def read(self, record: Record) -> Conversation:
        self.refuse_undesirable(record)
        turns = self.reader.messages(self.get(record, MESSAGES))
        return self.conversation(record, self.reworded(record, turns))
