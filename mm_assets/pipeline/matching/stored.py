"""A partition's rows, as the two indexes take them."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.matching.pictures import read_thumbnails
from mm_assets.store.formats.tables import read_table
from mm_assets.store.records import FileRef
from mm_assets.store.store import Store


def pictures_in(store: Store, rows: FileRef) -> pa.Table:
    """`row`, `key`, `sha256`, `pixels`, `sketch` and `generated`, for each use of a picture."""
    table = read_table(store, rows, ["row", "media"])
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


def prompt_pictures(store: Store, rows: FileRef, numbers: Any) -> tuple[pa.Table, np.ndarray]:
    """The pictures that these rows show and do not teach, and the rows that have none."""
    pictures = pictures_in(store, rows)
    wanted = pc.and_not(pc.is_in(pictures["row"], numbers), pictures["generated"])
    pictures = pictures.filter(wanted)
    return pictures, np.setdiff1d(numbers, pictures["row"])


def sketches_in(pictures: pa.Table) -> dict[str, str | None]:
    return dict(zip(pictures["pixels"].to_pylist(), pictures["sketch"].to_pylist(), strict=True))


def questions_in(store: Store, rows: FileRef, numbers: Iterable[int]) -> dict[int, list[str]]:
    """The user's turns of these rows."""
    table = read_table(store, rows, ["row", "conversation"])
    table = table.filter(pc.is_in(table["row"], pa.array(list(numbers), pa.int64())))
    return {row["row"]: _asked(row) for row in table.to_pylist()}


def thumbnails_in(
    inputs: Inputs, partition: PartitionState, pictures: pa.Table, pixels: Collection[str]
) -> dict[str, np.ndarray]:
    """From the source, since the store holds no picture."""
    first = pc.index_in(pa.array(list(pixels), pa.string()), pictures["pixels"]).drop_null()
    wanted: dict[int, dict[str, str]] = defaultdict(dict)
    for picture in pictures.take(first).to_pylist():
        wanted[picture["row"]][picture["key"]] = picture["pixels"]
    rows = partition.rows(inputs.source, wanted) if wanted else ()
    return read_thumbnails(rows, wanted, inputs.settings.decode, partition.shard.path)


def _asked(row: dict[str, Any]) -> list[str]:
    messages = json.loads(row["conversation"])["messages"]
    own = (message["content"] for message in messages if message["role"] == "user")
    return [" ".join(part.get("text", "") for part in parts) for parts in own]
