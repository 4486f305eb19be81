"""One shard's part of a release, mapped into memory."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from mm_assets.store.contract import Contract
from mm_assets.store.formats.packs import tensor_name
from mm_assets.store.formats.tensors import map_tensors
from mm_assets.store.formats.tokens import Tokens
from mm_assets.store.releases import Partition
from mm_assets.store.store import Store


class _MappedPack:
    def __init__(self, store: Store, partition: Partition, output: str) -> None:
        tensors = map_tensors(store.files.fetch(partition.files[output]))
        self._rows, self._offsets = tensors[tensor_name(output)], tensors["offsets"]

    def join(self, entries: list[int]) -> np.ndarray:
        offset = self._offsets.item
        return np.concatenate([self._rows[offset(entry) : offset(entry + 1)] for entry in entries])


class MappedPartition:
    def __init__(
        self, store: Store, partition: Partition, contracts: Mapping[str, Contract]
    ) -> None:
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

    def item(self, index: int) -> dict[str, Any]:
        """Everything but the split. Tensors are copies, so they outlive the map."""
        tokens = self._tokens
        item = tokens.record(index)
        among_tokens, among_images = tokens.spans(index)
        input_ids = tokens.input_ids[among_tokens]
        pads, generated = input_ids == self._pad_id, tokens.generated_mask[among_tokens]
        grids = tokens.image_grid_thw[among_images]
        observed = item["image_roles"].count("observation")
        counts = [math.prod(grid) // self._merged for grid in grids.tolist()[observed:]]
        entries = tokens.image_entries[among_images].tolist()
        codes = self._codes.join(entries)
        extras = {
            name: self._feature(name, pack.join(entries)) for name, pack in self._by_image.items()
        }
        for name, pack in self._by_sample.items():
            extras[name] = torch.from_numpy(pack.join([index]))
        arrays = {
            "input_ids": input_ids.astype(np.int64),
            "labels": tokens.labels[among_tokens].astype(np.int64),
            "image_grid_thw": grids.copy(),
            "image_pad_mask": pads,
            "generated_sequence_mask": generated.copy(),
            "generated_flat_mask": generated[pads],
            "generated_image_token_counts": np.array(counts, np.int64),
            "visual_codes_packed": codes.view(np.uint8),
        }
        for name, array in arrays.items():
            item[name] = torch.from_numpy(array)
        item["visual_codes_shape"] = (len(codes), *self._outputs["codes"]["shape"])
        item["visual_codes_dtype"] = self._outputs["codes"]["dtype"]
        item["extras"], item["position_extras"] = extras, tuple(self._by_image)
        item["config"] = self._partition.config
        item["source"] = {"shard": self._partition.shard, "row": item.pop("row")}
        return item

    def _feature(self, name: str, rows: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(rows).view(getattr(torch, self._outputs[name]["dtype"]))
