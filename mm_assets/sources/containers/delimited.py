"""CSV and TSV, with a header line. An empty cell is null, as is NaN."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from mm_assets.errors import RowRejected
from mm_assets.sources.containers.base import (
    DEEPEST,
    LONGEST_ROW,
    MOST_VALUES,
    ROWS_PER_MARK,
    Cell,
    Fields,
    Mark,
    Record,
    TextContainer,
    Unreadable,
    broken,
    rejected,
    require_within_limits,
    too_long,
)
from mm_assets.sources.containers.json_text import (
    TELLING_START,
    require_small_json,
    unambiguous_fields,
)

_DELIMITERS = ",\t;|"
_NULLS = ("", "NaN", "nan")
_JSON_START = re.compile(r"\s*[\[{]")


class Delimited(TextContainer):
    shape = "CSV has a header line, and quotes around any cell that holds its separator."

    def records(
        self, wanted: Sequence[int] | None, mark: Mark | None, skipped: Collection[str]
    ) -> Iterator[Record]:
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
        lines = iter(self.next_line, "")
        header_line, header = next(
            ((n, line) for n, line in enumerate(lines, 1) if line and _may_be_header(line)), (0, "")
        )
        table = _Table(header)
        number, done, position = mark or (0, header_line, self.text.tell())
        self.text.seek(position)
        while True:
            here = None if number % ROWS_PER_MARK else [number, done, self.text.tell()]
            if (line := self.next_line()) == "":
                return
            record, taken = table.read(number, done + 1, line, lines, here)
            done += taken
            if record:
                yield record
                number += 1


class _Table:
    """What the header says of every row."""

    def __init__(self, header: str) -> None:
        self._delimiter = delimiter = max(_DELIMITERS, key=header.count)
        # A space that starts a cell is text, unless the header has one after each separator too.
        self._spaced = 0 < header.count(f"{delimiter} ") == header.count(delimiter)
        self._names = next(csv.reader([header], delimiter=delimiter, skipinitialspace=True))

    def read(
        self, number: int, at: int, line: str | None, more: Iterator[str | None], mark: Mark | None
    ) -> tuple[Record | None, int]:
        """The row that starts with `line`, unless it is blank, and how many lines it takes."""
        place = f"line {at}"
        if line is None:
            return too_long(number, place, mark), 1
        try:
            # A reader takes four bytes for each character, and a line's start may tell enough.
            if len(line) > MOST_VALUES and line.count('"') % 2 == 0:
                _require_small(next(self._reader([line[:TELLING_START]], strict=False)))
        except RowRejected as fault:
            return rejected(number, place, fault, mark), 1
        reader = self._reader(chain([line], more), strict=True)
        try:
            cells = next(reader)
        except csv.Error as error:
            if reader.line_num > 1:
                # The lines that it swallowed may be rows, which must not vanish.
                raise Unreadable(
                    f"has a quote in {place} that is not closed ({error}). Close or double it."
                ) from error
            return broken(number, place, f"is not CSV: {error}", mark), 1
        taken = reader.line_num
        del reader
        blank = not any(map(str.strip, cells))
        return None if blank else self._record(number, place, cells, taken, mark), taken

    def _reader(self, lines: Iterable[Any], *, strict: bool) -> Any:
        """A line that is None, for being too long, is a `csv.Error`."""
        return csv.reader(
            lines, delimiter=self._delimiter, skipinitialspace=self._spaced, strict=strict
        )

    def _record(
        self, number: int, place: str, cells: list[str], lines: int, mark: Mark | None
    ) -> Record:
        width = len(self._names)
        if any(cells[width:]):
            cause = f"has {len(cells)} cells, and the header has {width}"
            return broken(number, place, cause, mark)
        try:
            _require_small(cells)
        except RowRejected as fault:
            return rejected(number, place, fault, mark)
        values = (None if cell in _NULLS else Cell(cell) for cell in cells + [""] * width)
        pairs = [pair for pair in zip(self._names, values, strict=False) if pair[0]]
        try:
            if lines > 1 and self._are_rows(cells):
                raise RowRejected(
                    "broken_line",
                    f"has a quote that joins {lines} lines, each of which looks like a row. If the "
                    "quotes are text, double them and quote their cells; if not, use JSON Lines",
                )
            return Record(number, unambiguous_fields(pairs), mark=mark, place=place)
        except RowRejected as fault:
            return rejected(number, place, fault, mark, Fields(pairs))

    def _are_rows(self, cells: list[str]) -> bool:
        """Whether a row spans lines that would each be a whole row, were its quotes plain text."""
        delimiter, joining = self._delimiter, [cell for cell in cells if "\n" in cell]
        # Only a program doubles quotes, and prose has a space after its commas.
        prose = delimiter in ",;" and not self._spaced
        if any(
            '"' in c or (prose and c.count(f"{delimiter} ") == c.count(delimiter)) for c in joining
        ):
            return False
        rows = [line.split(delimiter) for line in re.findall(r"[^\n]+", delimiter.join(cells))]
        return len(rows) > 1 and all(
            len(row) == len(self._names) and sum(map(bool, row)) > 1 for row in rows
        )


def _require_small(cells: list[str]) -> None:
    require_within_limits(values=len(cells))
    if spelled := [cell for cell in cells if len(cell) > DEEPEST and _JSON_START.match(cell)]:
        require_small_json(",".join(spelled))


def _may_be_header(line: str) -> bool:
    """Several names or a single word, unlike a title or Excel's `sep=;`."""
    names = [name for cell in re.split(f"[{_DELIMITERS}]", line) if (name := cell.strip('" \n'))]
    return len(names) > 1 or any(map(str.isidentifier, names))
