"""Held-out rows whose question pictures are also question pictures in `train`."""

from collections.abc import Sequence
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


def find_leaks(store: Store, rows_files: Sequence[FileRef], splits: pa.Table) -> list[Leak]:
    """Compares decoded pixels, across configs, so saving a picture anew does not hide it.

    `rows_files` are the partitions' `rows` files, and `splits` has `sample_id` and `split`.
    """
    shown = pa.concat_tables(_question_pictures(store, file) for file in rows_files)
    split = splits["split"].take(pc.index_in(shown["sample_id"], splits["sample_id"]))
    shown = shown.append_column("split", split)
    held_out = shown.filter(pc.field("split") != "train")
    in_train = shown.filter(pc.field("split") == "train")
    in_train = in_train.filter(pc.is_in(in_train["pixels"], held_out["pixels"]))
    twins = in_train["sample_id"].take(pc.index_in(held_out["pixels"], in_train["pixels"]))
    leaks = []
    rows = held_out.append_column("twin", twins).to_pylist()
    for sample_id, group in groupby(rows, itemgetter("sample_id")):
        pictures = list(group)
        if seen := [picture for picture in pictures if picture["twin"]]:
            first, whole = seen[0], len(seen) == len(pictures)
            leaks.append(Leak(sample_id, first["split"], first["key"], first["twin"], whole))
    return leaks


def _question_pictures(store: Store, file: FileRef) -> pa.Table:
    leaves = [f"images.list.element.{name}" for name in ("key", "pixels_sha256")]
    rows = read_table(store, file, ["sample_id", *leaves])
    cells = rows["images"].combine_chunks()
    images, owners = cells.flatten(), rows["sample_id"].take(pc.list_parent_indices(cells))
    pixels = images.field("pixels_sha256")
    table = pa.table({"sample_id": owners, "key": images.field("key"), "pixels": pixels})
    return table.filter(pixels.is_valid())
