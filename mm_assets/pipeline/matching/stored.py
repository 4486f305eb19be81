"""A partition's stored rows, as the search for copies takes them."""

import json
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.matching.pictures import PictureUses
from mm_assets.pipeline.matching.prompts import ShardPrompts
from mm_assets.store.formats.tables import ROWS, read_table
from mm_assets.store.records import FileRef
from mm_assets.store.store import Store


def pictures_in(store: Store, rows: FileRef) -> pa.Table:
    """`row`, `key`, `sha256`, `pixels`, `sketch` and `generated`, for each use of a picture."""
    return _pictures(read_table(store, rows, ["row", "media"]))


def _pictures(table: pa.Table) -> pa.Table:
    cells = table["media"].combine_chunks()
    images = pa.Table.from_struct_array(cells.flatten())
    return pa.table(
        {
            "row": table["row"].take(pc.list_parent_indices(cells)),
            "key": images["key"],
            "sha256": images["sha256"],
            "pixels": pc.coalesce(images["pixels_sha256"], images["sha256"]),
            "sketch": images["sketch"],
            "generated": images["generated"],
        }
    )


def stored_pictures(inputs: Inputs, partition: PartitionState) -> PictureUses:
    has_media = not partition.receipts["validated_rows"].summary.get("text_only")
    rows = partition.file("rows")
    table = pictures_in(inputs.store, rows) if has_media else _pictures(ROWS.empty_table())
    read = partial(partition.rows, inputs.source)
    return PictureUses(table, partition.shard.path, inputs.settings, read)


def stored_prompts(
    inputs: Inputs, partition: PartitionState, rows: np.ndarray, *, generated: bool = False
) -> ShardPrompts:
    """Of these rows. The pictures that a reply teaches count only with `generated`."""
    uses = stored_pictures(inputs, partition)
    wanted = pc.is_in(uses.table["row"], pa.array(rows))
    wanted = wanted if generated else pc.and_not(wanted, uses.table["generated"])
    uses, where = replace(uses, table=uses.table.filter(wanted)), partition.file("rows")
    return ShardPrompts(
        rows, uses, partial(_questions, inputs.store, where), partial(_sharing, inputs.store, where)
    )


def _sharing(store: Store, rows: FileRef, numbers: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """`hashes` are sorted. Formats 1 and 2 have no sketches."""
    table = read_table(store, rows, ["row", "question_sketch"])
    if "question_sketch" not in table.column_names:
        return numbers
    sketches = table["question_sketch"].combine_chunks()
    own = sketches.flatten().to_numpy()
    shared = hashes.take(hashes.searchsorted(own), mode="clip") == own
    return np.intersect1d(
        numbers, table["row"].take(pc.list_parent_indices(sketches).filter(shared))
    )


def _questions(store: Store, rows: FileRef, numbers: Collection[int]) -> dict[int, list[str]]:
    table = read_table(store, rows, ["row", "conversation"])
    table = table.filter(pc.is_in(table["row"], pa.array(numbers, pa.int64())))
    return {row["row"]: _asked(row) for row in table.to_pylist()}


def _asked(row: dict[str, Any]) -> list[str]:
    messages = json.loads(row["conversation"])["messages"]
    own = (message["content"] for message in messages if message["role"] == "user")
    return [" ".join(part.get("text", "") for part in parts) for parts in own]
