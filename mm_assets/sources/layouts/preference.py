"""A prompt with a chosen and a rejected reply."""

from dataclasses import replace
from itertools import takewhile

from mm_assets.conversation import Conversation
from mm_assets.errors import RowRejected
from mm_assets.settings import Settings
from mm_assets.sources.containers.base import Record
from mm_assets.sources.layouts.chat import SHARED
from mm_assets.sources.layouts.messages import MESSAGES, Messages
from mm_assets.sources.layouts.prompt import HISTORY, PROMPT, Prompt
from mm_assets.sources.layouts.turns import messages, turns

CHOSEN = ("chosen",)
REJECTED = ("rejected", "rejected_response")
RESPONSE = ("response",)


class Preference(Prompt):
    name = "preference"
    needs = "a prompt or messages, with chosen and rejected"
    required = (CHOSEN, REJECTED)
    fields = (*required, MESSAGES, PROMPT, RESPONSE, HISTORY, *SHARED)
    outranks = ("messages", "prompt")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._messages, self._prompt = Messages(settings), Prompt(settings)

    def fits(self, names: tuple[str, ...]) -> bool:
        # ms-swift has no `chosen`: that reply is `response`, or the last of `messages`.
        swift = self.find(names, MESSAGES + RESPONSE) and self.find(names, REJECTED[1:])
        return bool(swift) or super().fits(names)

    def read(self, record: Record) -> Conversation:
        listed = self.get(record, MESSAGES)
        if all(self.get(record, side) in (None, "") for side in self.required):
            return (self._prompt if listed is None else self._messages).read(record)
        better = self.get(record, CHOSEN if self.find(record.names, CHOSEN) else RESPONSE)
        chosen, rejected = (turns(one, "assistant") for one in (better, self.get(record, REJECTED)))
        if chosen[0].role != "assistant":
            # Each side is a whole conversation, and the prompt is what they share.
            pairs = zip(chosen[:-1], rejected[:-1], strict=False)
            prompt = [ours for ours, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
            chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
        elif listed is None:
            prompt = self.prompt_turns(record)
        else:
            prompt = messages(listed)
            if prompt and prompt[-1].role == "assistant" and better is None:
                chosen = [prompt.pop()]
            elif prompt[-len(chosen) :] == chosen:
                del prompt[-len(chosen) :]
        if not (chosen[0].taught and rejected[0].taught):
            raise RowRejected(
                "invalid_message", "the two sides differ before the assistant's reply"
            )
        placeholder = self.settings.image_placeholder
        if any(isinstance(p, str) and placeholder in p for one in rejected for p in one.parts):
            raise RowRejected("invalid_message", "a reply of a preference pair holds a picture")
        untaught = [replace(one, taught=False) for one in prompt]
        return self.conversation(record, [*untaught, *chosen], rejected)
