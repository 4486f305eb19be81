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
from mm_assets.pipeline.matching.stored import stored_prompts
from mm_assets.sources.layouts import LAYOUTS
from mm_assets.store.formats.digests import WHOLE, joined
from mm_assets.store.formats.tables import read_table
from mm_assets.store.store import Store


def picture_uses(
    inputs: Inputs, partitions: Sequence[PartitionState]
) -> tuple[np.ndarray, np.ndarray]:
    """A sample for each use of a picture, and the `images_prompt_id` of that picture alone.

    The usual sample is passed over: its one picture is in its first turn, so that id is its own.
    """
    owners, pictures, start = [], bytearray(), 0
    columns = ["row", "prompt_id", "images_prompt_id", "feature_keys", "generated_images"]
    for partition in partitions:
        if partition.receipts["validated_rows"].summary.get("text_only"):
            start += partition.receipts["tokenized_rows"].summary["accepted"]
            continue
        samples = read_table(inputs.store, partition.file("samples"), columns)
        shown = pc.subtract(pc.list_value_length(samples["feature_keys"]), samples[columns[4]])
        in_first_turn = pc.not_equal(samples[columns[1]], samples[columns[2]]).cast(pa.int64())
        if len(rows := samples["row"].filter(pc.greater(shown, in_first_turn))):
            uses = stored_prompts(inputs, partition, rows.to_numpy()).pictures.table
            owners.append(start + np.searchsorted(samples["row"], uses["row"]))
            for digest in uses["sha256"].to_pylist():
                pictures += hashlib.sha256(b"\0\0" + bytes.fromhex(digest)).digest()
        start += samples.num_rows
    return joined(owners, np.uint32), np.frombuffer(pictures, WHOLE)


def find_copies(
    inputs: Inputs, partitions: Sequence[PartitionState], wanted: np.ndarray
) -> np.ndarray:
    """Pairs of samples, (2, pairs), that connect the `wanted` ones with all their copies."""
    parts, numbered = [], list(_with_rows(inputs.store, partitions))
    for partition, start, rows in numbered:
        if len(own := wanted[slice(*wanted.searchsorted([start, start + len(rows)]))]):
            part = stored_prompts(inputs, partition, rows[own - start])
            layout = partition.facts.layout
            by_question = layout and LAYOUTS[layout].clusters_questions
            parts.append((part, part.without_pictures() if by_question else ()))
    prompts = Prompts(parts)

    def links(partition: PartitionState, rows: np.ndarray) -> list[tuple[int, int]]:
        """Pairs of a place among `wanted`, and a row that repeats it."""
        others = stored_prompts(inputs, partition, rows)
        shown = prompts.picture_copies(others, PictureIndex.links)
        found = [(prompts.owners[pixels][0], row) for row, _, pixels in shown]
        return found + [(number, row) for row, number in prompts.question_copies(others)]

    def pairs(one: tuple[PartitionState, int, np.ndarray]) -> np.ndarray:
        partition, start, rows = one
        files = [partition.file(name).sha256 for name in ("rows", "samples")]
        key = ["copies 3", prompts.digest, *files]
        found = inputs.store.files.memo.remember(key, partial(links, partition, rows))
        numbers, copies = np.array(found, np.int64).reshape(-1, 2).T
        return np.stack([wanted[numbers], start + rows.searchsorted(copies)])

    return np.concatenate(list(prompts.search_each(pairs, numbered)), axis=1)


def _with_rows(
    store: Store, partitions: Sequence[PartitionState]
) -> Iterator[tuple[PartitionState, int, np.ndarray]]:
    """Each with the number of its first sample, and its samples' rows."""
    start = 0
    for partition in partitions:
        facts = partition.facts
        if partition.receipts["tokenized_rows"].summary["accepted"] == facts.rows:
            rows = np.arange(facts.first_row, facts.first_row + facts.rows)
        else:
            rows = read_table(store, partition.file("samples"), ["row"])[0].to_numpy()
        yield partition, start, rows
        start += len(rows)
