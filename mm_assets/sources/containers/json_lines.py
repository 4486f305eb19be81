"""JSON Lines: an object a line."""

import json
from collections.abc import Collection, Iterator, Sequence

from mm_assets.sources.containers.base import (
    DECODER,
    LONGEST_ROW,
    ROWS_PER_MARK,
    Mark,
    Record,
    TextContainer,
    between,
    broken,
    type_name,
)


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
            line = rest = self.text.readline(LONGEST_ROW)
            if not line:
                return
            while len(rest) == LONGEST_ROW and not rest.endswith("\n"):
                rest = self.text.readline(LONGEST_ROW)
            line_number += 1
            if len(line) == LONGEST_ROW:
                cause = f"has over {LONGEST_ROW:,} characters"
                yield broken(number, f"line {line_number}", cause, here)
            # Joining files leaves a byte-order mark at the start of a later line too.
            elif not (line := line.lstrip("\ufeff").strip()):
                continue
            elif wanted is None or between(wanted, number, number + 1):
                yield parse_object(number, f"line {line_number}", line, here)
            number += 1


def parse_object(number: int, place: str, text: str, mark: Mark | None) -> Record:
    try:
        text.encode()
        fields = DECODER.decode(text)
    except UnicodeEncodeError as error:
        cause = f"is not UTF-8 at column {error.start + 1}"
    except json.JSONDecodeError as error:
        cause = f"is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    except RecursionError:
        cause = "is nested too deeply"
    else:
        if isinstance(fields, dict):
            return Record(number, fields, mark=mark, place=place)
        cause = f"is a JSON {type_name(fields)}, not an object"
    return broken(number, place, cause, mark)
