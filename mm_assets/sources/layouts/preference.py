"""A prompt with a chosen and a rejected reply."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile

from mm_assets.conversation import Conversation
from mm_assets.errors import RowRejected
from mm_assets.settings import Settings
from mm_assets.sources.containers.base import Record
from mm_assets.sources.layouts.chat import SHARED
from mm_assets.sources.layouts.messages import MESSAGES, Messages
from mm_assets.sources.layouts.placing import shows_picture
from mm_assets.sources.layouts.prompt import HISTORY, PROMPT, Prompt
from mm_assets.sources.layouts.unread import require_all_read

CHOSEN = ("chosen",)
REJECTED = ("rejected", "rejected_response", "rejected_messages")
RESPONSE = ("response",)


class Preference(Prompt):
    name = "preference"
    needs = "a prompt or messages, with chosen and rejected"
    required = (CHOSEN, REJECTED)
    fields = (*required, MESSAGES, PROMPT, RESPONSE, HISTORY, *SHARED)
    outranks = ("messages", "prompt")

    def __init__(
        self, settings: Settings, tags: Mapping[str, str] | None = None, held_out: bool = False
    ) -> None:
        super().__init__(settings, tags, held_out)
        self._messages = Messages(settings, tags, held_out)
        self._prompt = Prompt(settings, tags, held_out)

    def fits(self, names: tuple[str, ...]) -> bool:
        # ms-swift has no `chosen`: that reply is `response`, or the last of `messages`.
        swift = self.find(names, MESSAGES + RESPONSE) and self.find(names, REJECTED[1:])
        return bool(swift) or all(self.find(names, side) for side in self.required)

    def read(self, record: Record) -> Conversation:
        listed = self.get(record, MESSAGES)
        if all(self.get(record, side) in (None, "") for side in self.required):
            return (self._prompt if listed is None else self._messages).read(record)
        better = self.get(record, CHOSEN if self.find(record.names, CHOSEN) else RESPONSE)
        rejected = self.reader.turns(self.get(record, REJECTED), "assistant")
        whole = rejected[0].role != "assistant"
        chosen = self.reader.turns(listed if whole and better is None else better, "assistant")
        if chosen[0].role != "assistant":
            # Each side is a whole conversation, and the prompt is what they share.
            pairs = zip(chosen[:-1], rejected[:-1], strict=False)
            prompt = [ours for ours, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
            chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
        elif listed is None:
            prompt = self.prompt_turns(record)
        else:
            prompt = self.reader.messages(listed)
            if prompt and prompt[-1].role == "assistant" and better is None:
                chosen = [prompt.pop()]
            elif prompt[-len(chosen) :] == chosen:
                del prompt[-len(chosen) :]
        if not (chosen[0].taught and rejected[0].taught):
            raise RowRejected(
                "invalid_message", "the two sides differ before the assistant's reply"
            )
        if any(shows_picture(one, self.settings.image_placeholder) for one in rejected):
            raise RowRejected(
                "invalid_message", "a reply of a preference pair holds a picture or a clip"
            )
        untaught = [replace(one, taught=False) for one in prompt]
        # A prompt that has its options already is left as it is.
        untaught = untaught if "user" in self.templates else self.with_options(record, untaught)
        turns = self.reworded(record, [*untaught, *chosen])
        by_round = bool(self.find(record.names, HISTORY))
        conversation = self.conversation(record, turns, rejected, by_round=by_round)
        if (whole or listed is not None) and not self.templates:
            passed = self.find(record.names, PROMPT) + self.find(record.names, HISTORY)
            require_all_read(record, passed, conversation)
        return conversation
