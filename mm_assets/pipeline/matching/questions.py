"""An index of questions, in which those of rows with no picture are looked up.

Each row is stored with a *sketch* of its question: a few hashes, of which a row that repeats an
indexed question shares at least one with the index. So a search reads the words of few rows.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from zlib import crc32

import numpy as np

from mm_assets.conversation import Conversation
from mm_assets.threads import once

_RUN = 13
_BLOCK = (_RUN + 1) // 2
"""Of a question that is cut into blocks of so many words, any run has a whole block in it."""
_COMMON = 3
_MARKER = re.compile(r"<image_start>\[[^\[\]]*\]<image_end>|<image[ _]?\d*>")
# Signs count, or 2 + 2 would be 2 * 2. Scripts without spaces go by the character.
_UNSPACED = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+|[+*/=<>^%\u00d7\u00f7]|-(?= ?\d)")
_ASCII_WORD = re.compile(r"\w+|[+*/=<>^%]|-(?= ?\d)", re.ASCII)

Words = tuple[str, ...]


class QuestionIndex:
    def __init__(self, rows: Iterable[tuple[Sequence[str], Sequence[str]]]) -> None:
        """Each row is its user's turns, and its pictures' digests."""
        self._whole: dict[Words, list[int]] = defaultdict(list)
        alike: dict[tuple[Words, tuple[str, ...]], list[int]] = defaultdict(list)
        for number, (turns, pictures) in enumerate(rows):
            words = _words(" ".join(turns))
            alike[words, tuple(pictures)].append(number)
            # Without its later turns too, in which an evaluation row has its options.
            for asked in {words, _words(turns[0])} if turns and not pictures else ():
                if asked:
                    self._whole[asked].append(number)
        self._rows = list(alike.values())
        bags = [(Counter(words), pictures) for words, pictures in alike]
        owners: dict[int, list[int]] = {}
        for number, (words, _) in enumerate(alike):
            for run in _runs(words):
                own = owners.setdefault(run, [number])
                # A run that different questions have is a stock phrase.
                if own and own[0] != number:
                    alike_all = all(_are_variants(bags[n], bags[number]) for n in own[:_COMMON])
                    own[:] = [*own, number] if alike_all else []
        self._owners = {run: own for run, own in owners.items() if own}
        self._questions = [words for words, _ in alike]
        self._sizes = Counter(owner for own in self._owners.values() for owner in own)

    def __bool__(self) -> bool:
        return bool(self._whole or self._owners)

    @property
    @once
    def sketch(self) -> np.ndarray:
        """A row whose own sketch has none of these repeats nothing here."""
        blocks = (
            words[start : start + _BLOCK]
            for words in map(self._questions.__getitem__, self._sizes)
            for start in range(len(words) - _BLOCK + 1)
        )
        return np.unique(np.fromiter(map(_hash, chain(self._whole, blocks)), np.uint32))

    def find(self, rows: Sequence[Sequence[str]]) -> list[list[int]]:
        """For each of a partition's rows, given as its user's turns, the rows that it repeats."""
        asked = [list(map(_words, turns)) for turns in rows]
        wholes = [tuple(chain(*turns)) for turns in asked]
        shared = {words: _runs(words) & self._owners.keys() for words in set(wholes)}
        uses = Counter(run for runs in shared.values() for run in runs)
        found = []
        for turns, whole in zip(asked, wholes, strict=True):
            same = [n for words in (whole, *turns) for n in self._whole.get(words, ())]
            if not (same or shared[whole]):
                found.append(same)
                continue
            counts = Counter(owner for run in shared[whole] for owner in self._owners[run])
            rare = {n for run in shared[whole] if uses[run] < _COMMON for n in self._owners[run]}
            # A phrase that is common here is stock too, unless all of the question comes with it.
            owners = [n for n, count in counts.items() if n in rare or count == self._sizes[n]]
            found.append(
                list(dict.fromkeys(same + [n for o in sorted(owners) for n in self._rows[o]]))
            )
        return found


def sketch_of(conversation: Conversation) -> list[int]:
    """Of the user's turns. A change here, or to what a word is, changes `validated_rows`."""
    hashed: list[Words] = []
    for message in conversation.messages:
        if message.role == "user":
            hashed.append(
                _words(" ".join([p if isinstance(p, str) else "" for p in message.parts]))
            )
    if len(hashed) != 1:
        hashed.append(tuple(chain(*hashed)))
    if len(whole := hashed[-1]) >= _RUN:
        hashed += zip(*[iter(whole)] * _BLOCK, strict=False)
    return list(map(_hash, hashed))


def _hash(words: Words) -> int:
    return crc32(" ".join(words).encode(errors="replace"))


def _are_variants(*rows: tuple[Counter[str], tuple[str, ...]]) -> bool:
    """Whether one question is the other with its options shuffled, or with words added."""
    (words, pictures), (other_words, other_pictures) = rows
    return pictures == other_pictures and (words <= other_words or other_words <= words)


def _words(text: str) -> Words:
    if text.isascii() and "<" not in text:
        return tuple(_ASCII_WORD.findall(text.lower()))
    return tuple(_WORD.findall(_MARKER.sub(" ", unicodedata.normalize("NFKC", text).casefold())))


def _runs(words: Words) -> set[int]:
    return {hash(words[start : start + _RUN]) for start in range(len(words) - _RUN + 1)}
