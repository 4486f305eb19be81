"""A prompt and its completion, each a text or messages, as in TRL and plain VQA."""

from mm_assets.conversation import Conversation
from mm_assets.errors import RowRejected
from mm_assets.sources.containers.base import Record
from mm_assets.sources.layouts.chat import SHARED, ChatLayout
from mm_assets.sources.layouts.turns import Turn, nested, turn, turns

PROMPT = ("prompt", "question", "query")
COMPLETION = ("completion", "answer", "response")
HISTORY = ("history",)


class Prompt(ChatLayout):
    name = "prompt"
    needs = "prompt, question or query, with completion, answer or response"
    required = (PROMPT, COMPLETION)
    fields = (*required, HISTORY, *SHARED)

    def read(self, record: Record) -> Conversation:
        reply = turns(self.get(record, COMPLETION), "assistant")
        return self.conversation(record, [*prompt_turns(self, record), *reply])


def prompt_turns(layout: ChatLayout, record: Record) -> list[Turn]:
    """ms-swift and Alpaca put earlier turns in `history`, as pairs of texts."""
    pairs = nested(layout.get(record, HISTORY)) or []
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise RowRejected("invalid_message", "the history is not a list of pairs of texts")
    earlier = [one for a, b in pairs for one in (turn("user", a), turn("assistant", b))]
    return [*earlier, *turns(layout.get(record, PROMPT), "user")]
