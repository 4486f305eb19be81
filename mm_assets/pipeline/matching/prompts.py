"""The one search for copies of prompts: of evaluation rows, of drawn rows, of held-out rows."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from mm_assets.io.digests import digest_json
from mm_assets.pipeline.matching.pictures import PictureIndex, PictureUses, Sketches, Thumbnails
from mm_assets.pipeline.matching.questions import QuestionIndex
from mm_assets.threads import core_count, map_ahead, once

_READERS = 4

Part = TypeVar("Part")
Found = TypeVar("Found")

Comparison = Callable[[PictureIndex, Sketches, Thumbnails], Mapping[str, Sequence[str]]]
"""One of `PictureIndex`'s searches."""


@dataclass(frozen=True)
class ShardPrompts:
    """Of some rows of one partition."""

    rows: np.ndarray
    pictures: PictureUses
    questions: Callable[[Collection[int]], Mapping[int, list[str]]]
    """Reads the turns of those rows that it is given."""
    sharing: Callable[[np.ndarray, np.ndarray], np.ndarray] = lambda rows, hashes: rows
    """Leaves out rows whose question's sketch is known to have none of these hashes."""

    def without_pictures(self) -> np.ndarray:
        return np.setdiff1d(self.rows, self.pictures.table["row"])


@dataclass(frozen=True)
class Prompt:
    part: int
    """The number of its `ShardPrompts`."""
    row: int
    turns: list[str]
    pictures: dict[str, str]
    """The digest of the pixels under each key."""


class Prompts:
    def __init__(self, parts: Iterable[tuple[ShardPrompts, Collection[int]]]) -> None:
        """Each part comes with the rows whose questions are sought, as well as their pictures."""
        self.rows: list[Prompt] = []
        self._uses: list[PictureUses] = []

        def read(one: tuple[ShardPrompts, Collection[int]]) -> tuple[ShardPrompts, Any]:
            return one[0], one[0].questions(one[1]) if len(one[1]) else {}

        for number, (part, asked) in enumerate(map_ahead(read, parts, _READERS, _READERS)):
            rows = part.rows.tolist()
            shown: dict[int, dict[str, str]] = {row: {} for row in rows}
            for row, key, pixels in part.pictures:
                shown[row][key] = pixels
            self.rows += (Prompt(number, row, asked.get(row, []), shown[row]) for row in rows)
            self._uses.append(part.pictures)

    @cached_property
    def digest(self) -> str:
        return digest_json([[row.turns, row.pictures] for row in self.rows])

    @cached_property
    def owners(self) -> dict[str, tuple[int, str]]:
        """For each picture's pixels, the number of the first prompt that has it, and its key."""
        rows = reversed(list(enumerate(self.rows)))
        return {pixels: (n, key) for n, row in rows for key, pixels in row.pictures.items()}

    def search_each(
        self, search: Callable[[Part], Found], parts: Iterable[Part]
    ) -> Iterator[Found]:
        """`map`. Questions are sought in several parts at once, since that is mostly reading.

        With pictures, a part is searched only when its result is asked for.
        """
        if self.owners:
            return map(search, parts)
        return map_ahead(search, parts, min(_READERS, core_count()), _READERS)

    def picture_copies(
        self, others: ShardPrompts, compare: Comparison = PictureIndex.nearest
    ) -> Iterator[tuple[int, str, str]]:
        """The row and key of each copy among `others`, and the pixels here that it repeats."""
        copies = compare(self._pictures, others.pictures.sketches(), others.pictures.thumbnails)
        for row, key, pixels in others.pictures if copies else ():
            yield from ((row, key, original) for original in copies.get(pixels, ()))

    def question_copies(self, others: ShardPrompts) -> Iterator[tuple[int, int]]:
        """Each row of `others` that has no picture, and the number of a prompt that it repeats."""
        if not (self._questions and len(rows := others.without_pictures())):
            return
        if len(rows := others.sharing(rows, self._questions.sketch)):
            asked = others.questions(rows)
            for row, same in zip(asked, self._questions.find(list(asked.values())), strict=True):
                yield from ((row, number) for number in same)

    @cached_property
    def _pictures(self) -> PictureIndex:
        sketches = {pixels: one for uses in self._uses for pixels, one in uses.sketches().items()}
        return PictureIndex(sketches, self._thumbnails)

    @property
    @once
    def _questions(self) -> QuestionIndex:
        return QuestionIndex((row.turns, list(row.pictures.values())) for row in self.rows)

    def _thumbnails(self, pixels: Collection[str]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for uses in self._uses:
            found |= uses.thumbnails(set(pixels) - found.keys())
        return found
