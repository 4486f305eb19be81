"""Held-out rows whose question pictures are also question pictures in `train`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.store.formats.tables import read_table
from mm_assets.store.records import FileRef
from mm_assets.store.store import Store


@dataclass(frozen=True)
class Leak:
    sample_id: str
    split: str
    image: str
    """The column of the row's first such picture."""
    train_sample_id: str
    """The first row in `train` that shows it."""
    whole_question: bool
    """Whether `train` has every picture of the question, rather than only some."""


def find_leaks(store: Store, partitions: Sequence[tuple[FileRef, pa.Table]]) -> list[Leak]:
    """Compares decoded pixels, across configs, so saving a picture anew does not hide it.

    Each partition is its `rows` file, and a table with the `sample_id` and `split` of its samples.
    """

    def shown(where: pc.Expression) -> Iterator[pa.Table]:
        for file, samples in partitions:
            if (chosen := samples.select(["sample_id", "split"]).filter(where)).num_rows:
                pictures = _question_pictures(store, file)
                places = pc.index_in(pictures["sample_id"], chosen["sample_id"])
                split = chosen["split"].take(places)
                yield pictures.append_column("split", split).filter(places.is_valid())

    rows = [row for table in shown(pc.field("split") != "train") for row in table.to_pylist()]
    twins: dict[str, str] = {}
    wanted = pa.array({row["pixels"] for row in rows}, pa.string())
    for table in shown(pc.field("split") == "train") if rows else ():
        for row in table.filter(pc.is_in(table["pixels"], wanted)).to_pylist():
            twins.setdefault(row["pixels"], row["sample_id"])
    leaks = []
    for sample_id, group in groupby(rows, itemgetter("sample_id")):
        pictures = list(group)
        if seen := [picture for picture in pictures if picture["pixels"] in twins]:
            first, whole = seen[0], len(seen) == len(pictures)
            leaks.append(
                Leak(sample_id, first["split"], first["key"], twins[first["pixels"]], whole)
            )
    return leaks


def _question_pictures(store: Store, file: FileRef) -> pa.Table:
    leaves = [f"images.list.element.{name}" for name in ("key", "pixels_sha256")]
    rows = read_table(store, file, ["sample_id", *leaves])
    cells = rows["images"].combine_chunks()
    images, owners = cells.flatten(), rows["sample_id"].take(pc.list_parent_indices(cells))
    pixels = images.field("pixels_sha256")
    table = pa.table({"sample_id": owners, "key": images.field("key"), "pixels": pixels})
    return table.filter(pixels.is_valid())
