"""CSV and TSV, with a header line. An empty cell is null, as is NaN."""

import csv
import re
from collections.abc import Iterable
from itertools import chain
from typing import Any

from mm_assets.sources.containers.base import (
    DEEPEST,
    LONGEST_ROW,
    MOST_VALUES,
    BrokenRow,
    Cell,
    Fields,
    TextContainer,
    Unreadable,
    require_within_limits,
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

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
        self._lines = iter(self.next_line, "")
        header = next((line for line in self._lines if line and _may_be_header(line)), "")
        self._delimiter = delimiter = max(_DELIMITERS, key=header.count)
        # A space that starts a cell is text, unless the header has one after each separator too.
        self._spaced = 0 < header.count(f"{delimiter} ") == header.count(delimiter)
        self._names = next(csv.reader([header], delimiter=delimiter, skipinitialspace=True))

    def read_row(self, line: str) -> Fields | None:
        first, width = self.line_number, len(self._names)
        # A reader takes four bytes for each character, and a line's start may tell enough.
        if len(line) > MOST_VALUES and line.count('"') % 2 == 0:
            _require_small(self._cells([line[:TELLING_START]], strict=False))
        try:
            cells = self._cells(chain([line], self._lines), strict=True)
        except csv.Error as error:
            if self.line_number == first:
                raise BrokenRow(f"is not CSV: {error}") from None
            # The lines that it swallowed may be rows, which must not vanish.
            raise Unreadable(
                f"has a quote in line {first} that is not closed ({error}). Close or double it."
            ) from error
        if not any(map(str.strip, cells)):
            return None
        if any(cells[width:]):
            raise BrokenRow(f"has {len(cells)} cells, and the header has {width}")
        _require_small(cells)
        values = (None if cell in _NULLS else Cell(cell) for cell in cells + [""] * width)
        pairs = [pair for pair in zip(self._names, values, strict=False) if pair[0]]
        if (lines := self.line_number - first + 1) > 1 and self._are_rows(cells):
            raise BrokenRow(
                f"has a quote that joins {lines} lines, each of which looks like a row. If the "
                "quotes are text, double them and quote their cells; if not, use JSON Lines",
                Fields(pairs),
            )
        try:
            return unambiguous_fields(pairs)
        except BrokenRow as fault:
            raise BrokenRow(fault.detail, Fields(pairs)) from None

    def _cells(self, lines: Iterable[Any], *, strict: bool) -> list[str]:
        """Of the first row. A line that is None, for being too long, is a `csv.Error`."""
        spaced = self._spaced
        return next(
            csv.reader(lines, delimiter=self._delimiter, skipinitialspace=spaced, strict=strict)
        )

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
