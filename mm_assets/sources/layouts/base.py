"""What all layouts share: finding fields by name, keeping metadata, and the limits of a row."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, ClassVar

from mm_assets.conversation import Conversation, Media, MediaContent, compact_json
from mm_assets.errors import RowRejected
from mm_assets.settings import Settings
from mm_assets.sources.containers.base import Number, Record, type_name
from mm_assets.sources.layouts.cells import held_pictures
from mm_assets.sources.pictures.values import content_in
from mm_assets.wording import printable

Field = tuple[str, ...]
"""The names that one field goes by. Each is also a key of the setting `columns`."""

SECOND_NAMES = ("instruction", "output", "answers", "system_message", "functions", "video_path")
"""These count only where a field has none of its other names."""
_LONGEST_METADATA = 10_000
per_names = lru_cache(4096)
"""For what a layout works out from names alone, which most rows of a shard share."""


class ShardMisread(RowRejected):
    """The row shows that the other rows of its shard may be misread, so the shard fails."""


class Layout(ABC):
    name: ClassVar[str]
    needs: ClassVar[str]
    """For a message."""
    required: ClassVar[tuple[Field, ...]]
    fields: ClassVar[tuple[Field, ...]]
    """What it makes turns of. The row's other fields are metadata, also those that it consults."""
    outranks: ClassVar[tuple[str, ...]] = ()
    """Layouts that also fit its rows, and would lose part of them."""
    stays_whole: ClassVar[bool] = False
    """Whether its shards are never cut into partitions."""
    skips_neighbours: ClassVar[bool] = False
    """Whether only Parquet and JSON Lines are read in a source that has such a shard."""
    clusters_questions: ClassVar[bool] = True
    """Whether rows with no picture share a split if their questions are copies."""
    has_replies: ClassVar[bool] = True

    def __init__(
        self, settings: Settings, tags: Mapping[str, str] | None = None, held_out: bool = False
    ) -> None:
        """`tags` are those of `dataset_info.json`. A row of a `held_out` file needs no reply."""
        self.settings, self.tags, self.held_out = settings, tags or {}, held_out
        self.chosen = {plain_name(key): name for key, name in settings.columns.items()}

    @abstractmethod
    def read(self, record: Record) -> Conversation:
        """Raises `RowRejected`. Opens no picture."""

    @abstractmethod
    def picture_fields(self, names: tuple[str, ...]) -> list[str]:
        """Those of a shard's fields that its pictures come from."""

    @abstractmethod
    def roles(self, names: tuple[str, ...]) -> dict[str, str]:
        """What each field that is read serves as."""

    def uses(self, names: tuple[str, ...]) -> dict[str, str]:
        """What each of a shard's fields serves as, for a plan."""
        others = {name: "ignored" if self.ignored(name) else "metadata" for name in names}
        return others | self.roles(names)

    def fits(self, names: tuple[str, ...]) -> bool:
        return all(self.find(names, field) for field in self.required)

    def check(self, types: Mapping[str, str], *, in_every_row: bool) -> None:  # noqa: B027
        """May raise `Unreadable` for a shard whose every row would be misread."""

    def spare_pictures(self, record: Record, conversation: Conversation) -> list[Media]:
        """Those that the row seems to mean for the user's turn, and that nothing refers to."""
        return []

    def may_show_pictures(self, record: Record, spelled: str) -> bool:
        """False only if it is sure, without reading the row. `spelled` holds its fields' `repr`."""
        return True

    def picture_contents(self, record: Record) -> Iterator[MediaContent | None]:
        try:
            for content in (media.content for media in self.read(record).media):
                yield from content if isinstance(content, tuple) else [content]
        except RowRejected as rejected:
            # So that `ignore_fields` changes neither a shard's picture root nor its digest.
            names = self.picture_fields(record.names) if rejected.reason == "unread_field" else ()
            held = held_pictures(record.fields[name] for name in names)
            yield from (content_in(record.members, content) for content in held)

    def group_ids(self, record: Record, config: str, checked: Conversation) -> tuple[str, str]:
        return checked.prompt_ids

    def describe(self, key: str) -> str:
        """A picture's key, for a message."""
        return key[:100]

    def shown(self, record: Record) -> dict[str, Any]:
        """What a report shows of a rejected row."""
        unused = self.unused(record.names)
        return {name: value for name, value in record.fields.items() if name not in unused}

    def written(self, record: Record) -> Mapping[str, Any]:
        """What an exclusion knows a row by, however settings reword it."""
        return self.shown(record)

    def get(self, record: Record, field: Field) -> Any:
        """None where the row lacks the field."""
        names = self.find(record.names, field)
        return self.agreed(record, names, field[0]) if names else None

    def agreed(self, record: Record, names: list[str], what: str) -> Any:
        """The one value of fields that mean the same."""
        names = [name for name in names if record.fields[name] not in (None, [])]
        if names[1:] and (
            len(names) > len(set(names))
            or not all(self.agree(record.fields[names[0]], record.fields[n], what) for n in names)
        ):
            raise RowRejected(
                "ambiguous_field", f"{' and '.join(map(repr, names))} could each be its {what}"
            )
        return record.fields[names[0]] if names else None

    def agree(self, one: Any, other: Any, what: str) -> bool:
        return one is other or bool(one == other)

    def metadata(self, record: Record, also: Iterable[str] = ()) -> dict[str, Any]:
        if (globs := self.settings.keep_columns) is None:
            if not (also or self.unused(record.names)):
                return {}
            unused = ((name, record.fields[name]) for name in (*self.unused(record.names), *also))
            kept = {name: value for name, value in unused if self._is_metadata(value)}
        else:
            kept = {
                name: value
                for name, value in record.fields.items()
                if value is not None and any(name == g or fnmatchcase(name, g) for g in globs)
            }
        return as_json(kept) if kept else {}

    def free(self, names: tuple[str, ...]) -> list[str]:
        """Those that neither `columns` nor `ignore_fields` has a say in."""
        claimed = set(map(plain_name, self.chosen.values()))
        return [n for n in names if plain_name(n) not in claimed and not self.ignored(n)]

    def require_size(self, characters: int, pictures: int) -> None:
        for count, unit, setting in (
            (characters, "characters", "max_text_characters"),
            (pictures, "references", "max_references"),
        ):
            if count > (limit := getattr(self.settings, setting)):
                raise RowRejected("row_too_large", f"{count:,} {unit}; {setting} is {limit:,}")

    def _is_metadata(self, value: Any) -> bool:
        # Beside a prompt alone, a reward function may need any field, such as long test cases.
        longest = _LONGEST_METADATA if self.has_replies else math.inf
        if isinstance(value, list | dict):
            with suppress(TypeError):  # It holds bytes.
                return len(compact_json(value)) <= longest
        return isinstance(value, bool) or (isinstance(value, str) and len(value) <= longest)

    @per_names
    def ignored(self, name: str) -> bool:
        name, globs = plain_name(name), map(plain_name, self.settings.ignore_fields)
        return any(name == glob or fnmatchcase(name, glob) for glob in globs)

    @per_names
    def find(self, names: tuple[str, ...], field: Field) -> list[str]:
        for wanted in (name for key, name in self.chosen.items() if key in field):
            if found := [name for name in names if plain_name(name) == plain_name(wanted)]:
                return [wanted] if wanted in found else found
        found = [name for name in self.free(names) if plain_name(name) in field]
        return [name for name in found if plain_name(name) not in SECOND_NAMES] or found

    @per_names
    def unused(self, names: tuple[str, ...]) -> list[str]:
        used = {name for field in self.fields for name in self.find(names, field)}
        return [name for name in names if name not in used]


