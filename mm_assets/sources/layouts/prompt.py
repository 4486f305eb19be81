"""A prompt and its completion, each a text or messages, as in TRL and plain VQA."""

from typing import ClassVar

from mm_assets.conversation import Conversation
from mm_assets.errors import RowRejected
from mm_assets.sources.containers.base import Record
from mm_assets.sources.layouts.base import Field, as_text, plain_name
from mm_assets.sources.layouts.chat import SHARED, ChatLayout
from mm_assets.sources.layouts.turns import Turn, nested, turn, turns

PROMPT = ("prompt", "question", "query")
COMPLETION = ("completion", "answer", "response")
HISTORY = ("history",)
INPUT = ("input",)


class Prompt(ChatLayout):
    name = "prompt"
    needs = "prompt, question or query, with completion, answer or response"
    required: ClassVar[tuple[Field, ...]] = (PROMPT, COMPLETION)
    fields: ClassVar[tuple[Field, ...]] = (*required, HISTORY, *SHARED)

    def read(self, record: Record) -> Conversation:
        # Beside an `answer`, a label is more likely that answer's class.
        if "answer" not in map(plain_name, self.find(record.names, COMPLETION)):
            self.refuse_undesirable(record)
        reply = turns(self.get(record, COMPLETION), "assistant")
        return self.conversation(record, [*self.prompt_turns(record), *reply])

    def prompt_turns(self, record: Record) -> list[Turn]:
        """ms-swift and Alpaca put earlier turns in `history`, as pairs of texts."""
        pairs = nested(self.get(record, HISTORY)) or []
        if not isinstance(pairs, list) or not all(
            isinstance(p, list) and len(p) == 2 for p in pairs
        ):
            raise RowRejected("invalid_message", "the history is not a list of pairs of texts")
        earlier = [one for a, b in pairs for one in (turn("user", a), turn("assistant", b))]
        prompt = self.get(record, PROMPT)
        if self._inputs(record.names) and (more := as_text(self.get(record, INPUT), "the input")):
            prompt = "\n".join(filter(None, [as_text(prompt, "the instruction"), more]))
        return [*earlier, *turns(prompt, "user")]

    def _inputs(self, names: tuple[str, ...]) -> list[str]:
        """Alpaca's `input` goes on where its `instruction` ends."""
        alpaca = "instruction" in map(plain_name, self.find(names, PROMPT))
        return self.find(names, INPUT) if alpaca else []

    def _unused(self, names: tuple[str, ...]) -> list[str]:
        return [name for name in super()._unused(names) if name not in self._inputs(names)]
