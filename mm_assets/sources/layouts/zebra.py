"""Zebra-CoT: a question, a reasoning trace and an answer, whose text names its pictures."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from itertools import count
from typing import Any

from mm_assets.conversation import Conversation, Media, MediaContent, Message, joined
from mm_assets.errors import RowRejected
from mm_assets.settings import Settings
from mm_assets.sources.containers.base import Record, Unreadable
from mm_assets.sources.layouts.base import Layout, as_text, per_names, plain_name
from mm_assets.sources.pictures.values import cell_content
from mm_assets.wording import printable

TEXT_COLUMNS = {"question": "Question", "trace": "Text Reasoning Trace", "answer": "Final Answer"}
PROBLEM_PREFIX = "problem_image_"
IMAGE_PREFIXES = (PROBLEM_PREFIX, "reasoning_image_")

# A key holds no bracket, which keeps the search linear on text full of unclosed references.
_REFERENCE = re.compile(r"<image_start>\[([^\[\]]*)\]<image_end>")
_THOUGHT_PREFIX = re.compile(r"\bTHOUGHT \d+:[ \t]*")
_NESTED = re.compile(r"(large_|fixed_size_)?list|struct|map")


class Zebra(Layout):
    """A *key* is a key of `TEXT_COLUMNS`, or the name by which text refers to a picture."""

    name = "zebra"
    needs = "Question, Text Reasoning Trace and Final Answer"
    required = fields = tuple((key,) for key in TEXT_COLUMNS)
    outranks = ("messages", "pairs", "prompt", "preference", "caption")
    stays_whole = True  # An overlay completes a whole file.
    skips_neighbours = True
    clusters_questions = False

    def __init__(
        self, settings: Settings, tags: Mapping[str, str] | None = None, held_out: bool = False
    ) -> None:
        super().__init__(settings, tags, held_out)
        own = {
            key: name
            for key, name in self.chosen.items()
            if key in TEXT_COLUMNS or key.startswith(IMAGE_PREFIXES)
        }
        self._wanted = TEXT_COLUMNS | own

    def fits(self, names: tuple[str, ...]) -> bool:
        """Any sign of it will do: read as another layout, its references would become text."""
        keys = self.keys(names)
        return "trace" in keys or any(re.fullmatch(r"\w+_image_\d+", key) for key in keys)

    def keys(self, names: Iterable[str]) -> set[str]:
        # One at a time, since lines of JSON may spell one column in several ways.
        return {key for name in names for key in self._match((name,))}

    def check(self, types: Mapping[str, str], *, in_every_row: bool) -> None:
        if in_every_row:
            self._match(getattr(types, "names", None) or tuple(types))
        if missing := [key for key in TEXT_COLUMNS if key not in self.keys(types)]:
            key = missing[0]
            close = get_close_matches(self._wanted[key], types) or get_close_matches(key, types)
            raise Unreadable(
                f"has no column {_listed(self._wanted[key] for key in missing)}; it has "
                f"{_listed(list(types)[:30]) or 'none'}. Name yours in the setting columns, as in "
                f'columns = {{{key} = "{printable(close[0] if close else "NAME")}"}}, or move the '
                "file out of the source. If it is not Zebra-CoT data, choose with the setting "
                "layout."
            )
        for name, kind in types.items():
            for key in self._match((name,)) if _NESTED.match(kind) else ():
                is_cell = re.match(r"struct<.*\b(bytes|path):", kind)
                # A column such as `reasoning_image_boxes` is only an extra one with a likely name.
                if key in TEXT_COLUMNS or (not is_cell and re.search(r"_image_\d+$", key)):
                    wanted = "text" if key in TEXT_COLUMNS else "one picture, as bytes or a path"
                    raise Unreadable(
                        f"holds {kind} in the column {name!r}, which must be {wanted}. Convert "
                        "it, or name another column in the setting columns."
                    )

    def picture_fields(self, names: tuple[str, ...]) -> list[str]:
        return [name for name in names if self.keys([name]) - TEXT_COLUMNS.keys()]

    def roles(self, names: tuple[str, ...]) -> dict[str, str]:
        keys = ((name, key) for name in names for key in self.keys([name]))
        return {name: key if key in TEXT_COLUMNS else "images" for name, key in keys}

    def picture_contents(self, record: Record) -> Iterator[MediaContent]:
        with suppress(RowRejected):
            cells = self.cells(record)
            yield from (cell_content(cells[key]) for key in cells if key not in TEXT_COLUMNS)

    def spare_pictures(self, record: Record, conversation: Conversation) -> list[Media]:
        cells = self.cells(record)
        spare = cells.keys() - {picture.key.casefold() for picture in conversation.media}
        return [Media(k, cell_content(cells[k])) for k in spare if k.startswith(PROBLEM_PREFIX)]

    def cells(self, record: Record) -> dict[str, Any]:
        """By key."""
        try:
            return {key: record.fields[name] for key, name in self._match(record.names).items()}
        except Unreadable as fault:
            raise RowRejected("broken_line", f"{record.place} {fault}") from None

    def read(self, record: Record) -> Conversation:
        cells, settings = self.cells(record), self.settings
        for key in TEXT_COLUMNS:
            cell = cells.get(key)
            if cell is None or (isinstance(cell, str | bytes) and not cell.strip()):
                raise RowRejected("empty_text", f"the {key} is missing, null or blank")
        question, trace, answer = (as_text(cells[key], f"the {key}") for key in TEXT_COLUMNS)
        self.require_size(len(question) + len(trace) + len(answer), 0)
        # The answer is never searched, so a reference in it is text.
        asked, reasoned = _REFERENCE.split(question), _REFERENCE.split(trace)
        shown, drawn = asked[1::2], reasoned[1::2]
        self.require_size(0, len(shown) + len(drawn))
        _check_references(shown, drawn)
        warnings = ("stray_marker",) if _has_stray_marker(asked, reasoned) else ()
        if settings.strip_thought_prefixes:
            reasoned[::2] = [_THOUGHT_PREFIX.sub("", text) for text in reasoned[::2]]
        opening, closing = settings.trace_format.split("{trace}")
        reasoned[0] = opening + reasoned[0]
        reasoned[-1] += closing + settings.answer_format.format(answer=answer)
        indexes = count()
        user, assistant = (
            joined(next(indexes) if n % 2 else piece for n, piece in enumerate(pieces))
            for pieces in (asked, reasoned)
        )
        return Conversation(
            (Message("user", user), Message("assistant", assistant, taught=True)),
            tuple(Media(key, cell_content(cells.get(key.casefold()))) for key in shown + drawn),
            metadata=self.metadata(record),
            reply_apart=True,
            warnings=warnings,
        )

    def group_ids(self, record: Record, config: str, checked: Conversation) -> tuple[str, str]:
        return checked.scoped_prompt_ids(
            config, as_text(self.cells(record)["question"], "the question")
        )

    def shown(self, record: Record) -> dict[str, Any]:
        return {key: self.cells(record).get(key) for key in TEXT_COLUMNS}

    def describe(self, key: str) -> str:
        name = self.chosen.get(plain_name(key))
        return key[:100] if name is None else f"{key[:100]} (which columns maps to {name!r})"

    @per_names
    def unused(self, names: tuple[str, ...]) -> list[str]:
        return [name for name in names if not self.keys([name])]

    @per_names
    def _match(self, names: tuple[str, ...]) -> dict[str, str]:
        """The file's own name for each key that it has."""
        claimed = set(map(plain_name, self._wanted.values()))
        unclaimed = (name for name in map(plain_name, names) if name not in claimed)
        pictures = {name: name for name in unclaimed if name.startswith(IMAGE_PREFIXES)}
        matched = {}
        for key, wanted in (pictures | self._wanted).items():
            found = [name for name in names if plain_name(name) == plain_name(wanted)]
            if key in self.chosen and wanted in found:
                found = [name for name in found if name == wanted]
            if len(found) > 1:
                raise Unreadable(
                    f"has the columns {_listed(found)}, and each could be its {key}. Remove or "
                    "rename one, or give the exact name of the right one in the setting columns."
                )
            if found:
                matched[key] = found[0]
        return matched


def trace_problem_image_columns(names: Iterable[str], roles: Iterable[str]) -> list[str]:
    """The pictures that are named as a question's, and stand in the trace."""
    pairs = zip(names, roles, strict=True)
    return [n for n, role in pairs if role == "generated_state" and n.startswith(PROBLEM_PREFIX)]


def _check_references(shown: list[str], drawn: list[str]) -> None:
    if not drawn:
        raise RowRejected("missing_reasoning_reference", "the trace refers to no image")
    for key in shown:
        if not key.startswith(PROBLEM_PREFIX):
            raise RowRejected("question_role_anomaly", f"the question refers to {key[:100]!r}")
    for key in drawn:
        if not key.startswith(IMAGE_PREFIXES):
            raise RowRejected("unknown_trace_image_role", f"the trace refers to {key[:100]!r}")
    for key, times in Counter(shown + drawn).items():
        if times > 1:
            raise RowRejected("duplicate_reference", f"{key[:100]!r} is referred to {times} times")


def _has_stray_marker(asked: list[str], reasoned: list[str]) -> bool:
    bare = len(asked) == 1 and "<image>" in asked[0]
    return bare or any("<image_start>" in text for text in (*asked[::2], *reasoned[::2]))


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
