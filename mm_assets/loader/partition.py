"""One shard's part of a release, mapped into memory."""

import math
from typing import Any

import numpy as np
import torch

from mm_assets.store.contract import Contract
from mm_assets.store.packs import tensor_name
from mm_assets.store.releases import Partition
from mm_assets.store.store import Store
from mm_assets.store.tensors import map_tensors
from mm_assets.store.tokens import Tokens


class _MappedPack:
    def __init__(self, store: Store, partition: Partition, output: str) -> None:
        tensors = map_tensors(store.files.fetch(partition.files[output]))
        self._rows, self._offsets = tensors[tensor_name(output)], tensors["offsets"]

    def views(self, entries: list[int]) -> list[np.ndarray]:
        offset = self._offsets.item
        return [self._rows[offset(entry) : offset(entry + 1)] for entry in entries]

    def join(self, entries: list[int]) -> np.ndarray:
        return np.concatenate(self.views(entries))


class MappedPartition:
    def __init__(self, store: Store, partition: Partition, contracts: dict[str, Contract]) -> None:
        self._partition = partition
        self._outputs = contracts["encoder"].identity["outputs"]
        self._pad_id = contracts["tokenizer"].identity["special_tokens"]["image_pad"]
        self._merged = contracts["tokenizer"].identity["merge_size"] ** 2
        self._tokens = Tokens(store.files.fetch(partition.files["tokens"]))
        self._by_image = {name: _MappedPack(store, partition, name) for name in self._outputs}
        self._codes = self._by_image.pop("codes")
        self._by_sample = {
            name: _MappedPack(store, partition, name)
            for name in partition.files
            if name.startswith("teacher_")
        }

    def arrays(self, index: int, generated_images: int) -> dict[str, Any]:
        """What a collator needs of an item, as NumPy arrays. Some are read-only views.

        The codes are one view an image, so that a batch copies them only once.
        """
        tokens = self._tokens
        among_tokens, among_images = tokens.spans(index)
        input_ids = tokens.input_ids[among_tokens]
        pads, generated = input_ids == self._pad_id, tokens.generated_mask[among_tokens]
        grids = tokens.image_grid_thw[among_images]
        observed = len(grids) - generated_images
        counts = [math.prod(grid) // self._merged for grid in grids.tolist()[observed:]]
        entries = tokens.image_entries[among_images].tolist()
        codes = self._codes.views(entries)
        extras = {
            name: self._feature(name, pack.join(entries)) for name, pack in self._by_image.items()
        }
        for name, pack in self._by_sample.items():
            extras[name] = torch.from_numpy(pack.join([index]))
        return {
            "input_ids": input_ids,
            "labels": tokens.labels[among_tokens],
            "image_grid_thw": grids,
            "image_roles": ["observation"] * observed + ["generated_state"] * generated_images,
            "image_pad_mask": pads,
            "generated_sequence_mask": generated,
            "generated_flat_mask": generated[pads],
            "generated_image_token_counts": np.array(counts, np.int64),
            "visual_codes_packed": codes,
            "visual_codes_shape": (sum(map(len, codes)), *self._outputs["codes"]["shape"]),
            "visual_codes_dtype": self._outputs["codes"]["dtype"],
            "extras": extras,
            "position_extras": tuple(self._by_image),
        }

    def item(self, index: int) -> dict[str, Any]:
        """Everything but the split. Tensors are copies, so they outlive the map."""
        item = self._tokens.record(index)
        arrays = self.arrays(index, item["image_roles"].count("generated_state"))
        arrays["visual_codes_packed"] = np.concatenate(arrays["visual_codes_packed"]).view(np.uint8)
        for name, value in arrays.items():
            item[name] = _own_tensor(value) if isinstance(value, np.ndarray) else value
        item["config"] = self._partition.config
        item["source"] = {"shard": self._partition.shard, "row": item.pop("row")}
        return item

    def _feature(self, name: str, rows: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(rows).view(getattr(torch, self._outputs[name]["dtype"]))


def _own_tensor(array: np.ndarray) -> torch.Tensor:
    dtype = np.int64 if array.dtype == np.int32 else array.dtype
    return torch.from_numpy(array.astype(dtype, copy=not array.flags.writeable))
