"""One partition of a release, mapped into memory."""

import mmap
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from mm_assets.encoders.forward.keys import ENCODER
from mm_assets.encoders.interface import RECIPE
from mm_assets.reader.batches import OUTPUTS, PIECES, as_features
from mm_assets.store.contract import Contract
from mm_assets.store.description import Description
from mm_assets.store.formats.packs import PackKind, tensor_name
from mm_assets.store.formats.tensors import HEADER_BYTES, RowType, map_file, tensors_in
from mm_assets.store.formats.tokens import Tokens, position_counts
from mm_assets.store.records import Damaged, FileRef
from mm_assets.store.releases import Partition
from mm_assets.store.store import Store


class _MappedPack:
    def __init__(self, store: Store, file: FileRef, kind: PackKind) -> None:
        self._name, self._kind = file.name, kind
        self._memory = map_file(store.files.fetch(file))
        tensors = tensors_in(self._memory)
        self._rows, self._offsets = tensors[tensor_name(kind.output)], tensors["offsets"]
        self._keys, self._checksums = tensors["keys"], tensors["checksums"]
        if (self._rows.dtype, self._rows.shape[1:]) != (kind.row_type.numpy, kind.row_type.shape):
            raise Damaged(file.name, "holds another type or shape than its release says")

    def check(self, entries: list[int]) -> None:
        for entry in entries:
            rows = self._rows[self._offsets.item(entry) : self._offsets.item(entry + 1)]
            found = self._kind.checksum(self._keys[entry].tobytes(), rows.data)
            if found != self._checksums.item(entry):
                raise Damaged(self._name, f"does not match its checksum in entry {entry}")

    def pieces(self, entries: list[int]) -> list[np.ndarray]:
        """It asks the disk for them, so that those of a whole batch are read side by side."""
        found, size = [], self._rows.strides[0]
        for entry in entries:
            first = self._offsets.item(entry)
            found.append(piece := self._rows[first : self._offsets.item(entry + 1)])
            page, within = divmod(HEADER_BYTES + first * size, mmap.PAGESIZE)  # Rows come first.
            if len(piece):
                self._memory.madvise(
                    mmap.MADV_WILLNEED, page * mmap.PAGESIZE, within + piece.nbytes
                )
        return found or [self._rows[:0]]

    def join(self, entries: list[int]) -> np.ndarray:
        return np.concatenate(self.pieces(entries))


