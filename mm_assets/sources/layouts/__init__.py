"""Layouts. Each turns a record into a conversation.

For a new one, subclass `ChatLayout` with `name`, `needs`, `required`, `fields` and `read`, as
`pairs.py` does, and add it to `_LAYOUTS`. A new reject reason needs a remedy in
`pipeline/rejects.py` and a row in `docs/rejects.md`.
"""

from collections.abc import Collection, Mapping
from typing import Any

from mm_assets.errors import SettingsError
from mm_assets.settings import Settings
from mm_assets.sources.containers.base import Unreadable
from mm_assets.sources.layouts.base import Layout, plain_name
from mm_assets.sources.layouts.caption import Caption
from mm_assets.sources.layouts.messages import Messages
from mm_assets.sources.layouts.pairs import Pairs
from mm_assets.sources.layouts.preference import Preference
from mm_assets.sources.layouts.prompt import Prompt
from mm_assets.sources.layouts.questions import Questions
from mm_assets.sources.layouts.zebra import IMAGE_PREFIXES, Zebra

_LAYOUTS: tuple[type[Layout], ...] = (Zebra, Messages, Pairs, Prompt, Preference, Caption)
RECOGNITION_SETTINGS = ("layout", "columns")
LAYOUT_SETTINGS = (
    "columns",
    "image_placeholder",
    "caption_prompt",
    "keep_columns",
    "taught_turns",
    "trace_format",
    "answer_format",
    "strip_thought_prefixes",
    "max_text_characters",
    "max_references",
)


class Layouts:
    """Every layout, under one build's settings."""

    def __init__(self, settings: Settings) -> None:
        self._all = {kind.name: kind(settings) for kind in _LAYOUTS}
        self._forced = settings.layout
        if self._forced == Questions.name:
            self._all[Questions.name] = Questions(settings)
        if self._forced not in (None, *self._all):
            raise SettingsError(f"Setting layout must be one of {', '.join(self._all)}.")
        keys = dict.fromkeys(key for kind in _LAYOUTS for field in kind.fields for key in field)
        for key in map(plain_name, settings.columns):
            if key not in keys and not key.startswith(IMAGE_PREFIXES):
                raise SettingsError(
                    f"The setting columns has the key {key!r}. Its values are the source's own "
                    f"column names, and its keys are {', '.join(keys)}, problem_image_N and "
                    "reasoning_image_N."
                )

    def __getitem__(self, name: str) -> Layout:
        return self._all[name]

    def described(self, entry: Mapping[str, Any] | None) -> "Layouts":
        """For a file with this entry in LLaMA-Factory's `dataset_info.json`."""
        return self

    def fitting(self, names: Collection[str]) -> list[Layout]:
        tried = [self._all[self._forced]] if self._forced else self._all.values()
        found = [layout for layout in tried if layout.fits(tuple(names))]
        outranked = {name for layout in found for name in layout.outranks}
        return [layout for layout in found if layout.name not in outranked]

    def recognise(self, names: Collection[str]) -> Layout:
        found = self.fitting(names)
        if len(found) == 1:
            return found[0]
        if found:
            both = " and ".join(layout.name for layout in found)
            raise Unreadable(f"fits the layouts {both}. Choose one with the setting layout.")
        raise Unreadable(self.misfit(names))

    def misfit(self, names: Collection[str]) -> str:
        wanted = [self._all[self._forced]] if self._forced else self._all.values()
        return (
            f"has the fields {', '.join(map(repr, list(names)[:30])) or 'none'}, which fit no "
            f"layout ({'; '.join(f'{one.name} needs {one.needs}' for one in wanted)}). Name yours "
            'in the setting columns, as in columns = {prompt = "instruction"}.'
        )
