"""How a row of features is stored in each type.

A row of int8 is its values, then a bfloat16 scale for each 32 of them. Towers put a few very large
values in every row, which one scale for the row would pay for with all the others' precision.
"""

import math
from collections.abc import Sequence

import numpy as np

from mm_assets.store.formats.tensors import Bytes, RowType, as_bytes

GROUP = 32


def row_type(dtype: str, shape: Sequence[int]) -> RowType:
    width = math.prod(shape)
    if dtype == "bits":
        return RowType("U8", (width // 8,))
    if dtype == "int8":
        return RowType("U8", (width + 2 * math.ceil(width / GROUP),))
    return RowType({"bfloat16": "BF16", "float32": "F32"}[dtype], tuple(shape))


def as_float32(data: Bytes, dtype: str, width: int) -> np.ndarray:
    """(rows, width)"""
    from ml_dtypes import bfloat16  # Its import is slower than NumPy's, and few builds need it.

    stored = row_type(dtype, [width])
    rows = np.frombuffer(data, stored.numpy).reshape(-1, *stored.shape)
    if dtype == "int8":
        scales = rows[:, width:].copy().view(bfloat16).astype(np.float32)
        return rows[:, :width].view(np.int8) * scales.repeat(GROUP, axis=1)[:, :width]
    return rows.view(bfloat16).astype(np.float32) if dtype == "bfloat16" else rows


def convert(data: Bytes, old: str, new: str, width: int) -> Bytes:
    from ml_dtypes import bfloat16

    values = as_float32(data, old, width)
    if new == "float32":
        return as_bytes(values)
    if new == "bfloat16":
        return as_bytes(values.astype(bfloat16))
    largest = np.maximum.reduceat(np.abs(values), range(0, width, GROUP), axis=1)
    # Rounded up, so that no value is clipped.
    scales = (((largest / np.float32(127)).view("<u4") + 0xFFFF) >> 16).astype("<u2")
    steps = scales.view(bfloat16).astype(np.float32).repeat(GROUP, axis=1)[:, :width]
    levels = np.divide(values, steps, out=np.zeros_like(values), where=steps > 0).round()
    return as_bytes(np.hstack([levels.astype(np.int8).view(np.uint8), scales.view(np.uint8)]))
