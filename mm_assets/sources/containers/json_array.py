"""A JSON array of objects, of any size.

ijson checks the stream and says when an element has ended. The element's text then goes to the
decoder of JSON Lines, since ijson tells no positions, refuses NaN and respells numbers.
"""

import re
from collections.abc import Collection, Iterator, Sequence

import ijson

from mm_assets.sources.containers.base import (
    DECODER,
    LONGEST_ROW,
    ROWS_PER_MARK,
    Broken,
    Mark,
    Record,
    broken,
    type_name,
)
from mm_assets.sources.containers.json_lines import JsonLines

_CHUNK = 2**15
_BEFORE_ELEMENT = re.compile(r"\s*[\[,]\s*")
_CONTROLS_TO_SPACES = bytes.maketrans(bytes(range(32)), b" " * 32)


class JsonArray(JsonLines):
    shape = "JSON is a list of objects, or one whole object on each line, in UTF-8."

    def records(
        self, wanted: Sequence[int] | None, mark: Mark | None, skipped: Collection[str]
    ) -> Iterator[Record]:
        # `datasets` and others write JSON Lines under the name .json.
        if not self.text.read(_CHUNK).lstrip().startswith("["):
            yield from super().records(wanted, mark, skipped)
            return
        number, position, offset = mark or (0, 0, 0)
        here: Mark | None = [number, position, offset]
        try:
            for value, *end in self._elements(position, offset, resumed=number > 0):
                if isinstance(value, dict):
                    yield Record(number, value, mark=here, place=f"row {number}")
                else:
                    cause = f"is a JSON {type_name(value)}, not an object"
                    yield broken(number, f"row {number}", cause, here)
                number += 1
                here = None if number % ROWS_PER_MARK else [number, *end]
        except (ijson.JSONError, ValueError, RecursionError) as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise Broken(
                f"stops being a JSON array at row {number} ({cause}). Mend it, or copy it again."
            ) from error

    def _elements(self, position: int, offset: int, resumed: bool) -> Iterator[tuple]:
        """Each element, and where it ends: a position of the text, and characters from there."""
        ended = ijson.sendable_list()
        parser = ijson.items_coro(ended, "item")
        if resumed:
            parser.send(b"[{}")
            ended.clear()
        self.text.seek(position)
        self.text.read(offset)
        pending: list[str] = []
        while True:
            position, chunk = self.text.tell(), self._chunk()
            failure = None
            try:
                parser.send(_tamed(chunk)) if chunk else parser.close()
            except ijson.JSONError as error:
                failure = error
            pending.append(chunk)
            if ended:
                text, end = "".join(pending), 0
                for _ in ended:
                    gap = _BEFORE_ELEMENT.match(text, end)
                    value, end = DECODER.raw_decode(text, gap.end() if gap else end)
                    yield value, position, end - (len(text) - len(chunk))
                ended.clear()
                pending = [text[end:]]
            if failure:
                raise failure
            if not chunk:
                return
            if len(pending) * _CHUNK > LONGEST_ROW:
                raise ValueError(f"it has over {LONGEST_ROW:,} characters")

    def _chunk(self) -> str:
        """It never ends within a word or an escape that `_tamed` looks for."""
        chunk = self.text.read(_CHUNK)
        for _ in "Infinity":
            if chunk[-1:] in "NaInfit\\":
                chunk += self.text.read(1)
        return chunk


def _tamed(chunk: str) -> bytes:
    """The same structure, without what Python writes and ijson refuses."""
    data = chunk.encode("ascii", "replace").translate(_CONTROLS_TO_SPACES)
    return data.replace(b"NaN", b"0").replace(b"Infinity", b"0").replace(b"\\u", b"\\n")
