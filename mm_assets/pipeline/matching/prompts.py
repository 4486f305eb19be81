"""The prompts of some of a store's rows, whose copies are looked for in whole partitions."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from mm_assets.io.digests import digest_json
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.matching.pictures import PictureIndex, Sketches, Thumbnails
from mm_assets.pipeline.matching.questions import QuestionIndex
from mm_assets.pipeline.matching.stored import (
    prompt_pictures,
    questions_in,
    sketches_in,
    thumbnails_in,
)

Comparison = Callable[[PictureIndex, Sketches, Thumbnails], Mapping[str, Sequence[str]]]
"""One of `PictureIndex`'s searches."""


@dataclass(frozen=True)
class Prompt:
    turns: list[str]
    """The user's."""
    pictures: dict[str, str]
    """The digest of the pixels under each key."""


class Prompts:
    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._homes: list[tuple[PartitionState, pa.Table]] = []
        self.rows: list[Prompt] = []

    def add(
        self, partition: PartitionState, rows: np.ndarray, *, with_pictures: bool, without: bool
    ) -> None:
        """The flags say whose questions are sought: of rows with pictures, and of rows without."""
        if not len(rows):
            return
        store, file = self._inputs.store, partition.file("rows")
        pictures = prompt_pictures(store, file, pa.array(rows))[0]
        self._homes.append((partition, pictures))
        shown: dict[int, dict[str, str]] = {row: {} for row in rows.tolist()}
        for picture in pictures.select(["row", "key", "pixels"]).to_pylist():
            shown[picture["row"]][picture["key"]] = picture["pixels"]
        sought = [row for row, own in shown.items() if (with_pictures if own else without)]
        asked = questions_in(store, file, sought) if sought else {}
        self.rows += (Prompt(asked.get(row, []), shown[row]) for row in rows.tolist())

    @cached_property
    def digest(self) -> str:
        return digest_json([[row.turns, row.pictures] for row in self.rows])

    def copies_in(
        self, partition: PartitionState, rows: np.ndarray, compare: Comparison
    ) -> tuple[dict[str, list[tuple[int, str]]], dict[int, list[int]]]:
        """Which of these rows repeat each picture, by its pixels, and each question, by its number.

        A picture's copy is a row and a key. Only rows with no picture are compared by question.
        """
        store, file = self._inputs.store, partition.file("rows")
        pictures, bare = prompt_pictures(store, file, pa.array(rows))
        shown, askers = defaultdict(list), defaultdict(list)
        read = partial(thumbnails_in, self._inputs, partition, pictures)
        copies = compare(self._pictures, sketches_in(pictures), read)
        for use in pictures.select(["row", "key", "pixels"]).to_pylist() if copies else ():
            for pixels in copies.get(use["pixels"], ()):
                shown[pixels].append((use["row"], use["key"]))
        asked = questions_in(store, file, bare) if len(bare) and self._questions else {}
        for row, same in zip(asked, self._questions.find(list(asked.values())), strict=True):
            for number in same:
                askers[number].append(row)
        return shown, askers

    @cached_property
    def _pictures(self) -> PictureIndex:
        sketches = {k: v for _, pictures in self._homes for k, v in sketches_in(pictures).items()}
        return PictureIndex(sketches, self._thumbnails)

    @cached_property
    def _questions(self) -> QuestionIndex:
        return QuestionIndex((row.turns, list(row.pictures.values())) for row in self.rows)

    def _thumbnails(self, pixels: Collection[str]) -> dict[str, np.ndarray]:
        found: dict[str, np.ndarray] = {}
        for partition, pictures in self._homes:
            found |= thumbnails_in(self._inputs, partition, pictures, set(pixels) - found.keys())
        return found
