"""CSV and TSV, with a header line. An empty cell is null."""

import csv
from collections.abc import Collection, Iterator, Sequence
from functools import partial

from mm_assets.sources.containers.base import (
    LONGEST_ROW,
    ROWS_PER_MARK,
    Fields,
    Mark,
    Record,
    TextContainer,
    Unreadable,
    broken,
)


class Delimited(TextContainer):
    def records(
        self, wanted: Sequence[int] | None, mark: Mark | None, skipped: Collection[str]
    ) -> Iterator[Record]:
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
        # By `readline`, since iterating over a text file turns its `tell` off.
        lines = iter(partial(self.text.readline, LONGEST_ROW), "")
        header_line, header = next(
            ((n, line) for n, line in enumerate(lines, 1) if line.strip(",;\t| \n")), (0, "")
        )
        delimiter = max(",\t;|", key=header.count)
        names = next(csv.reader([header], delimiter=delimiter, skipinitialspace=True))
        number, lines_before, position = mark or (0, header_line, self.text.tell())
        self.text.seek(position)
        reader = csv.reader(lines, delimiter=delimiter, strict=True)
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
                    cells += [""] * len(names)
                    pairs = [(n, cell or None) for n, cell in zip(names, cells, strict=False) if n]
                    yield Record(number, Fields(pairs), mark=here, place=place)
            number += 1