class MappedPartition:
    def __init__(
        self,
        store: Store,
        partition: Partition,
        description: Description,
        contracts: Mapping[str, Contract],
    ) -> None:
        self._partition = partition
        self._outputs = contracts["encoder"].identity["outputs"]
        self._recipe = contracts["encoder"].details.get("recipe")
        tokenizer = contracts["tokenizer"].identity
        self._tokens = Tokens(store.files.fetch(partition.files["tokens"]), tokenizer)
        self._encoder = contracts["encoder"].model_dump_json()
        self.has_token_checksums = self._tokens.has_checksums
        packs: dict[str, dict[str, _MappedPack]] = {"images": {}, "samples": {}}
        for features in description.feature_sets.values():
            contract = contracts[features.contract].fingerprint
            for name, (dtype, shape) in features.outputs.items():
                kind = PackKind(contract, name, RowType(dtype, tuple(shape)))
                packs[features.table][name] = _MappedPack(store, partition.files[name], kind)
        self._by_image, self._by_sample = packs["images"], packs["samples"]
        self._codes = self._by_image.pop("codes")
        self._pad, codes = tokenizer["special_tokens"]["image_pad"], self._outputs["codes"]
        self._of_every_view = {
            "visual_codes_shape": (None, *codes["shape"]),
            "visual_codes_dtype": codes["dtype"],
            "position_extras": tuple(self._by_image),
            OUTPUTS: self._outputs,
            ENCODER: self._encoder,
            **({RECIPE: self._recipe} if self._recipe else {}),
        }

    def check_tokens(self, index: int, sample_id: str) -> None:
        if not self._tokens.holds(index, sample_id):
            name = self._partition.files["tokens"].name
            raise Damaged(name, f"does not match its checksum in sample {sample_id}")

    def check_features(self, index: int) -> None:
        entries = self._tokens.image_entries[self._tokens.spans(index)[1]].tolist()
        for pack in (self._codes, *self._by_image.values()):
            pack.check(entries)
        for pack in self._by_sample.values():
            pack.check([index])

    def view(self, index: int, sample_id: str) -> dict[str, Any]:
        """Only what `collate` needs, as arrays in the map. Not for `cut = "tower"`."""
        tokens = self._tokens
        among_tokens, among_images = tokens.spans(index)
        ids, generated = tokens.input_ids[among_tokens], tokens.generated_mask[among_tokens]
        entries = tokens.image_entries[among_images].tolist()
        pieces = {"codes": self._codes.pieces(entries)}
        flat, roles, counts, start = generated[ids == self._pad], [], [], 0
        for count in map(len, pieces["codes"] if entries else ()):
            roles.append("generated_state" if flat[start] else "observation")
            counts += [count] if flat[start] else []
            start += count
        for name, pack in self._by_image.items():
            pieces[name] = pack.pieces(entries)
        for name, pack in self._by_sample.items():
            pieces[name] = pack.pieces([index])
        view = self._of_every_view | {
            "sample_id": sample_id,
            "input_ids": ids,
            "labels": tokens.labels[among_tokens],
            "generated_sequence_mask": generated,
            "generated_flat_mask": flat,
            "generated_image_token_counts": np.array(counts, np.int64),
            "image_grid_thw": tokens.image_grid_thw[among_images],
            "image_roles": roles,
            PIECES: pieces,
        }
        if len((other := tokens.rejected(index))[0]):
            view["rejected_input_ids"], view["rejected_labels"] = other
        return view

    def item(self, index: int) -> dict[str, Any]:
        """Everything but the split. Tensors are copies, so they outlive the map."""
        tokens = self._tokens
        item = tokens.record(index)
        among_tokens, among_images = tokens.spans(index)
        generated = tokens.generated_mask[among_tokens]
        pads = np.zeros(len(generated), np.bool_)
        for start, stop in (span for spans in item["image_spans"] for span in spans):
            pads[start:stop] = True
        counts = zip(position_counts(item), item["image_roles"], strict=True)
        entries = tokens.image_entries[among_images].tolist()
        codes = self._codes.join(entries)
        extras = {
            name: self._feature(name, pack.join(entries)) for name, pack in self._by_image.items()
        }
        for name, pack in self._by_sample.items():
            extras[name] = torch.from_numpy(pack.join([index]))
        arrays = {
            "input_ids": tokens.input_ids[among_tokens].astype(np.int64),
            "labels": tokens.labels[among_tokens].astype(np.int64),
            "image_grid_thw": tokens.image_grid_thw[among_images].copy(),
            "image_pad_mask": pads,
            "generated_sequence_mask": generated.copy(),
            "generated_flat_mask": generated[pads],
            "generated_image_token_counts": np.array(
                [count for count, role in counts if role == "generated_state"], np.int64
            ),
            "visual_codes_packed": codes.view(np.uint8),
        }
        if item["rejected_messages"]:
            other = (array.astype(np.int64) for array in tokens.rejected(index))
            arrays.update(zip(("rejected_input_ids", "rejected_labels"), other, strict=True))
        for name, array in arrays.items():
            item[name] = torch.from_numpy(array)
        item["visual_codes_shape"] = (len(codes), *self._outputs["codes"]["shape"])
        item["visual_codes_dtype"] = self._outputs["codes"]["dtype"]
        item["extras"], item["position_extras"] = extras, tuple(self._by_image)
        item[ENCODER] = self._encoder
        if self._recipe:
            item[RECIPE] = self._recipe
        item["config"], item["dataset"] = self._partition.config, self._partition.dataset
        item["source"] = {"shard": self._partition.shard, "row": item.pop("row")}
        item["prefix_length"], item["trajectory"] = item["reply_spans"][0][0], _trajectory(item)
        item["taught_messages"] = [message.pop("taught") for message in item["messages"]]
        for message in item["rejected_messages"]:
            del message["taught"]
        del item["reply_apart"]
        return item

    def _feature(self, name: str, rows: np.ndarray) -> torch.Tensor:
        return as_features(torch.from_numpy(rows.view(np.uint8)), **self._outputs[name])


def _trajectory(item: Mapping[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """The parts of all the user's turns, and of all the assistant's."""
    images, roles = item["preprocessing"]["images"], item["image_roles"]
    trajectory: dict[str, list[dict[str, Any]]] = {"user": [], "assistant": []}
    for message in item["messages"]:
        for part in message["content"] if message["role"] in trajectory else ():
            index = part.get("index")
            more = {} if index is None else {"key": images[index]["key"], "role": roles[index]}
            trajectory[message["role"]].append({**part, **more})
    return trajectory
