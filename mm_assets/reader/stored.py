"""One sample as it lies in mapped files, and the values of an item that are worked out from it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress
from typing import Any

import numpy as np
import torch

from mm_assets.reader.worker_transfer import join_bytes
from mm_assets.sources.identity import split_score
from mm_assets.sources.layouts.zebra import trace_problem_image_columns
from mm_assets.store.formats.features import GROUP
from mm_assets.store.formats.tensors import RowType
from mm_assets.store.formats.tokens import Parts, Tokens, position_counts, target_render

FEATURE_KEYS = ("visual_codes_packed", "extras")
_RECORD_KEYS = (
    *("content_id", "group_id", "split_score", "source", "metadata", "source_anomalies"),
    *("messages", "rejected_messages", "taught_messages", "tools", "trajectory", "target_render"),
    *("reply_spans", "prefix_length", "image_spans", "video_spans", "preprocessing"),
)
_FEATURE_TYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}


@dataclass(frozen=True)
class Encoding:
    """What all samples of a release have in common."""

    image_pad: int
    row_types: Mapping[str, RowType]
    """Of every output, a teacher's too."""
    outputs: Mapping[str, Mapping[str, Any]]
    """The `dtype` and `shape` of each of the encoder's outputs."""
    ragged: bool
    """Whether the rows of features are the tower's, and not one for each position."""


