"""Rows under a checkpoint's own Jinja chat template.

The template is first run on numbered stand-ins for the row's texts. That tells its own words, in
which control tokens count, from the row's, in which they do not.
"""

import json
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mm_assets.chat.labels import Draft, Scaffold
from mm_assets.chat.vocabulary import Vocabulary
from mm_assets.checkpoints.checkpoint import Checkpoint
from mm_assets.encoders.interface import Rendered, Sizing
from mm_assets.errors import ModelError, RowRejected
from mm_assets.sources.records import Picture, Text, Trajectory

Event = Text | Picture
Turns = tuple[tuple[str, tuple[Event, ...]], ...]

_STAND_IN = "\ue000{}\ue001"
_OWN_TEMPLATE = (
    "Give a copy of the checkpoint a chat_template.jinja that writes every text and image as it is."
)
_AWKWARD = Text(' \n Some <b>"Text"</b> & {more} \n ')
_PROBES = (
    Trajectory((_AWKWARD, Picture(0), _AWKWARD), (_AWKWARD, Picture(1), _AWKWARD)),
    Trajectory((Picture(0), Picture(1)), (Picture(2), Picture(3), _AWKWARD)),
)


class TemplateRenderer:
    """`placeholder` is what the template writes for an image, and `scaffold` what replaces it."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        vocabulary: Vocabulary,
        placeholder: str,
        scaffold: Callable[[Sizing], Scaffold],
        system_prompt: str | None,
        source: str | None = None,
        way_out: str = _OWN_TEMPLATE,
    ) -> None:
        self._way_out = way_out
        self._checkpoint = checkpoint
        self._vocabulary = vocabulary
        self._placeholder = placeholder
        self._scaffold = scaffold
        self._system: Turns = (("system", (Text(system_prompt),)),) if system_prompt else ()
        self._slot = re.compile(f"({_STAND_IN.format('[0-9]+')}|{re.escape(placeholder)})")
        self._template = self._compile(source or checkpoint.chat_template())
        self._markup = lru_cache(maxsize=1024)(self._find_markup)
        for probe in _PROBES:
            turns = self._turns(probe)
            if not self._keeps_text(turns, self._markup(_outline(turns))[0]):
                self._refuse("changes the text of a message, for instance by trimming it")

    def render(self, trajectory: Trajectory, sizings: Sequence[Sizing]) -> Rendered:
        turns = self._turns(trajectory)
        markup, prompt_tail = self._markup(_outline(turns))
        if not self._keeps_text(turns, markup):
            raise RowRejected(
                "template_alters_text", "the checkpoint's chat template changes this row's text"
            )
        events = _events(turns)
        first_target = len(events) - len(trajectory.assistant)
        draft = Draft(self._vocabulary)
        for position, event in enumerate(events):
            words = markup[position]
            if position == first_target:
                draft.markup(words[:prompt_tail])
                draft.end_prefix()
                words = words[prompt_tail:]
            draft.markup(words)
            if isinstance(event, Text):
                draft.text(event.text)
            else:
                draft.image(self._scaffold(sizings[event.index]))
        draft.markup(markup[-1])
        return draft.finish()

    def _turns(self, trajectory: Trajectory) -> Turns:
        return (*self._system, ("user", trajectory.user), ("assistant", trajectory.assistant))

    def _find_markup(self, outline: Turns) -> tuple[list[str], int]:
        """The template's words before each event and after the last, and how many characters of
        those before the assistant's first event belong to the prompt."""
        whole, prompt = self._run(outline), self._run(outline[:-1], prompt=True)
        parts, prompt_parts = self._slot.split(whole), self._slot.split(prompt)
        for count, (role, _) in enumerate(outline, 1):
            expected = [self._spell(event) for event in _events(outline[:count])]
            if parts[1::2][: len(expected)] != expected:
                texts_kept = all(slot in parts for slot in expected if slot != self._placeholder)
                lost = "images" if texts_kept else "text"
                self._refuse(f"drops or moves the {role}'s {lost}")
        if len(parts[1::2]) != len(expected):
            self._refuse("repeats a message or adds an image")
        asked = len(_events(outline[:-1]))
        if not whole.startswith(prompt) or len(prompt_parts[1::2]) != asked:
            self._refuse("does not start a conversation with its own generation prompt")
        return parts[::2], len(prompt_parts[-1])

    def _keeps_text(self, turns: Turns, markup: Sequence[str]) -> bool:
        slots = [*map(self._spell, _events(turns)), ""]
        return self._run(turns) == "".join(a + b for a, b in zip(markup, slots, strict=True))

    def _spell(self, event: Event) -> str:
        return event.text if isinstance(event, Text) else self._placeholder

    def _run(self, turns: Turns, *, prompt: bool = False) -> str:
        messages = [
            {"role": role, "content": [_content(event) for event in events]}
            for role, events in turns
        ]
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=prompt, **self._vocabulary.named
            )
        except Exception as error:  # A template is a program, and may raise anything.
            self._refuse(f"fails on a conversation with images ({error})")

    def _compile(self, source: str) -> jinja2.Template:
        # The options and names that transformers gives a template. Its clock is left out, since
        # the same row must always give the same tokens.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_Generation, "jinja2.ext.loopcontrols"],
        )
        environment.globals["raise_exception"] = _raise
        environment.filters["tojson"] = _to_json
        try:
            return environment.from_string(source)
        except jinja2.TemplateError as error:
            self._refuse(f"is not valid Jinja ({error})")

    def _refuse(self, fault: str) -> NoReturn:
        raise ModelError(f"The chat template of {self._checkpoint} {fault}. {self._way_out}")


class _Generation(Extension):
    """Accepts the block with which some templates mark the assistant's words."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _outline(turns: Turns) -> Turns:
    """The same for all rows whose texts and images come in the same order."""
    numbers = iter(range(len(_events(turns))))

    def stand_in(event: Event) -> Event:
        return Text(_STAND_IN.format(next(numbers))) if isinstance(event, Text) else Picture(0)

    return tuple((role, tuple(map(stand_in, events))) for role, events in turns)


def _events(turns: Turns) -> list[Event]:
    return [event for _, events in turns for event in events]


def _content(event: Event) -> dict[str, str]:
    return {"type": "text", "text": event.text} if isinstance(event, Text) else {"type": "image"}


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
