"""Layouts. Each turns a record into a conversation.

For a new one, subclass `ChatLayout` with `name`, `needs`, `required`, `fields` and `read`, as
`pairs.py` does, and add it to `LAYOUTS`. `unread.py` judges the fields that it leaves. A new
reject reason needs a remedy in `pipeline/rejects.py` and a row in `docs/rejects.md`.
"""

from collections.abc import Collection, Mapping
from typing import Any

from mm_assets.errors import SettingsError
from mm_assets.settings import Settings
from mm_assets.sources.containers.base import Unreadable
from mm_assets.sources.layouts.base import SECOND_NAMES, Layout, plain_name
from mm_assets.sources.layouts.caption import Caption
from mm_assets.sources.layouts.described import DatasetEntry
from mm_assets.sources.layouts.messages import Messages
from mm_assets.sources.layouts.pairs import Pairs
from mm_assets.sources.layouts.preference import Preference
from mm_assets.sources.layouts.prompt import INPUT, Prompt
from mm_assets.sources.layouts.prompt_only import PromptOnly
from mm_assets.sources.layouts.questions import Questions
from mm_assets.sources.layouts.turns import TIMING
from mm_assets.sources.layouts.zebra import IMAGE_PREFIXES, Zebra

LAYOUTS: dict[str, type[Layout]] = {
    kind.name: kind for kind in (Zebra, Messages, Pairs, Prompt, Preference, Caption, PromptOnly)
}
_NAMING_SETTINGS = ("columns", "prompt_template", "reply_template", "ignore_fields")
RECOGNITION_SETTINGS = ("layout", *_NAMING_SETTINGS)
LAYOUT_SETTINGS = (
    *_NAMING_SETTINGS,
    "image_placeholder",
    "caption_prompt",
    "keep_columns",
    "taught_turns",
    "trace_format",
    "answer_format",
    "strip_thought_prefixes",
    "max_text_characters",
    "max_references",
    "video_fps",
)


class Layouts:
    """Every layout, under one build's settings."""

    def __init__(
        self, settings: Settings, description: DatasetEntry | None = None, held_out: bool = False
    ) -> None:
        self.settings, self._description = settings, description or DatasetEntry()
        self.held_out, tags = held_out, self._description.tags
        self._all = {name: kind(settings, tags, held_out) for name, kind in LAYOUTS.items()}
        self._forced = settings.layout
        if self._forced == Questions.name:
            self._all[Questions.name] = Questions(settings, tags)
        if self._forced not in (None, *self._all):
            raise SettingsError(f"Setting layout must be one of {', '.join(self._all)}.")
        self._tried = [self._all[self._forced]] if self._forced else list(self._all.values())
        fields = [*(f for kind in LAYOUTS.values() for f in kind.fields), *Prompt.consulted, INPUT]
        fields.append(TIMING)
        keys = dict.fromkeys(key for field in fields for key in field)
        for key in map(plain_name, settings.columns):
            if key not in keys and not key.startswith(IMAGE_PREFIXES):
                raise SettingsError(
                    f"The setting columns has the key {key!r}. Its values are the source's own "
                    f"column names, and its keys are {', '.join(keys)}, problem_image_N and "
                    "reasoning_image_N."
                )

    def described(self, entry: Mapping[str, Any] | None) -> "Layouts":
        """For a file with this entry in LLaMA-Factory's `dataset_info.json`."""
        if entry is None:
            return self
        description, own = DatasetEntry.of(entry), self.settings.columns
        # The setting comes first, and so outranks the entry.
        more = {k: name for k, name in description.columns.items() if k not in own}
        more = {k: name for k, name in more.items() if name not in own.values()}
        settings = self.settings.model_copy(update={"columns": own | more})
        return Layouts(settings, description, self.held_out)

    def fitting(self, names: Collection[str]) -> list[Layout]:
        found = [layout for layout in self._tried if layout.fits(tuple(names))]
        outranked = {name for layout in found for name in layout.outranks}
        found = [layout for layout in found if layout.name not in outranked]
        found = [layout for layout in found if layout.has_replies] or found
        return found if len(found) < 2 else self._likeliest(found, names)

    def lack_replies(self, names: Collection[str]) -> bool:
        """Whether these fields are taken for prompts alone only because no other layout fits."""
        return not self._forced and any(not one.has_replies for one in self.fitting(names))

    def _likeliest(self, found: list[Layout], names: Collection[str]) -> list[Layout]:
        """Of several that fit: the one that templates or a description mean, or that fits best."""
        settings = self.settings
        if settings.prompt_template and settings.reply_template:
            meant: str | None = Prompt.name
        elif settings.prompt_template or settings.reply_template:
            # A template stands in for a missing field, and so lets more layouts fit.
            meant = found[0].name
        elif self._is_mapped(names):
            meant = self._description.layout or Messages.name
        else:
            meant = self._description.layout
        usual = tuple(
            name
            for name in names
            if plain_name(name) not in SECOND_NAMES or name in settings.columns.values()
        )
        firm = [layout for layout in found if layout.fits(usual)]
        # Alpaca's `text` is its other fields run together, and no caption.
        firm = [] if firm == [self._all[Caption.name]] else firm
        return [layout for layout in found if layout.name == meant] or firm or found

    def _is_mapped(self, names: Collection[str]) -> bool:
        """`Dataset.map` leaves the old fields beside the `messages` that it makes of them.

        TRL reads those messages too, unless there is a `prompt`.
        """
        plain = set(map(plain_name, names))
        return "messages" in plain and "prompt" not in plain and not self.settings.columns

    def recognise(self, names: Collection[str]) -> Layout:
        found = self.fitting(names)
        if len(found) == 1:
            return found[0]
        if found:
            both = " and ".join(layout.name for layout in found)
            raise Unreadable(f"fits the layouts {both}. Choose one with the setting layout.")
        raise Unreadable(self.misfit(names))

    def misfit(self, names: Collection[str]) -> str:
        tried = [layout for layout in self._tried if layout.has_replies or self._forced]
        return (
            f"has the fields {', '.join(map(repr, list(names)[:30])) or 'none'}, which fit no "
            f"layout ({'; '.join(f'{one.name} needs {one.needs}' for one in tried)}). Name "
            'yours in the setting columns, as in columns = {prompt = "problem"}, or write the '
            "turns with prompt_template and reply_template."
        )
