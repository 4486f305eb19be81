"""A partition's tokens file: every sample's ids, labels, grids and JSON record, end to end."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import from_json

from mm_assets.store.formats.tensors import RowType, TensorWriter, map_tensors

# Ids and labels are equally long, so the 64-bit tensors after them are aligned.
_TENSORS = {
    "input_ids": RowType("I32"),
    "labels": RowType("I32"),
    # Where each sample starts among the tokens, the images and the bytes of `records`.
    "starts": RowType("I64", (3,)),
    "image_grid_thw": RowType("I64", (3,)),
    # Each image's entry in the partition's packs.
    "image_entries": RowType("I64"),
    "generated_mask": RowType("BOOL"),
    "records": RowType("U8"),
}


class TokensWriter(TensorWriter):
    def __init__(self, path: Path) -> None:
        super().__init__(path, _TENSORS, {})
        self._ends = np.zeros(3, np.int64)
        self._image_keys: list[str] = []

    def add(
        self,
        input_ids: np.ndarray,
        labels: np.ndarray,
        generated_mask: np.ndarray,
        grids: Sequence[Sequence[int]],
        image_keys: Sequence[str],
        record: Mapping[str, Any],
    ) -> None:
        text = json.dumps(record, ensure_ascii=False, separators=(",", ":")).encode()
        self.append("starts", self._ends)
        self.append("input_ids", input_ids)
        self.append("labels", labels)
        self.append("generated_mask", generated_mask)
        self.append("image_grid_thw", grids)
        self.append("records", text)
        self._image_keys += image_keys
        self._ends += (len(input_ids), len(grids), len(text))

    def finish_with(self, distinct_image_keys: Sequence[str]) -> None:
        entries = {key: entry for entry, key in enumerate(distinct_image_keys)}
        self.append("starts", self._ends)
        self.append("image_entries", [entries[key] for key in self._image_keys])
        self.finish()


class Tokens:
    """A mapped tokens file."""

    def __init__(self, path: Path) -> None:
        tensors = map_tensors(path)
        self.input_ids = tensors["input_ids"]
        self.labels = tensors["labels"]
        self.generated_mask = tensors["generated_mask"]
        self.image_grid_thw = tensors["image_grid_thw"]
        self.image_entries = tensors["image_entries"]
        self._starts = tensors["starts"]
        self._records = tensors["records"]

    def __len__(self) -> int:
        return len(self._starts) - 1

    def spans(self, index: int) -> tuple[slice, slice]:
        """A sample's part of the per-token arrays, and of the per-image arrays."""
        first, last = self._starts[index : index + 2].tolist()
        return slice(first[0], last[0]), slice(first[1], last[1])

    def record(self, index: int) -> dict[str, Any]:
        first, last = self._starts[index : index + 2, 2].tolist()
        return from_json(self._records[first:last].tobytes(), cache_strings="keys")
