"""A prompt that a model is to answer, as in TRL's data for GRPO. Nothing in it is taught."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from mm_assets.conversation import Conversation
from mm_assets.sources.containers.base import ClassName, Record
from mm_assets.sources.layouts.base import Field, as_json, per_names, plain_name
from mm_assets.sources.layouts.chat import REASONING, SHARED
from mm_assets.sources.layouts.messages import MESSAGES
from mm_assets.sources.layouts.prompt import COMPLETION, HISTORY, PROMPT, Prompt
from mm_assets.sources.layouts.unread import BOXES, suspicion


class PromptOnly(Prompt):
    name = "prompt_only"
    needs = "a prompt and no reply"
    required = (PROMPT + MESSAGES,)
    fields = (PROMPT, MESSAGES, HISTORY, *SHARED)
    sides: ClassVar[Mapping[str, Field]] = {"user": PROMPT}
    has_replies = False

    def fits(self, names: tuple[str, ...]) -> bool:
        worded = super().fits(names) or bool(self.find(names, MESSAGES))
        return worded and "assistant" not in self.templates

    def read(self, record: Record) -> Conversation:
        if self.find(record.names, MESSAGES):
            turns = self.reader.messages(self.get(record, MESSAGES))
            return self.conversation(record, self.reworded(record, turns))
        by_round = bool(self.find(record.names, HISTORY))
        return self.conversation(record, self.prompt_turns(record), by_round=by_round)

    @per_names
    def find(self, names: tuple[str, ...], field: Field) -> list[str]:
        """`Dataset.map` leaves the field that a `prompt` was made from beside it."""
        if field == MESSAGES and self.find(names, PROMPT):
            return []
        found = super().find(names, field)
        return [name for name in found if plain_name(name) == PROMPT[0]] or found

    def metadata(self, record: Record, also: Iterable[str] = ()) -> dict[str, Any]:
        """As `datasets` gives them to a reward function."""
        kept = super().metadata(record, (*also, *self.find(record.names, REASONING)))
        return {name: _numbered(record.fields.get(name), one) for name, one in kept.items()}

    def _not_read(self, names: tuple[str, ...]) -> list[str]:
        """Once the setting `layout` says that nothing is taught, answers and boxes are scored."""
        unread = super()._not_read(names)
        if not self.settings.layout:
            return unread
        return [n for n in unread if plain_name(n) not in COMPLETION and suspicion(n) not in BOXES]


def _numbered(value: Any, kept: Any) -> Any:
    """With each `ClassLabel` as its number."""
    if isinstance(value, list) and value and isinstance(value[0], ClassName):
        return [_numbered(one, as_json(one)) for one in value]
    return value.number if isinstance(value, ClassName) else kept
