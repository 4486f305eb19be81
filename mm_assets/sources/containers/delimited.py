"""CSV and TSV, with a header line. An empty cell is null, as is NaN."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from functools import partial

from mm_assets.sources.containers.base import (
    LONGEST_ROW,
    ROWS_PER_MARK,
    Cell,
    Fields,
    Mark,
    Record,
    TextContainer,
    Unreadable,
    broken,
)

_DELIMITERS = ",\t;|"
_NULLS = ("", "NaN", "nan")


class Delimited(TextContainer):
    shape = "CSV has a header line, and quotes around any cell that holds its separator."

    def records(
        self, wanted: Sequence[int] | None, mark: Mark | None, skipped: Collection[str]
    ) -> Iterator[Record]:
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
        # By `readline`, since iterating over a text file turns its `tell` off.
        lines = iter(partial(self.text.readline, LONGEST_ROW), "")
        header_line, header = next(
            ((n, line) for n, line in enumerate(lines, 1) if _may_be_header(line)), (0, "")
        )
        delimiter = max(_DELIMITERS, key=header.count)
        # A space that starts a cell is text, unless the header has one after each separator too.
        spaced = 0 < header.count(f"{delimiter} ") == header.count(delimiter)
        names = next(csv.reader([header], delimiter=delimiter, skipinitialspace=True))
        number, lines_before, position = mark or (0, header_line, self.text.tell())
        self.text.seek(position)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        while True:
            done = lines_before + reader.line_num
            here = None if number % ROWS_PER_MARK else [number, done, self.text.tell()]
            place = f"line {done + 1}"
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if lines_before + reader.line_num > done + 1:
                    # The lines that it swallowed may be rows, which must not vanish.
                    raise Unreadable(
                        f"has a quote in {place} that is not closed ({error}). Close or double it."
                    ) from error
                yield broken(number, place, f"is not CSV: {error}", here)
            else:
                if not any(map(str.strip, cells)):
                    continue
                if any(cells[len(names) :]):
                    cause = f"has {len(cells)} cells, and the header has {len(names)}"
                    yield broken(number, place, cause, here)
                else:
                    merged = ("merged_lines",) * _are_rows(cells, delimiter, len(names))
                    cells += [""] * len(names)
                    values = (None if cell in _NULLS else Cell(cell) for cell in cells)
                    pairs = [pair for pair in zip(names, values, strict=False) if pair[0]]
                    yield Record(number, Fields(pairs), mark=here, place=place, warnings=merged)
            number += 1


def _are_rows(cells: list[str], delimiter: str, width: int) -> bool:
    """Whether a row spans lines that would each be a whole row, were its quotes plain text."""
    lines = re.findall(r"[^\n]+", delimiter.join(cells))
    return len(lines) > 1 and all(0 < line.count(delimiter) == width - 1 for line in lines)


def _may_be_header(line: str) -> bool:
    """Several names or a single word, unlike a title or Excel's `sep=;`."""
    names = [name for cell in re.split(f"[{_DELIMITERS}]", line) if (name := cell.strip('" \n'))]
    return len(names) > 1 or any(map(str.isidentifier, names))
