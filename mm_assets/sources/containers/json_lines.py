"""JSON Lines: an object a line."""

import json
from collections.abc import Collection, Iterator, Sequence

from mm_assets.sources.containers.base import (
    ROWS_PER_MARK,
    Mark,
    Record,
    TextContainer,
    between,
    broken,
    too_long,
)
from mm_assets.sources.containers.json_text import parse_object


class JsonLines(TextContainer):
    shape = "JSON Lines is one whole object on each line, in UTF-8. A list must be named .json."

    def records(
        self, wanted: Sequence[int] | None, mark: Mark | None, skipped: Collection[str]
    ) -> Iterator[Record]:
        """Blank lines are not rows."""
        number, line_number, position = mark or (0, 0, 0)
        self.text.seek(position)
        while True:
            here = None if number % ROWS_PER_MARK else [number, line_number, self.text.tell()]
            if (line := self.next_line()) == "":
                return
            line_number += 1
            if line is None:
                yield too_long(number, f"line {line_number}", here)
            # Joining files leaves a byte-order mark at the start of a later line too.
            elif not (line := line.lstrip("\ufeff").strip()):
                continue
            elif wanted is None or between(wanted, number, number + 1):
                yield parse_line(number, f"line {line_number}", line, here)
            number += 1


def parse_line(number: int, place: str, text: str, mark: Mark | None) -> Record:
    try:
        if not text.isascii():
            text.encode()
        return parse_object(number, place, text, mark)
    except UnicodeEncodeError as error:
        cause = f"is not UTF-8 at column {error.start + 1}"
    except json.JSONDecodeError as error:
        cause = f"is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    return broken(number, place, cause, mark)
