"""Held-out rows whose question pictures are also question pictures in `train`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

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


def find_leaks(
    store: Store, rows_files: Iterable[FileRef], splits: Mapping[str, str]
) -> list[Leak]:
    """Compares decoded pixels, across configs, so saving a picture anew does not hide it.

    `rows_files` are the partitions' `rows` files, and `splits` maps a sample id to its split.
    """
    in_train: dict[str, str] = {}
    held_out: dict[str, dict[str, str]] = {}
    for file in rows_files:
        for sample_id, image, pixels in _question_pictures(store, file):
            split = splits.get(sample_id)
            if split == "train":
                in_train.setdefault(pixels, sample_id)
            elif split:
                held_out.setdefault(sample_id, {})[image] = pixels
    leaks = []
    for sample_id, pictures in held_out.items():
        if seen := [image for image, pixels in pictures.items() if pixels in in_train]:
            twin, whole = in_train[pictures[seen[0]]], len(seen) == len(pictures)
            leaks.append(Leak(sample_id, splits[sample_id], seen[0], twin, whole))
    return leaks


def _question_pictures(store: Store, file: FileRef) -> Iterable[tuple[str, str, str]]:
    leaves = [f"images.list.element.{name}" for name in ("key", "pixels_sha256")]
    rows = read_table(store, file, ["sample_id", *leaves])
    cells = rows["images"].combine_chunks()
    images = cells.flatten()
    shown = images.field("pixels_sha256").is_valid()
    owners = rows["sample_id"].take(pc.list_parent_indices(cells))
    columns = (owners, images.field("key"), images.field("pixels_sha256"))
    return zip(*(column.filter(shown).to_pylist() for column in columns), strict=True)
