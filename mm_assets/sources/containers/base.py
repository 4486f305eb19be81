"""What every file format offers, and the records that it gives."""

import gzip
import io
import json
import zlib
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from mm_assets.errors import RowRejected

Mark = Sequence[int]
"""The number of a row, then whatever its container needs to start reading there."""

ROWS_PER_MARK = 16
LONGEST_ROW = 2**27
"""In characters. Parsing a row takes several times its size."""
MOST_VALUES, DEEPEST = 1_000_000, 100
GZIP_DAMAGE = (EOFError, gzip.BadGzipFile, zlib.error)


class Unreadable(Exception):
    """What is wrong with a file or a line, worded to follow its name."""


class Broken(Unreadable):
    """The file was evidently meant to hold data, so it is never skipped as a stray."""


class Number(str):
    """A number, as it was typed."""

    def __repr__(self) -> str:
        return str(self)


class Cell(str):
    """Text from a format that has no lists, and so may spell one as JSON."""


class ClassName(str):
    """The name of a `ClassLabel`, which the file holds as `number`."""

    number: int

    def __new__(cls, name: str, number: int = -1) -> Self:
        made = super().__new__(cls, name)
        made.number = number
        return made


@dataclass(slots=True)
class Record:
    """A row as its file holds it."""

    number: int
    fields: Mapping[str, Any] = field(default_factory=dict)
    """JSON's types, with `Number` and bytes. NaN is None."""
    fault: RowRejected | None = None
    """Set if the row as a whole cannot be read."""
    mark: Mark | None = None
    place: str = ""
    """Where an editor shows it, such as `line 3`."""
    members: Mapping[str, bytes] = field(default_factory=dict)
    """Files that come with the row, by name."""
    raw: Mapping[str, Any] = field(default_factory=dict)
    """Some fields as they are stored: a `ClassLabel`, `Json`, or all pictures in a tar's order."""
    names: tuple[str, ...] = field(init=False)
    """With a name that the row gives twice in it twice."""

    def __post_init__(self) -> None:
        self.names = getattr(self.fields, "names", None) or tuple(self.fields)


class Fields(dict[str, Any]):
    """Remembers a name that it was given twice."""

    __slots__ = ("names",)

    def __init__(self, pairs: Sequence[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.names = tuple(name for name, _ in pairs) if len(pairs) > len(self) else None


_TYPES = {Number: "number", str: "string", bool: "boolean", list: "array", dict: "object"}


def type_name(value: Any) -> str:
    known = (name for kind, name in _TYPES.items() if isinstance(value, kind))
    return next(known, "null" if value is None else type(value).__name__)


class Container(ABC):
    """One open file. A method raises `Unreadable` for damage that spoils more than a row."""

    shape: ClassVar[str] = "Write it again."
    """What to tell someone whose file has no row that can be read."""

    def __init__(self, file: Any) -> None:
        self.file = file

    @abstractmethod
    def records(
        self, wanted: Sequence[int] | None, mark: Mark | None, skipped: Collection[str]
    ) -> Iterator[Record]:
        """From `mark` on. It may leave out rows that are not `wanted`, and the `skipped` fields."""

    def schema(self) -> Fields | None:
        """The type of each field, where the format states it."""
        return None

    def count_if_no_paths(self, fields: Collection[str], trust_footer: bool) -> int | None:
        """The number of rows, if it is known without reading them that `fields` name no file."""
        return None


class TextContainer(Container):
    def __init__(self, file: Any) -> None:
        super().__init__(file)
        encoding = json.detect_encoding(file.peek(4)[:4])
        # A stray byte becomes a lone surrogate, which rejects its row alone.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        self.text = io.TextIOWrapper(file, encoding, errors)

    def next_line(self) -> str | None:
        """None for one that is too long. Iterating over the file would turn its `tell` off."""
        if len(line := self.text.readline(LONGEST_ROW)) < LONGEST_ROW:
            return line
        while line and not line.endswith("\n"):
            line = self.text.readline(2**20)
        return None


def require_within_limits(values: int = 0, depth: int = 0) -> None:
    if values > MOST_VALUES:
        raise RowRejected(
            "row_too_large", f"has over {MOST_VALUES:,} values; remove the large field"
        )
    if depth > DEEPEST:
        raise RowRejected("row_too_large", f"is nested over {DEEPEST} deep; remove the deep field")


def rejected(
    number: int,
    place: str,
    fault: RowRejected,
    mark: Mark | None,
    fields: Mapping[str, Any] | None = None,
) -> Record:
    """The detail of `fault` is worded to follow the place."""
    return Record(number, fields or {}, RowRejected(fault.reason, f"{place} {fault.detail}"), mark)


def too_long(number: int, place: str, mark: Mark | None) -> Record:
    fault = RowRejected("row_too_large", f"has over {LONGEST_ROW // 2**20} MiB")
    return rejected(number, place, fault, mark)


def broken(number: int, place: str, cause: str, mark: Mark | None) -> Record:
    return rejected(number, place, RowRejected("broken_line", cause), mark)


def between(numbers: Sequence[int], start: int, end: int) -> Sequence[int]:
    return numbers[bisect_left(numbers, start) : bisect_left(numbers, end)]
