"""Which of a file's columns are the question, the trace, the answer and each image."""

from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches

from mm_assets.errors import SettingsError
from mm_assets.sources.layouts.zebra import IMAGE_PREFIXES

TEXT_COLUMNS = {"question": "Question", "trace": "Text Reasoning Trace", "answer": "Final Answer"}


class Unreadable(Exception):
    """What is wrong with a file or a line, worded to follow its name."""


def _plain(name: str) -> str:
    return " ".join(name.replace("\ufeff", "").split()).casefold()


class Columns:
    """Applies the setting `columns`. A *key* is a key of `TEXT_COLUMNS` or an image's key."""

    def __init__(self, chosen: Mapping[str, str]) -> None:
        self.chosen = {_plain(key): name for key, name in chosen.items()}
        for key in self.chosen:
            if key not in TEXT_COLUMNS and not key.startswith(IMAGE_PREFIXES):
                raise SettingsError(
                    f"The setting columns has the key {key!r}. Its keys are question, trace, "
                    "answer, problem_image_N and reasoning_image_N; its values are the source's "
                    "own column names."
                )
        self._wanted = TEXT_COLUMNS | self.chosen
        self._claimed = {_plain(name) for name in self._wanted.values()}

    def match(self, names: Iterable[str]) -> dict[str, str]:
        """The file's own name for each key that it has. Letter case and spacing do not count."""
        spellings: dict[str, list[str]] = {}
        for name in names:
            spellings.setdefault(_plain(name), []).append(name)
        unclaimed = (name for name in spellings if name not in self._claimed)
        wanted = {name: name for name in unclaimed if name.startswith(IMAGE_PREFIXES)}
        matched = {}
        for key, name in (wanted | self._wanted).items():
            found = spellings.get(_plain(name), [])
            if key in self.chosen and name in found:
                found = [spelling for spelling in found if spelling == name]
            if len(found) > 1:
                raise Unreadable(
                    f"has the columns {_listed(found)}, and each could be its {key}. Remove or "
                    "rename one, or give the exact name of the right one in the setting columns."
                )
            if found:
                matched[key] = found[0]
        return matched

    def describe(self, key: str) -> str:
        """An image's key for a message, with the column that it was looked for in."""
        name = self.chosen.get(_plain(key))
        return key[:100] if name is None else f"{key[:100]} (which columns maps to {name!r})"

    def require_text(self, names: Collection[str]) -> None:
        present = {_plain(name) for name in names}
        missing = [key for key in TEXT_COLUMNS if _plain(self._wanted[key]) not in present]
        if missing:
            key = missing[0]
            close = get_close_matches(self._wanted[key], names) or get_close_matches(key, names)
            example = close[0] if close else "NAME"
            raise Unreadable(
                f"has no column {_listed(self._wanted[key] for key in missing)}; it has "
                f"{_listed(list(names)[:30]) or 'none'}. Name yours in the setting columns, as in "
                f'columns = {{{key} = "{printable(example)}"}}, or move the file out of the source.'
            )


def printable(text: str) -> str:
    """Text that can be written as UTF-8, even if it holds half a surrogate pair."""
    return text.encode(errors="backslashreplace").decode()


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
