"""A prompt and its completion, each a text or messages, as in TRL, Alpaca and VQA sets."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from mm_assets.conversation import Conversation
from mm_assets.errors import RowRejected
from mm_assets.sources.containers.base import Record
from mm_assets.sources.layouts import answers
from mm_assets.sources.layouts.base import Field, as_text, per_names, plain_name
from mm_assets.sources.layouts.cells import has_value, nested
from mm_assets.sources.layouts.chat import KTO_TAG, SHARED, ChatLayout
from mm_assets.sources.layouts.turns import Turn

PROMPT = ("prompt", "question", "query", "instruction")
ANSWER = ("answer", "answers")
COMPLETION = ("completion", "response", "output", *ANSWER)
HISTORY = ("history",)
INPUT = ("input",)
OPTIONS = ("options", "choices")
HINT = ("hint",)


class Prompt(ChatLayout):
    name = "prompt"
    needs = "prompt, question, query or instruction, with completion, answer, response or output"
    required: ClassVar[tuple[Field, ...]] = (PROMPT, COMPLETION)
    fields: ClassVar[tuple[Field, ...]] = (*required, HISTORY, *SHARED)
    consulted = (KTO_TAG, OPTIONS, HINT)
    sides: ClassVar[Mapping[str, Field]] = {"user": PROMPT, "assistant": COMPLETION}

    def fits(self, names: tuple[str, ...]) -> bool:
        return all(role in self.templates or self.find(names, f) for role, f in self.sides.items())

    def own_roles(self, names: tuple[str, ...]) -> dict[str, str]:
        roles = dict.fromkeys(self._inputs(names), INPUT[0])
        roles |= dict.fromkeys(self._option_columns(names).values(), OPTIONS[0])
        roles |= super().own_roles(names)
        # Under a template, what it leaves out of the user's turn is not read.
        left = (INPUT[0], OPTIONS[0], HINT[0]) if "user" in self.templates else ()
        return {name: role for name, role in roles.items() if role not in left}

    def written(self, record: Record) -> Mapping[str, Any]:
        """With the options and the hint, even ignored ones: they tell stock questions apart."""
        further = ((name, record.fields[name]) for name in self._further_fields(record.names))
        return {**super().written(record), **{n: v for n, v in further if has_value(v)}}

    def read(self, record: Record) -> Conversation:
        found = self.find(record.names, COMPLETION)
        answer = [n for n in found if n in self.find(record.names, ANSWER) or _is_plural(n)]
        # Beside an `answer`, a label is more likely that answer's class.
        if not answer:
            self.refuse_undesirable(record)
        prompt, reply = self.prompt_turns(record), self.text_of(record, "assistant")
        kept = []
        if "assistant" not in self.templates:
            typed, reply = reply, self._reply(record, reply, answer)
            kept = answer if reply is not typed and isinstance(nested(typed), list | dict) else []
        turns = [*prompt, *self.reader.turns(reply, "assistant")]
        by_round = bool(self.find(record.names, HISTORY))
        return self.conversation(record, turns, by_round=by_round, kept=kept)

    def prompt_turns(self, record: Record) -> list[Turn]:
        """ms-swift and Alpaca put earlier turns in `history`, as pairs of texts."""
        pairs = nested(self.get(record, HISTORY)) or []
        if not isinstance(pairs, list) or not all(
            isinstance(p, list) and len(p) == 2 for p in pairs
        ):
            raise RowRejected("invalid_message", "the history is not a list of pairs of texts")
        turn = self.reader.turn
        earlier = [one for a, b in pairs for one in (turn("user", a), turn("assistant", b))]
        if template := self.templates.get("user"):
            return [*earlier, turn("user", template.render(record))]
        prompt = self._question(record)
        if self._inputs(record.names) and (more := as_text(self.get(record, INPUT), "the input")):
            prompt = "\n".join(filter(None, [as_text(prompt, "the instruction"), more]))
        # As in TRL, which teaches the completion alone.
        own = [
            replace(t, taught=False) if t.taught else t for t in self.reader.turns(prompt, "user")
        ]
        return [*earlier, *self.with_options(record, own)]

    def with_options(self, record: Record, turns: list[Turn]) -> list[Turn]:
        """The hint and the options follow the last question."""
        for last in [one for one in turns if one.role == "user"][-1:]:
            asked = "".join(last.texts)
            if lines := self.further_lines(record, asked):
                # Each line is a part, or a marker that ends one would absorb its line break.
                last.parts += [f"\n{one}" if asked or n else one for n, one in enumerate(lines)]
        return turns

    def further_lines(self, record: Record, asked: str) -> list[str]:
        hint = answers.optional_text(self.get(record, HINT), "the hint")
        options = self._options(record)
        return answers.further_lines(asked, hint, options) if hint or options else []

    def _question(self, record: Record) -> Any:
        """MathVista's `query` is its `question` with all that goes around it."""
        question, query = map(record.fields.get, found := ("question", "query"))
        whole = isinstance(question, str) and isinstance(query, str) and question in query
        if whole and set(self.find(record.names, PROMPT)) == set(found):
            return query
        return self.get(record, PROMPT)

    def _reply(self, record: Record, value: Any, answer: list[str]) -> Any:
        options = self._options(record)
        if answer:
            # MMMU spells the answers to an open question as it spells options.
            spelled = any(map(_is_plural, answer)) or self.find(record.names, OPTIONS)
            value = answers.one_answer(
                value, may_be_spelled=bool(spelled), of_options=bool(options)
            )
        if not options or not isinstance(value, str | bool) or value == "":
            return value
        # Where columns are named by letters, a letter names its column.
        if self._option_columns(record.names) and value in options:
            return value
        if (letter := answers.letter_of(value, options)) or not answer:
            return letter or value
        raise RowRejected(
            "invalid_text",
            f"the answer {str(value)[:100]!r} is none of its options; to teach it as it is, set "
            "reply_template",
        )

    def _options(self, record: Record) -> answers.Options:
        columns = self._option_columns(record.names)
        by_letter = {letter: record.fields[name] for letter, name in columns.items()}
        listed = by_letter or self.get(record, OPTIONS)
        return {} if listed is None else answers.options_of(listed)

    @per_names
    def _option_columns(self, names: tuple[str, ...]) -> dict[str, str]:
        """By letter, from A on. They count only in place of a list."""
        found = filter(None, map(answers.OPTION_COLUMN.fullmatch, self.free(names)))
        columns = sorted(((one[1] or one[2]).upper(), one[0]) for one in found)
        run = {key: name for n, (key, name) in enumerate(columns) if key == chr(ord("A") + n)}
        return run if len(run) > 1 and not self.find(names, OPTIONS) else {}

    @per_names
    def _further_fields(self, names: tuple[str, ...]) -> list[str]:
        named = [name for name in names if plain_name(name) in OPTIONS + HINT]
        chosen = self.find(names, OPTIONS) + self.find(names, HINT)
        return [*named, *chosen, *self._option_columns(names).values()]

    def _inputs(self, names: tuple[str, ...]) -> list[str]:
        """Alpaca's `input` goes on where its `instruction` ends."""
        alpaca = "instruction" in map(plain_name, self.find(names, PROMPT))
        return self.find(names, INPUT) if alpaca or INPUT[0] in self.chosen else []

    @per_names
    def unused(self, names: tuple[str, ...]) -> list[str]:
        return [name for name in super().unused(names) if name not in self._inputs(names)]


def _is_plural(name: str) -> bool:
    """Such as A-OKVQA's `direct_answers`."""
    return plain_name(name).endswith("answers")
