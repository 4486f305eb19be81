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

    def join(self, entries: list[int]) -> np.ndarray:
        offsets = self._offsets
        return np.concatenate([self._rows[offsets[e] : offsets[e + 1]] for e in entries])


class MappedPartition:
    def __init__(self, store: Store, partition: Partition, contracts: dict[str, Contract]) -> None:
        self._partition = partition
        self._outputs = contracts["encoder"].identity["outputs"]
        self._pad_id = contracts["tokenizer"].identity["special_tokens"]["image_pad"]
        self._merged = contracts["tokenizer"].identity["merge_size"] ** 2
        self.tokens = Tokens(store.files.fetch(partition.files["tokens"]))
        self._by_image = {name: _MappedPack(store, partition, name) for name in self._outputs}
        self._by_sample = {
            name: _MappedPack(store, partition, name)
            for name in partition.files
            if name.startswith("teacher_")
        }

    def item(self, index: int) -> dict[str, Any]:
        """Everything but the split. Tensors are copies, so they outlive the map."""
        tokens = self.tokens
        among_tokens, among_images = tokens.spans(index)
        item = tokens.record(index)
        input_ids = tokens.input_ids[among_tokens]
        pads, generated = input_ids == self._pad_id, tokens.generated_mask[among_tokens].copy()
        grids = tokens.image_grid_thw[among_images].copy()
        counts = [
            math.prod(grid) // self._merged
            for grid, role in zip(grids.tolist(), item["image_roles"], strict=True)
            if role == "generated_state"
        ]
        entries = tokens.image_entries[among_images].tolist()
        by_image = {name: pack.join(entries) for name, pack in self._by_image.items()}
        codes = by_image.pop("codes")
        extras = {name: self._feature(name, rows) for name, rows in by_image.items()}
        for name, pack in self._by_sample.items():
            extras[name] = torch.from_numpy(pack.join([index]))
        item.update(
            config=self._partition.config,
            source={"shard": self._partition.shard, "row": item.pop("row")},
            input_ids=torch.from_numpy(input_ids.astype(np.int64)),
            labels=torch.from_numpy(tokens.labels[among_tokens].astype(np.int64)),
            image_grid_thw=torch.from_numpy(grids),
            image_pad_mask=torch.from_numpy(pads),
            generated_sequence_mask=torch.from_numpy(generated),
            generated_flat_mask=torch.from_numpy(generated[pads]),
            generated_image_token_counts=torch.from_numpy(np.array(counts, np.int64)),
            visual_codes_packed=torch.from_numpy(codes.view(np.uint8)),
            visual_codes_shape=(len(codes), *self._outputs["codes"]["shape"]),
            visual_codes_dtype=self._outputs["codes"]["dtype"],
            extras=extras,
            position_extras=tuple(by_image),
        )
        return item

    def _feature(self, name: str, rows: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(rows).view(getattr(torch, self._outputs[name]["dtype"]))