class StoredSample:
    def __init__(
        self,
        encoding: Encoding,
        tokens: Tokens,
        index: int,
        parts: Parts,
        shard: str,
        pieces: Mapping[str, list[memoryview]],
        check: Callable[[], None],
    ) -> None:
        """`pieces` has each output's bytes, entry by entry. `check` raises if any byte is wrong."""
        self.encoding, self.pieces = encoding, pieces
        self._tokens, self._index, self._shard, self._check = tokens, index, shard, check
        ids, generated = parts.input_ids, parts.generated_mask
        pads, grids = ids == encoding.image_pad, parts.grids
        whole = tokens.record(index) if encoding.ragged or parts.may_have_clips() else None
        self.has_clips = whole is not None and "video" in _kinds(whole)
        if whole and self.has_clips:
            for start, stop in chain(*whole["image_spans"]):  # A clip may have another pad.
                pads[start:stop] = True
            is_picture = [kind == "image" for kind in _kinds(whole)]
            grids = grids[is_picture]
        flat, start = generated[pads], 0
        row_bytes = encoding.row_types["codes"].size
        counts = [len(piece) // row_bytes for piece in pieces["codes"]]
        self._rows, self._roles, drawn = sum(counts), [], []
        for count in position_counts(whole) if whole else counts:
            if is_drawn := flat.item(start):
                drawn.append(count)
            self._roles.append("generated_state" if is_drawn else "observation")
            start += count
        if whole and self.has_clips:
            self._roles = list(compress(self._roles, is_picture))
        self.arrays = {
            "input_ids": ids,
            "labels": parts.labels,
            "image_grid_thw": grids,
            "image_pad_mask": pads,
            "generated_sequence_mask": generated,
            "generated_flat_mask": flat,
            "generated_image_token_counts": np.array(drawn, np.int64),
        }
        if len(parts.rejected_input_ids):
            self.arrays["rejected_input_ids"] = parts.rejected_input_ids
            self.arrays["rejected_labels"] = parts.rejected_labels

    def __repr__(self) -> str:
        # What C code that goes around the methods of `Sample` puts in its error.
        return "<not read yet: pass dict(item) in place of the item>"

    def values(self) -> dict[str, Any]:
        """Those that cost nothing, and itself in the place of each that `load` gives."""
        values: dict[str, Any] = dict.fromkeys((*self.arrays, *FEATURE_KEYS, *_RECORD_KEYS), self)
        values["image_roles"] = self._roles
        values["visual_codes_shape"] = (self._rows, *self.encoding.outputs["codes"]["shape"])
        return values

    def load(self) -> dict[str, Any]:
        self._check()  # A program may have kept the sample for long, and a map follows its file.
        values = _completed(self.record(), self._shard, len(self.arrays["input_ids"]))
        for name, array in self.arrays.items():
            values[name] = torch.from_numpy(array.astype(bool if array.dtype == bool else np.int64))
        return values | dict(zip(FEATURE_KEYS, join_features([self]), strict=True))

    def record(self) -> dict[str, Any]:
        return _by_kind(self._tokens.record(self._index))


def _kinds(record: Mapping[str, Any]) -> list[str]:
    return [one.get("kind", "image") for one in record["preprocessing"]["images"]]


def _by_kind(record: dict[str, Any]) -> dict[str, Any]:
    """A record lists pictures and clips together, and an item lists each kind apart."""
    kinds, preprocessing = _kinds(record), record["preprocessing"]
    record["video_spans"], preprocessing["videos"] = [], []
    if "video" not in kinds:
        return record
    media, spans = preprocessing["images"], record["image_spans"]
    for kind in ("image", "video"):
        own = [one == kind for one in kinds]
        preprocessing[f"{kind}s"] = list(compress(media, own))
        record[f"{kind}_spans"] = list(compress(spans, own))
    record["image_roles"] = list(compress(record["image_roles"], (k == "image" for k in kinds)))
    for message in (*record["messages"], *record["rejected_messages"]):
        for part in message["content"]:
            if (index := part.get("index")) is not None:
                part["index"] = kinds[:index].count(kinds[index])
    return record


def _completed(record: dict[str, Any], shard: str, length: int) -> dict[str, Any]:
    """With the values of an item that are not stored, since they follow from those that are."""
    record["split_score"] = split_score(record["group_id"])
    record["source"] = {"shard": shard, "row": record["row"]}
    record["prefix_length"] = record["reply_spans"][0][0] if record["reply_spans"] else length
    record["trajectory"], record["target_render"] = _trajectory(record), target_render(record)
    names = [image["key"] for image in record["preprocessing"]["images"]]
    misplaced = trace_problem_image_columns(names, record["image_roles"])
    record["source_anomalies"] = {"trace_problem_image_columns": misplaced}
    record["taught_messages"] = [message.pop("taught") for message in record["messages"]]
    for message in record["rejected_messages"]:
        del message["taught"]
    return record


def _trajectory(record: Mapping[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """The parts of all the user's turns, and of all the assistant's."""
    media, roles = record["preprocessing"], record["image_roles"]
    trajectory: dict[str, list[dict[str, Any]]] = {"user": [], "assistant": []}
    for message in record["messages"]:
        for part in message["content"] if message["role"] in trajectory else ():
            index = part.get("index")
            more = {} if index is None else {"key": media[f"{part['type']}s"][index]["key"]}
            more |= {"role": roles[part["index"]]} if part["type"] == "image" else {}
            trajectory[message["role"]].append({**part, **more})
    return trajectory


def join_features(
    samples: Sequence[StoredSample], to_send: bool = False
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """The packed codes and the extras of samples that have one encoding."""
    encoding, joined = samples[0].encoding, {}
    for name, row_type in encoding.row_types.items():
        data = join_bytes([piece for sample in samples for piece in sample.pieces[name]], to_send)
        if name not in encoding.outputs:
            joined[name] = data.view(getattr(torch, row_type.numpy.name)).view(-1, *row_type.shape)
        elif name == "codes":
            joined[name] = data.view(-1, row_type.size)
        else:
            joined[name] = as_features(data.view(-1, row_type.size), **encoding.outputs[name])
    return joined.pop("codes"), joined


def as_features(packed: torch.Tensor, dtype: str, shape: Sequence[int]) -> torch.Tensor:
    """From (rows, bytes), on any device. int8 comes out as bfloat16."""
    kind, width = _FEATURE_TYPES.get(dtype, torch.bfloat16), math.prod(shape)
    if not len(packed):
        # An empty array has no strides to view by.
        return packed.new_empty((0, *shape), dtype=kind)
    if dtype != "int8":
        return packed.contiguous().view(kind).reshape(len(packed), *shape)
    scales = packed[:, width:].flatten().clone().view(kind).view(len(packed), -1)
    return packed[:, :width].view(torch.int8) * scales.repeat_interleave(GROUP, dim=1)[:, :width]