def plain_name(name: str) -> str:
    """Letter case and spacing do not count in a field's name."""
    return " ".join(name.replace("\ufeff", "").split()).casefold()


def snake_name(name: str) -> str:
    """`imageURL`, `Image URL` and `image-url` are `image_url`."""
    return "_".join(re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).casefold()))


def as_text(value: Any, what: str) -> str:
    """A number or a truth value is its text, and null is empty. Raises `RowRejected`."""
    if type(value) is str and value.isascii():
        return value
    if value is None or isinstance(value, bool):
        return "" if value is None else json.dumps(value)
    if isinstance(value, RowRejected):
        raise RowRejected(value.reason, f"{what} {value.detail}")
    if isinstance(value, list | dict):
        raise RowRejected("invalid_text", f"{what} is a JSON {type_name(value)}, not text")
    text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RowRejected(
            "invalid_text",
            f"{what} has a byte that is not UTF-8, or half a surrogate pair, at character "
            f"{error.start + 1}",
        ) from error
    return text


def as_json(value: Any) -> Any:
    """A record's value in JSON's own types. Bytes are left out."""
    if isinstance(value, dict):
        return {printable(str(key)): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, Number):
        if value.lstrip("-").isdigit():
            return int(value) if len(value) < 40 else str(value)
        value = float(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int):
        return value
    return None if isinstance(value, bytes | RowRejected) else printable(str(value))
