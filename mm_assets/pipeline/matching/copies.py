"""Which of a store's samples share a picture, or have copies of one another's prompts.

Samples are numbered through all partitions, in order.
"""

import hashlib
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.matching.pictures import PictureIndex
from mm_assets.pipeline.matching.prompts import Prompts
from mm_assets.pipeline.matching.stored import prompt_pictures
from mm_assets.sources.layouts import LAYOUTS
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


def find_copies(
    inputs: Inputs, partitions: Sequence[PartitionState], wanted: np.ndarray
) -> np.ndarray:
    """Pairs of samples, (2, pairs), that connect the `wanted` ones with all their copies."""
    prompts, pairs = Prompts(inputs), []
    for partition, start, rows in _with_rows(inputs.store, partitions):
        own = wanted[slice(*wanted.searchsorted([start, start + len(rows)]))]
        layout = partition.facts.layout
        by_question = bool(layout and LAYOUTS[layout].clusters_questions)
        prompts.add(partition, rows[own - start], with_pictures=False, without=by_question)
    owners = {pixels: n for n, row in enumerate(prompts.rows) for pixels in row.pictures.values()}

    def links(partition: PartitionState, rows: np.ndarray) -> list[tuple[int, int]]:
        """Pairs of a place among `wanted`, and a row that repeats it."""
        shown, askers = prompts.copies_in(partition, rows, PictureIndex.links)
        found = [(owners[pixels], row) for pixels, uses in shown.items() for row, _ in uses]
        return found + [(number, row) for number, same in askers.items() for row in same]

    for partition, start, rows in _with_rows(inputs.store, partitions):
        files = [partition.file(name).sha256 for name in ("rows", "samples")]
        key = ["copies 2", prompts.digest, *files]
        found = inputs.store.files.memo.remember(key, partial(links, partition, rows))
        numbers, copies = np.array(found, np.int64).reshape(-1, 2).T
        pairs.append(np.stack([wanted[numbers], start + rows.searchsorted(copies)]))
    return np.concatenate(pairs, axis=1)


def _with_rows(
    store: Store, partitions: Sequence[PartitionState]
) -> Iterator[tuple[PartitionState, int, np.ndarray]]:
    """Each with the number of its first sample, and its samples' rows."""
    start = 0
    for partition in partitions:
        rows = read_table(store, partition.file("samples"), ["row"])[0].to_numpy()
        yield partition, start, rows
        start += len(rows)
