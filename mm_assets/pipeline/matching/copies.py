"""Which of a store's samples share a picture, or have copies of one another's prompts.

Samples are numbered through all partitions, in order.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.io.digests import digest_json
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
from mm_assets.sources.layouts.zebra import Zebra
from mm_assets.store.formats.digests import WHOLE, joined
from mm_assets.store.formats.tables import read_table
from mm_assets.store.store import Store


def picture_uses(
    store: Store, partitions: Sequence[PartitionState]
) -> tuple[np.ndarray, np.ndarray]:
    """A sample for each use of a picture, and the `images_prompt_id` of that picture alone.

    The usual sample is passed over: its one picture is in its first turn, so that id is its own.
    """
    owners, pictures, start = [], bytearray(), 0
    columns = ["row", "prompt_id", "images_prompt_id", "feature_keys", "generated_images"]
    for partition in partitions:
        samples = read_table(store, partition.file("samples"), columns)
        shown = pc.subtract(pc.list_value_length(samples["feature_keys"]), samples[columns[4]])
        in_first_turn = pc.not_equal(samples[columns[1]], samples[columns[2]]).cast(pa.int64())
        if len(rows := samples["row"].filter(pc.greater(shown, in_first_turn))):
            uses = prompt_pictures(store, partition.file("rows"), rows)[0]
            owners.append(start + np.searchsorted(samples["row"], uses["row"]))
            for digest in uses["sha256"].to_pylist():
                pictures += hashlib.sha256(b"\0\0" + bytes.fromhex(digest)).digest()
        start += samples.num_rows
    return joined(owners, np.uint32), np.frombuffer(pictures, WHOLE)


class CopySearch:
    def __init__(self, inputs: Inputs, partitions: Sequence[PartitionState]) -> None:
        self._inputs, self._partitions = inputs, partitions

    def __call__(self, wanted: np.ndarray) -> np.ndarray:
        """Pairs of samples, (2, pairs), that connect the `wanted` ones with all their copies."""
        memo, query, pairs = self._inputs.store.files.memo, _Query(self._inputs), []
        for partition, start, rows in self._with_rows():
            own = wanted[slice(*wanted.searchsorted([start, start + len(rows)]))]
            query.add(partition, rows[own - start], own)
        asked = digest_json([list(query.pictures), query.questions])
        sought = np.array([*query.pictures.values(), *query.askers], np.int64)
        for partition, start, rows in self._with_rows():
            key = ["copies", asked, partition.file("rows").sha256, partition.file("samples").sha256]
            found = memo.remember(key, partial(query.find, partition, rows))
            numbers, copies = np.array(found, np.int64).reshape(-1, 2).T
            pairs.append(np.stack([sought[numbers], start + rows.searchsorted(copies)]))
        return np.concatenate(pairs, axis=1)

    def _with_rows(self) -> Iterator[tuple[PartitionState, int, np.ndarray]]:
        """Each with the number of its first sample, and its samples' rows."""
        start = 0
        for partition in self._partitions:
            rows = read_table(self._inputs.store, partition.file("samples"), ["row"])[0].to_numpy()
            yield partition, start, rows
            start += len(rows)


class _Query:
    """The pictures of some samples' prompts, and the questions of those that have none."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._homes: list[tuple[PartitionState, pa.Table]] = []
        self.pictures: dict[str, int] = {}
        """A sample that shows each, by the digest of its pixels."""
        self.questions: list[list[str]] = []
        self.askers: list[int] = []

    def add(self, partition: PartitionState, rows: np.ndarray, samples: np.ndarray) -> None:
        if not len(rows):
            return
        store, file = self._inputs.store, partition.file("rows")
        pictures, bare = prompt_pictures(store, file, pa.array(rows))
        self._homes.append((partition, pictures))
        owners = samples[rows.searchsorted(pictures["row"])].tolist()
        self.pictures.update(zip(pictures["pixels"].to_pylist(), owners, strict=True))
        # Zebra-CoT's contract places a question with no picture by its group alone.
        if len(bare) and partition.facts.layout != Zebra.name:
            self.questions += questions_in(store, file, bare).values()
            self.askers += samples[rows.searchsorted(bare)].tolist()

    def find(self, partition: PartitionState, rows: np.ndarray) -> list[list[int]]:
        """Pairs of a place among the pictures and then the questions, and a row that repeats it."""
        store, file = self._inputs.store, partition.file("rows")
        pictures, bare = prompt_pictures(store, file, pa.array(rows))
        found: list[list[int]] = []
        if self.pictures and pictures.num_rows:
            read = partial(thumbnails_in, self._inputs, partition, pictures)
            places, copies = {one: n for n, one in enumerate(self.pictures)}, defaultdict(list)
            for pixels, copy in self._pictures.links(sketches_in(pictures), read):
                copies[pixels].append(places[copy])
            for use in pictures.select(["pixels", "row"]).to_pylist() if copies else ():
                found += ([place, use["row"]] for place in copies.get(use["pixels"], ()))
        if self._questions and len(bare):
            asked = questions_in(store, file, bare)
            for row, same in zip(asked, self._questions.find(list(asked.values())), strict=True):
                found += ([len(self.pictures) + number, row] for number in same)
        return found

    @cached_property
    def _pictures(self) -> PictureIndex:
        sketches = {k: v for _, pictures in self._homes for k, v in sketches_in(pictures).items()}
        return PictureIndex(sketches, partial(thumbnails_among, self._inputs, self._homes))

    @cached_property
    def _questions(self) -> QuestionIndex:
        return QuestionIndex((turns, ()) for turns in self.questions)
