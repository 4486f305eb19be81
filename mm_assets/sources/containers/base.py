"""What every file format offers, and the records that it gives."""

import gzip
import io
import json
import zlib
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from mm_assets.conversation import Stretch
from mm_assets.errors import RowRejected
from mm_assets.threads import lazy

Mark = Sequence[int]
"""The number of a row, then whatever its container needs to start reading there."""
Piece = tuple[Mark, int | None]
"""Where some rows start, and how many they are. None is all that follow."""

ROWS_PER_MARK = 16
LONGEST_ROW = 2**27
"""In characters. Parsing a row takes several times its size."""
MOST_VALUES, DEEPEST = 1_000_000, 100
BLANKED = "excluded"
"""The fault of a row that a purge has taken out of a shard that the store keeps."""
ERASED = b"\x89PNG\r\n\x1a\n was purged under the exclusion "
"""Starts what stands for a purged file in a stored row. A layout still takes it for a picture."""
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


class BrokenRow(RowRejected):
    """`fields` are those that can still be told, which show the file's layout."""

    def __init__(self, detail: str, fields: Mapping[str, Any] | None = None) -> None:
        super().__init__("broken_line", detail)
        self.fields = fields or {}


@dataclass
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
    members: Mapping[str, bytes | Stretch] = field(default_factory=dict)
    """Files that come with the row, by name."""
    raw: Mapping[str, Any] = field(default_factory=dict)
    """Some fields as they are stored: a `ClassLabel`, `Json`, or all pictures in a tar's order."""
    digest: str | None = None
    """Of a row in a shard that the store keeps."""

    @lazy
    def names(self) -> tuple[str, ...]:
        """With a name that the row gives twice in it twice."""
        return getattr(self.fields, "names", None) or tuple(self.fields)

    def reject(self, fault: RowRejected) -> None:
        """The detail of `fault` is worded to follow the place."""
        self.fields = getattr(fault, "fields", {})
        self.fault = RowRejected(fault.reason, f"{self.place} {fault.detail}")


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
    stays_whole: ClassVar[bool] = False
    """Whether its files were cut as partitions are, when they were written."""
    stretch: Callable[[int, int], Stretch] | None = None
    """From a start and a size in the file. None for a compressed file, which has no such places."""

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

    def pieces(self) -> Iterator[Piece]:
        """All rows, in pieces that can be read side by side. None unless that is quick to tell."""
        return iter(())

    def count_if_no_paths(self, fields: Collection[str], trust_footer: bool) -> int | None:
        """The number of rows, if it is known without reading them that `fields` name no file."""
        return None


class TextContainer(Container):
    """A format in which each row starts a line."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        encoding = json.detect_encoding(file.peek(4)[:4])
        # A stray byte becomes a lone surrogate, which rejects its row alone.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        self.text, self.line_number = io.TextIOWrapper(file, encoding, errors), 0

    @abstractmethod
    def read_row(self, line: str) -> Mapping[str, Any] | None:
        """The fields of the row that starts with `line`; None if it is blank, and so no row."""

    def skip_rows(self, count: int) -> int:
        """Passes up to `count` rows without parsing them, if the format allows. Gives how many."""
        return 0

    def records(
        self, wanted: Sequence[int] | None, mark: Mark | None, skipped: Collection[str]
    ) -> Iterator[Record]:
        number, self.line_number, position = mark or (0, self.line_number, self.text.tell())
        self.text.seek(position)
        while True:
            if wanted and (place := bisect_left(wanted, number)) < len(wanted):
                number += self.skip_rows(wanted[place] - number)
            marked = wanted is None and not number % ROWS_PER_MARK
            here = [number, self.line_number, self.text.tell()] if marked else None
            if (line := self.next_line()) == "":
                return
            record = Record(number, mark=here, place=f"line {self.line_number}")
            try:
                if line is None:
                    raise too_long()
                if (fields := self.read_row(line)) is None:
                    continue
                record.fields = fields
            except RowRejected as fault:
                record.reject(fault)
            yield record
            number += 1

    def next_line(self) -> str | None:
        """None for one that is too long. Iterating over the file would turn its `tell` off."""
        line = self.text.readline(LONGEST_ROW)
        self.line_number += bool(line)
        if len(line) < LONGEST_ROW:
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


def too_long() -> RowRejected:
    return RowRejected("row_too_large", f"has over {LONGEST_ROW // 2**20} MiB")


def between(numbers: Sequence[int], start: int, end: int) -> Sequence[int]:
    return numbers[bisect_left(numbers, start) : bisect_left(numbers, end)]
