"""A partition's tokens file: every sample's ids, labels, grids and JSON record, end to end.

A record repeats the messages of the table `rows`, so that a sample's text is read from the same map
as its ids, and under the same checksum.
"""

from array import array
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json, to_json
from zlib_ng.zlib_ng import crc32

from mm_assets.io.digests import digest_bytes
from mm_assets.store.formats.tensors import RowType, TensorWriter, map_tensors
from mm_assets.store.upgrade.format_1 import upgrade_sample
from mm_assets.store.upgrade.tables import upgrade_record, upgrade_tensors

# Ids and labels are equally long, so the 64-bit tensors after them are aligned.
_TENSORS = {
    "input_ids": RowType("I32"),
    "labels": RowType("I32"),
    "rejected_input_ids": RowType("I32"),
    "rejected_labels": RowType("I32"),
    # Where each sample starts among the tokens, the media, the bytes of `records` and the
    # tokens of rejected sides.
    "starts": RowType("I64", (4,)),
    "grids": RowType("I64", (3,)),
    # The row of the table `requests` for each of the media.
    "entries": RowType("I64"),
    # A CRC-32 of each sample's part of the other tensors. Older files lack it.
    "checksums": RowType("I64"),
    "generated_mask": RowType("BOOL"),
    "records": RowType("U8"),
    # A JSON object with the value of each key that a record leaves out. Older files lack it.
    "shared": RowType("U8"),
}
_OF_A_SAMPLE = (
    *("input_ids", "labels", "generated_mask", "grids"),
    *("rejected_input_ids", "rejected_labels", "records"),
)
_INT32, _BATCH_BYTES = np.dtype("<i4"), 2**18
_USUAL: dict[str, Any] = {
    **{name: [] for name in ("rejected_messages", "tools", "image_spans", "image_roles")},
    "metadata": {},
    "reply_apart": False,
}


class Parts(NamedTuple):
    """Views of one sample, in the order in which its checksum covers them."""

    input_ids: np.ndarray
    labels: np.ndarray
    generated_mask: np.ndarray
    grids: np.ndarray
    rejected_input_ids: np.ndarray
    rejected_labels: np.ndarray
    record: np.ndarray
    entries: np.ndarray

    def may_have_clips(self) -> bool:
        """Without parsing the record, whose metadata may have that key too."""
        return bool(len(self.entries)) and b'"kind":"video"' in self.record.tobytes()


