"""Columns of hex digests as arrays of bytes, for work on a whole store's rows at once.

Everything here sorts. Arrow's hash tables hold a second copy of every value, and end at 2 GiB.
"""

import binascii
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

WHOLE, SHORT = np.dtype("S32"), np.dtype("S16")
"""A SHA-256, and its first half. NumPy drops an item's final zeros, so take bytes from arrays."""


def as_digests(column: pa.Array | pa.ChunkedArray, dtype: np.dtype = SHORT) -> np.ndarray:
    """Cut or padded to `dtype`. Raises `ValueError` unless all are hex of one length."""
    parts = []
    for chunk in filter(len, getattr(column, "chunks", [column])):
        digits = pc.max(pc.binary_length(chunk)).as_py() or 2
        fixed = chunk.cast(pa.binary(digits))
        text = fixed.buffers()[1].slice(fixed.offset * digits, len(fixed) * digits)
        parts.append(np.frombuffer(binascii.unhexlify(text), f"S{digits // 2}"))
    return joined(parts, dtype)


def as_hex(digests: np.ndarray) -> pa.Array:
    text = pa.py_buffer(binascii.hexlify(digests.tobytes()))
    fixed = pa.Array.from_buffers(pa.binary(2 * digests.itemsize), len(digests), [None, text])
    return fixed.cast(pa.binary()).cast(pa.string())


def joined(parts: Iterable[np.ndarray], dtype: DTypeLike) -> np.ndarray:
    """Unlike `np.concatenate`, it never holds the parts and the whole."""
    data = bytearray()
    for part in parts:
        data += np.asarray(part, dtype).tobytes()
    return np.frombuffer(data, dtype)


def ranks(*arrays: np.ndarray) -> tuple[list[np.ndarray], int]:
    """Each digest's place among the distinct ones of all the arrays, and how many those are."""
    total = sum(map(len, arrays))
    order, fresh = np.empty(0, np.uint32), np.zeros(total, np.bool_)
    # By eight bytes at a time, which is several times as fast as sorting strings.
    words = [one[:, None].view(">u8") for one in arrays]
    for number in range(words[0].shape[1]):
        column = np.concatenate([one[:, number] for one in words], dtype=np.uint64)
        order = order if number else column.argsort().astype(np.uint32)
        column = column[order]
        if number and ((column[1:] != column[:-1]) > fresh[1:]).any():
            within = np.lexsort((column, fresh.cumsum()))
            order, column = order[within], column[within]
        fresh[1:] |= column[1:] != column[:-1]
        del column
        if fresh[1:].all():
            break
    found = np.empty(total, np.uint32)
    found[order] = fresh.cumsum(dtype=np.uint32)
    edges = np.cumsum([len(one) for one in arrays[:-1]], dtype=np.int64)
    return np.split(found, edges), int(fresh.sum()) + bool(total)


def count_distinct(digests: np.ndarray) -> int:
    return ranks(digests)[1]


def distinct(digests: np.ndarray) -> np.ndarray:
    """In order. It sorts `digests` in place."""
    digests.sort()
    fresh = np.append(True, digests[1:] != digests[:-1])
    return digests if fresh.all() else digests[fresh]


def places_in(wanted: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Where each digest is among sorted ones, or -1."""
    if not len(ordered):
        return np.full(len(wanted), -1)
    places = np.searchsorted(ordered, wanted).clip(max=len(ordered) - 1)
    return np.where(ordered[places] == wanted, places, -1)


def only_of(keys: pa.ChunkedArray, chosen: np.ndarray) -> set[bytes]:
    """The entries that no other than the chosen samples have. Each has a key, or a list of them."""
    own, other = (keys.filter(mask) for mask in (chosen, ~chosen))
    if pa.types.is_list(keys.type):
        own, other = pc.list_flatten(own), pc.list_flatten(other)
    return set(map(bytes.fromhex, own.filter(pc.invert(pc.is_in(own, other))).to_pylist()))
