"""Safetensors files, read by their headers: locating, hashing and loading single tensors."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from safetensors import SafetensorError, safe_open

from mm_assets.errors import ModelError
from mm_assets.io.digests import digest_json
from mm_assets.io.folder import LFS_POINTER
from mm_assets.threads import core_count, map_ahead

if TYPE_CHECKING:
    import torch

FLOAT_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
"""torch's name for each type, by the name in a header."""

_CHUNK_BYTES = 1 << 22


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    size: int

    def chunks(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.seek(self.start)
            for done in range(0, self.size, _CHUNK_BYTES):
                wanted = min(_CHUNK_BYTES, self.size - done)
                chunk = file.read(wanted)
                if len(chunk) < wanted:
                    raise _truncated(self.path)
                yield chunk


@dataclass(frozen=True)
class WeightsDigest:
    sha256: str
    rounded_sha256: str
    """Of the same weights rounded to bfloat16, as a trainer may load them."""
    dtypes: list[str]


def refuse_lfs_pointer(path: Path, head: bytes) -> None:
    if head.startswith(LFS_POINTER):
        raise ModelError(
            f'{path} is a Git LFS pointer, not data. Run "git lfs pull" in the model\'s folder.'
        )


def read_header(path: Path) -> dict[str, StoredTensor]:
    """safetensors checks the file, but tells no offsets, and gives a tensor only as a whole."""
    try:
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.peek())
            with safe_open(path, "numpy"):
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror or error}.") from error
    except SafetensorError as error:
        raise _truncated(path) from error
    return {
        name: StoredTensor(path, entry["dtype"], tuple(entry["shape"]), start + a, b - a)
        for name, entry in header.items()
        if name != "__metadata__"
        for a, b in [entry["data_offsets"]]
    }


def shapes_in(path: Path) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in read_header(path).items()}


def digest_weights(tensors: Mapping[str, StoredTensor]) -> WeightsDigest:
    """Depends on names, types, shapes and values, and not on how the files are cut."""
    names = sorted(tensors)
    threads = min(core_count(), 8)
    pairs = map_ahead(_digest_tensor, (tensors[name] for name in names), threads, 4 * threads)
    exact, rounded = {}, {}
    for name, (as_stored, as_bfloat16) in zip(names, pairs, strict=True):
        exact[name] = (tensors[name].dtype, tensors[name].shape, as_stored)
        rounded[name] = ("BF16", tensors[name].shape, as_bfloat16)
    dtypes = sorted({tensor.dtype for tensor in tensors.values()})
    return WeightsDigest(digest_json(exact), digest_json(rounded), dtypes)


def digest_live_weights(tensors: Mapping[str, torch.Tensor], dtype: str) -> str:
    """What `digest_weights` would give if these tensors were saved as `dtype`."""
    import torch

    entries = {}
    for name, tensor in tensors.items():
        values = tensor.detach().to("cpu", getattr(torch, FLOAT_TYPES[dtype])).contiguous()
        digest = hashlib.sha256(values.view(-1).view(torch.uint8).numpy().data).hexdigest()
        entries[name] = (dtype, tuple(tensor.shape), digest)
    return digest_json(entries)


class LazyWeights(Mapping[str, "torch.Tensor"]):
    """Reads a tensor each time it is asked for, into memory of its own.

    A memory map would let a later write to the file change a loaded model.
    """

    def __init__(self, tensors: Mapping[str, StoredTensor]) -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> torch.Tensor:
        import torch

        stored = self._tensors[name]
        data = torch.empty(stored.size, dtype=torch.uint8)
        with stored.path.open("rb") as file:
            file.seek(stored.start)
            if file.readinto(data.numpy().data) != stored.size:
                raise _truncated(stored.path)
        return data.view(getattr(torch, FLOAT_TYPES[stored.dtype])).view(stored.shape)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def _digest_tensor(tensor: StoredTensor) -> tuple[str, str]:
    exact = hashlib.sha256()
    rounded = hashlib.sha256() if tensor.dtype in ("F16", "F32") else None
    for chunk in tensor.chunks():
        exact.update(chunk)
        if rounded is not None:
            values = np.frombuffer(chunk, FLOAT_TYPES[tensor.dtype]).astype("<f4", copy=False)
            # To the nearest, and ties to even. Importing ml_dtypes for it would take a second.
            bits = values.view("<u4")
            rounded.update(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2").data)
    return exact.hexdigest(), (rounded or exact).hexdigest()


def _truncated(path: Path) -> ModelError:
    return ModelError(f"{path} is truncated, or not a safetensors file. Download it again.")