class TokensWriter(TensorWriter):
    def __init__(self, path: Path) -> None:
        super().__init__(path, _TENSORS, {"mm_assets_format": "3"})
        self._starts = array("q", [0, 0, 0, 0])
        self._feature_keys: list[str] = []
        self._checksums = array("L")
        self._shared: dict[str, Any] | None = None
        self._batch: list[tuple[bytes, ...]] = []
        self._batch_bytes = 0

    def add(
        self,
        input_ids: np.ndarray,
        labels: np.ndarray,
        generated_mask: np.ndarray,
        grids: Sequence[Sequence[int]],
        feature_keys: Sequence[str],
        record: Mapping[str, Any],
        rejected: tuple[Sequence[int], Sequence[int]] | tuple[np.ndarray, np.ndarray] = ((), ()),
    ) -> None:
        text = to_json(self._own(record))
        others = len(rejected[0])
        parts = (
            input_ids.astype(_INT32, copy=False).tobytes(),
            labels.astype(_INT32, copy=False).tobytes(),
            generated_mask.tobytes(),
            np.asarray(grids, "<i8").tobytes() if len(grids) else b"",
            np.asarray(rejected[0], _INT32).tobytes() if others else b"",
            np.asarray(rejected[1], _INT32).tobytes() if others else b"",
            text,
        )
        self._checksums.append(crc32(whole := b"".join(parts), self._seed))
        self._feature_keys += feature_keys
        tokens, media, characters, other = self._starts[-4:]
        ends = [tokens + len(input_ids), media + len(grids), characters + len(text), other + others]
        self._starts.fromlist(ends)
        self._batch.append(parts)
        self._batch_bytes += len(whole)
        if self._batch_bytes > _BATCH_BYTES:
            self._flush()

    def _flush(self) -> None:
        for name, parts in zip(_OF_A_SAMPLE, zip(*self._batch, strict=True), strict=False):
            self.append(name, b"".join(parts))
        self._batch, self._batch_bytes = [], 0

    def _own(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Without what the tensor `shared` says."""
        if self._shared is None:
            bare: dict[str, Any] = {"selected_cap": None, "images": []}
            self._shared = {**_USUAL, "preprocessing": record["preprocessing"] | bare}
            self._seed = crc32(self.append("shared", to_json(self._shared)))
        shared = self._shared
        return {k: v for k, v in record.items() if k not in shared or v != shared[k]}

    def finish_with(self, distinct_feature_keys: Sequence[str]) -> None:
        entries = {key: entry for entry, key in enumerate(distinct_feature_keys)}
        self._flush()
        self.append("starts", self._starts)
        used = np.array([entries[key] for key in self._feature_keys], "<i8")
        self.append("entries", used)
        own = zip(pairwise(self._starts[1::4]), self._checksums, strict=True)
        self.append("checksums", [crc32(used[a:b], c) if a < b else c for (a, b), c in own])
        self.finish()


class Tokens:
    """A mapped tokens file, of any format."""

    def __init__(self, path: Path, tokenizer: Mapping[str, Any]) -> None:
        """`tokenizer` is the identity of its contract."""
        self._tensors = tensors = upgrade_tensors(map_tensors(path))
        self._tokenizer = tokenizer
        self.input_ids = tensors["input_ids"]
        self.labels = tensors["labels"]
        self.generated_mask = tensors["generated_mask"]
        self.grids = tensors["grids"]
        self.entries = tensors["entries"]
        self._starts = tensors["starts"]
        self._shared = tensors["shared"].tobytes() if "shared" in tensors else b""
        self._seed = crc32(self._shared)
        self.has_checksums = "checksums" in tensors

    def __len__(self) -> int:
        return len(self._starts) - 1

    def spans(self, index: int) -> tuple[slice, slice]:
        """A sample's part of the per-token arrays, and of `grids` and `entries`."""
        first, last = self._starts[index : index + 2].tolist()
        return slice(first[0], last[0]), slice(first[1], last[1])

    def parts(self, index: int) -> Parts:
        (t0, m0, r0, j0), (t1, m1, r1, j1) = self._starts[index : index + 2].tolist()
        tokens, media, rejected, tensors = (
            slice(t0, t1),
            slice(m0, m1),
            slice(j0, j1),
            self._tensors,
        )
        return Parts(
            self.input_ids[tokens],
            self.labels[tokens],
            self.generated_mask[tokens],
            self.grids[media],
            tensors["rejected_input_ids"][rejected],
            tensors["rejected_labels"][rejected],
            tensors["records"][r0:r1],
            self.entries[media],
        )

    def addresses(self, index: int) -> list[tuple[int, int]]:
        """Where in memory each of `parts` but the last starts and stops."""
        first, last = self._starts[index : index + 2].tolist()
        return [(at + first[n] * size, at + last[n] * size) for at, size, n in self._layout]

    @cached_property
    def _layout(self) -> list[tuple[int, int, int]]:
        """Each tensor's address, the bytes of its rows, and its column of `starts`."""
        tensors = zip(
            map(self._tensors.__getitem__, _OF_A_SAMPLE), (0, 0, 0, 1, 3, 3, 2), strict=True
        )
        return [(one.ctypes.data, one.strides[0], column) for one, column in tensors]

    def holds(self, index: int, sample_id: str, parts: Parts) -> bool:
        """Whether those are that sample's, and as they were written as far as the file can tell."""
        if sample_id.encode() not in parts.record.tobytes():
            return False
        if not self.has_checksums:
            return True
        checksum = self._seed
        for part in filter(len, parts):
            checksum = crc32(part, checksum)
        return checksum == self._tensors["checksums"].item(index)

    def replies(self, index: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """The ids and labels of a sample, and then of any rejected side."""
        span = self.spans(index)[0]
        sides = ((self.input_ids[span], self.labels[span]), self.rejected(index))
        return [side for side in sides if len(side[0])]

    def rejected_lengths(self) -> np.ndarray:
        return np.diff(self._starts[:, 3])

    def rejected(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids and labels of a preference pair's other side. Empty for other samples."""
        span = slice(*self._starts[index : index + 2, 3].tolist())
        return self._tensors["rejected_input_ids"][span], self._tensors["rejected_labels"][span]

    def tensors(self, index: int) -> dict[str, Any]:
        """As `TokensWriter.add` takes them."""
        among_tokens, among_media = self.spans(index)
        return {
            "input_ids": self.input_ids[among_tokens],
            "labels": self.labels[among_tokens],
            "generated_mask": self.generated_mask[among_tokens],
            "grids": self.grids[among_media],
            "rejected": self.rejected(index),
        }

    def record(self, index: int) -> dict[str, Any]:
        first, last = self._starts[index : index + 2, 2].tolist()
        text = self._tensors["records"][first:last].tobytes()
        record = upgrade_record(from_json(text, cache_strings="keys"))
        if "messages" in record:
            return (
                from_json(self._shared, cache_strings="keys") | record if self._shared else record
            )
        among_tokens, among_media = self.spans(index)
        pads = self.input_ids[among_tokens] == self._tokenizer["special_tokens"]["image_pad"]
        runs = np.flatnonzero(np.diff(pads, prepend=False, append=False)).reshape(-1, 2)
        positions = self.grids[among_media].prod(1) // self._tokenizer["merge_size"] ** 2
        return upgrade_sample(record, len(pads), runs.tolist(), positions.tolist())


def target_outline(target: str, messages: Sequence[Mapping[str, Any]]) -> list[str | int]:
    """The text from the first taught reply on, with numbers for what the messages already hold."""
    outline: list[str | int] = []
    for number, text in enumerate(_target_texts(messages)):
        if text and (start := target.find(text)) >= 0:
            outline += [target[:start], number]
            target = target[start + len(text) :]
    return [*outline, target]


def target_render(record: Mapping[str, Any]) -> str:
    texts = _target_texts(record["messages"])
    return "".join([part if isinstance(part, str) else texts[part] for part in record["target"]])


def _target_texts(messages: Sequence[Mapping[str, Any]]) -> list[str]:
    texts, replied = [], False
    for message in messages:
        replied = replied or message["taught"]
        for part in message["content"] if replied else ():
            if "text" in part:
                texts.append(part["text"].strip())  # Since many templates strip them.
    return texts


def position_counts(record: Mapping[str, Any]) -> list[int]:
    """How many positions each image of a sample fills."""
    return [sum(stop - start for start, stop in spans) for spans in record["image_spans"]]


def content_key(
    replies: Sequence[tuple[np.ndarray, np.ndarray]], feature_keys: Sequence[str]
) -> str:
    tokens = [digest_bytes(ids.tobytes() + labels.tobytes()) for ids, labels in replies]
    return digest_bytes(to_json([*tokens, feature_keys]))
