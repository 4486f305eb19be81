"""Held-out rows whose question, or one of its pictures, is also in `train`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.errors import MMAssetsError
from mm_assets.io.digests import digest_bytes, digest_json
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.matching.pictures import PictureIndex
from mm_assets.pipeline.matching.questions import QuestionIndex
from mm_assets.pipeline.matching.stored import (
    prompt_pictures,
    questions_in,
    sketches_in,
    thumbnails_among,
    thumbnails_in,
)


@dataclass(frozen=True)
class Leak:
    sample_id: str
    split: str
    image: str | None
    """The key of the row's first such picture. None where the questions match."""
    train_sample_id: str
    """The first row in `train` that has it."""
    train_image: str | None
    whole_question: bool
    """Whether `train` has every picture of the question, rather than only some."""


@dataclass(frozen=True)
class Leaks:
    found: list[Leak]
    unconfirmed: bool
    """Whether near-copies went uncounted, since the source could not be read."""


@dataclass(frozen=True)
class _HeldOut:
    sample_id: str
    split: str
    turns: list[str]
    pictures: dict[str, str]
    """The digest of the pixels under each key."""


def find_leaks(inputs: Inputs, partitions: Sequence[tuple[PartitionState, pa.Table]]) -> Leaks:
    """Each partition comes with the `sample_id`, `row` and `split` of its listed samples."""
    finder, unconfirmed = _Finder(inputs, partitions), False
    twins: dict[str, list[str]] = {}
    askers: dict[int, str] = {}
    for partition, samples in partitions if finder.rows else ():
        train = samples.filter(pc.field("split") == "train")
        if not train.num_rows:
            continue
        key = [partition.file("rows").sha256, digest_bytes(train["row"].to_numpy().tobytes())]
        search = partial(finder.search, partition, train)
        try:
            pictures, asked = inputs.store.files.memo.remember(["leaks 2", finder.key, key], search)
        except MMAssetsError:
            (pictures, asked), unconfirmed = search(exact=True), True
        twins, askers = pictures | twins, dict(asked) | askers
    leaks = []
    for number, row in enumerate(finder.rows):
        if seen := [key for key, pixels in row.pictures.items() if pixels in twins]:
            (twin, image), whole = twins[row.pictures[seen[0]]], len(seen) == len(row.pictures)
            leaks.append(Leak(row.sample_id, row.split, seen[0], twin, image, whole))
        elif number in askers:
            leaks.append(Leak(row.sample_id, row.split, None, askers[number], None, False))
    return Leaks(leaks, unconfirmed)


class _Finder:
    def __init__(
        self, inputs: Inputs, partitions: Sequence[tuple[PartitionState, pa.Table]]
    ) -> None:
        self._inputs = inputs
        self.rows: list[_HeldOut] = []
        self._homes: list[tuple[PartitionState, pa.Table]] = []
        for partition, samples in partitions:
            if (own := samples.filter(pc.field("split") != "train")).num_rows:
                self._homes.append((partition, pictures := self._shown(partition, own)[0]))
                asked = questions_in(inputs.store, partition.file("rows"), own["row"].to_pylist())
                keys: dict[int, dict[str, str]] = defaultdict(dict)
                for picture in pictures.select(["row", "key", "pixels"]).to_pylist():
                    keys[picture["row"]][picture["key"]] = picture["pixels"]
                for one in own.to_pylist():
                    row = one["row"]
                    self.rows.append(
                        _HeldOut(one["sample_id"], one["split"], asked[row], keys[row])
                    )
        self.key = digest_json([[row.turns, row.pictures] for row in self.rows])
        self._indexes: tuple[PictureIndex, QuestionIndex] | None = None

    def search(self, partition: PartitionState, train: pa.Table, exact: bool = False) -> list[Any]:
        """For held-out pictures, and then for held-out rows, the first sample that repeats each."""
        if self._indexes is None:
            sketches = {
                k: v for _, pictures in self._homes for k, v in sketches_in(pictures).items()
            }
            questions = QuestionIndex((one.turns, list(one.pictures.values())) for one in self.rows)
            thumbnails = partial(thumbnails_among, self._inputs, self._homes)
            self._indexes = PictureIndex(sketches, thumbnails), questions
        (index, questions), (pictures, bare) = self._indexes, self._shown(partition, train)
        sketches, read = (
            sketches_in(pictures),
            partial(thumbnails_in, self._inputs, partition, pictures),
        )
        copies = index.exact(sketches) if exact else index.copies(sketches, read)
        ids = dict(zip(train["row"].to_pylist(), train["sample_id"].to_pylist(), strict=True))
        twins: dict[str, list[str]] = {}
        for picture in pictures.select(["row", "key", "pixels"]).to_pylist() if copies else ():
            for held_out in copies.get(picture["pixels"], ()):
                twins.setdefault(held_out, [ids[picture["row"]], picture["key"]])
        file, askers = partition.file("rows"), dict[int, str]()
        asked = questions_in(self._inputs.store, file, bare) if questions and len(bare) else {}
        for row, same in zip(asked, questions.find(list(asked.values())), strict=True):
            for number in same:
                askers.setdefault(number, ids[row])
        return [twins, list(askers.items())]

    def _shown(self, partition: PartitionState, samples: pa.Table) -> tuple[pa.Table, np.ndarray]:
        return prompt_pictures(self._inputs.store, partition.file("rows"), samples["row"])
