"""A JSON array of objects, of any size.

The array is cut at its own commas, and each element is parsed as a line of JSON Lines is. A
streaming parser would tell no positions, refuse NaN, and build an element of any size.
"""

import json
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from mm_assets.errors import RowRejected
from mm_assets.sources.containers.base import (
    LONGEST_ROW,
    ROWS_PER_MARK,
    Broken,
    Mark,
    Record,
    too_long,
)
from mm_assets.sources.containers.json_text import JsonLines, parse_object, without_escapes

_CHUNK = 2**16
_IS_SIGN = bytes(byte in b'"[]{},' for byte in range(256))
_NO_SIGNS = bytes(byte for byte in range(256) if not _IS_SIGN[byte])
_STEPS = bytes(((byte in b"[{") - (byte in b"]}")) % 256 for byte in range(256))


class JsonArray(JsonLines):
    shape = "JSON is a list of objects, or one whole object on each line, in UTF-8."

    def records(
        self, wanted: Sequence[int] | None, mark: Mark | None, skipped: Collection[str]
    ) -> Iterator[Record]:
        # `datasets` and others write JSON Lines under the name .json.
        if not (start := self.text.read(_CHUNK)).lstrip().startswith("["):
            self.text.seek(0)
            yield from super().records(wanted, mark, skipped)
            return
        number, position, offset = mark or (0, 0, start.index("[") + 1)
        parsed = None if wanted is None else set(wanted)
        try:
            for text, *begins in self._elements(position, offset, resumed=number > 0):
                if parsed is not None and number not in parsed:
                    number += 1
                    continue
                here = None if number % ROWS_PER_MARK else [number, *begins]
                record = Record(number, mark=here, place=f"row {number}")
                try:
                    if text is None:
                        raise too_long()
                    record.fields = parse_object(text)
                except RowRejected as fault:
                    record.reject(fault)
                yield record
                number += 1
        except UnicodeError:
            raise
        except ValueError as error:
            cause = error.msg.removesuffix(" at") if type(error) is json.JSONDecodeError else error
            raise Broken(
                f"stops being a JSON array at row {number} ({cause}). Mend it, or copy it again."
            ) from error

    def _elements(
        self, position: int, offset: int, resumed: bool
    ) -> Iterator[tuple[str | None, int, int]]:
        """Each one's text, None if too long, and its start: a position, and characters from it."""
        self.text.seek(position)
        self.text.read(offset)
        cutter, begins, pending, length = _Cutter(), (position, offset), list[str](), 0
        while True:
            position = self.text.tell()
            if not (chunk := self.text.read(_CHUNK)):
                raise ValueError("the file ends before the array does")
            start = 0
            for end in cutter.cuts(chunk):
                fits = length + end - start <= LONGEST_ROW
                text = "".join([*pending, chunk[start:end]]) if fits else None
                pending, length, start = [], 0, end + 1
                if resumed or chunk[end] == "," or text is None or text.strip():
                    yield text, *begins
                if chunk[end] != ",":
                    self._require_end(chunk[end:])
                    return
                begins, resumed = (position, start), True
            if (length := length + len(chunk) - start) <= LONGEST_ROW:
                pending.append(chunk[start:])

    def _require_end(self, rest: str) -> None:
        more = iter(lambda: self.text.read(_CHUNK), "")
        if rest.rstrip() != "]" or any(map(str.strip, more)):
            raise ValueError("text follows its end")


class _Cutter:
    """Follows strings and brackets from one chunk to the next, starting inside the array."""

    def __init__(self) -> None:
        self._depth, self._in_string, self._escaping = 0, False, False

    def cuts(self, chunk: str) -> list[int]:
        """Where the array's own commas are, and any bracket that closes it."""
        data = chunk.encode("ascii", "replace")
        data = without_escapes(b"_" + data[1:] if self._escaping else data)
        self._escaping = data.endswith(b"\\")
        if not (kept := data.translate(None, _NO_SIGNS)):
            return []
        signs, steps = np.frombuffer(kept, np.uint8), np.frombuffer(kept.translate(_STEPS), np.int8)
        quoted = np.logical_xor.accumulate(signs == ord('"')) ^ self._in_string
        depths = np.cumsum(steps * ~quoted) + self._depth
        self._depth, self._in_string = int(depths[-1]), bool(quoted[-1])
        cuts = (depths < 0) | ((depths == 0) & (signs == ord(",")) & ~quoted)
        if not cuts.any():
            return []
        return np.flatnonzero(np.frombuffer(data.translate(_IS_SIGN), bool))[cuts].tolist()
