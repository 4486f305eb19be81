"""An index of questions, in which those of rows with no picture are looked up."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

_RUN = 13
_COMMON = 3
_MARKER = re.compile(r"<image_start>\[[^\[\]]*\]<image_end>|<image[ _]?\d*>")
# Signs count, or 2 + 2 would be 2 * 2. Scripts without spaces go by the character.
_UNSPACED = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+|[+*/=<>^%\u00d7\u00f7]|-(?= ?\d)")

Words = tuple[str, ...]


class QuestionIndex:
    def __init__(self, rows: Iterable[tuple[Sequence[str], Sequence[str]]]) -> None:
        """Each row is its user's turns, and its pictures' digests."""
        self._whole: dict[Words, list[int]] = defaultdict(list)
        alike: dict[tuple[Words, tuple[str, ...]], list[int]] = defaultdict(list)
        for number, (turns, pictures) in enumerate(rows):
            words = _words(" ".join(turns))
            alike[words, tuple(pictures)].append(number)
            if words and not pictures:
                self._whole[words].append(number)
        self._rows = list(alike.values())
        owners: dict[int, int] = {}
        for number, (words, _) in enumerate(alike):
            for run in _runs(words):
                # A run that several rows have is a stock phrase.
                owners[run] = -1 if run in owners else number
        self._owners = {run: owner for run, owner in owners.items() if owner >= 0}
        self._sizes = Counter(self._owners.values())

    def __bool__(self) -> bool:
        return bool(self._whole or self._owners)

    def find(self, rows: Sequence[Sequence[str]]) -> list[list[int]]:
        """For each of a partition's rows, given as its user's turns, the rows that it repeats."""
        asked = [list(map(_words, turns)) for turns in rows]
        wholes = [tuple(word for turn in turns for word in turn) for turns in asked]
        shared = {words: _runs(words) & self._owners.keys() for words in set(wholes)}
        uses = Counter(run for runs in shared.values() for run in runs)
        found = []
        for turns, whole in zip(asked, wholes, strict=True):
            same = [n for words in (whole, *turns) for n in self._whole.get(words, ())]
            counts = Counter(self._owners[run] for run in shared[whole])
            rare = {self._owners[run] for run in shared[whole] if uses[run] < _COMMON}
            # A phrase that is common here is stock too, unless all of the question comes with it.
            owners = [n for n, count in counts.items() if n in rare or count == self._sizes[n]]
            found.append(
                list(dict.fromkeys(same + [n for o in sorted(owners) for n in self._rows[o]]))
            )
        return found


def _words(text: str) -> Words:
    return tuple(_WORD.findall(_MARKER.sub(" ", unicodedata.normalize("NFKC", text).casefold())))


def _runs(words: Words) -> set[int]:
    return {hash(words[start : start + _RUN]) for start in range(len(words) - _RUN + 1)}
