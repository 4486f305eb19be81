"""`cache.manifest`: a DataFrame whose texts and lists lie in Arrow, and its numbers in NumPy."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

_TEXT = pa.array(pd.array([""], pd.StringDtype("pyarrow"))).type
"""The type that pandas takes as it is: `string` in 2.1, and `large_string` since."""
_KEPT_TYPES = {
    _TEXT: pd.StringDtype("pyarrow"),
    pa.int64(): pd.Int64Dtype(),
    pa.float64(): pd.Float64Dtype(),
    pa.bool_(): pd.BooleanDtype(),
}
_MISFITS = (pa.ArrowException, OverflowError)

_Values: TypeAlias = pa.Array | list[Any]
"""Of one kept field in some rows. They stay a list if Arrow would change any of them."""


def manifest_frame(pieces: Iterable[pa.Table], rows: np.ndarray) -> pd.DataFrame:
    """Of these rows of the manifest, in this order. `pieces` are the whole manifest's."""
    in_order = bool((rows[:-1] <= rows[1:]).all())
    own, sizes = dict[str, list[pa.Array]](), list[int]()
    kept: dict[str, dict[int, _Values]] = defaultdict(dict)
    for piece in _picked(pieces, rows if in_order else np.sort(rows)):
        for name, values in _fields(piece["metadata"]):
            kept[name][len(sizes)] = values
        sizes.append(piece.num_rows)
        for name in (name for name in piece.column_names if name != "metadata"):
            own.setdefault(name, []).append(_widened(piece[name].combine_chunks()))
    # A column at a time, so that no more than one is held twice.
    columns = {name: _own_column(pa.chunked_array(own.pop(name))) for name in list(own)}
    names = {name: f"metadata.{name}" if name in columns else name for name in kept}
    columns |= {label: _kept_column(kept.pop(name), sizes) for name, label in names.items()}
    frame = pd.DataFrame(columns, copy=False)
    pa.default_memory_pool().release_unused()
    return frame if in_order else frame.take(rows.argsort().argsort()).reset_index(drop=True)


def _picked(pieces: Iterable[pa.Table], rows: np.ndarray) -> Iterator[pa.Table]:
    start = 0
    for piece in pieces:
        edges = np.array([start, start + piece.num_rows], rows.dtype)
        yield piece.take(rows[slice(*rows.searchsorted(edges))] - start)
        start += piece.num_rows


def _widened(array: pa.Array) -> pa.Array:
    return array.cast(_TEXT) if array.type == pa.string() else array


def _own_column(column: pa.ChunkedArray) -> Any:
    pa.default_memory_pool().release_unused()  # Or Arrow would keep the last column's pieces.
    if column.type == _TEXT:
        # From pandas 3 on, its own type for texts is Arrow's.
        arrow_by_default = isinstance(usual := pd.Series([""]).dtype, pd.StringDtype)
        return pd.array(column, usual if arrow_by_default else _KEPT_TYPES[_TEXT])
    if pa.types.is_list(column.type):
        # pandas cannot read Arrow's lists back from its own Parquet. Most are empty, and share one.
        lists = np.empty(len(column), object)
        lists.fill(np.empty(0, object))
        filled = pc.list_value_length(column).to_numpy() != 0
        lists[filled] = column.filter(filled).to_numpy()
        return lists
    return np.require(column.to_numpy(), requirements="W")


def _fields(metadata: pa.ChunkedArray) -> Iterator[tuple[str, _Values]]:
    if not pc.any(pc.not_equal(metadata, "{}")).as_py():
        return
    records = json.loads(f"[{','.join(metadata.to_pylist())}]")
    for name in dict.fromkeys(name for record in records for name in record):
        yield name, _in_arrow([record.get(name) for record in records])


def _in_arrow(values: list[Any]) -> _Values:
    kinds = set(map(type, values)) - {type(None)}
    with suppress(*_MISFITS):
        if len(kinds) <= 1 or kinds == {int, float}:
            array = _widened(pa.array(values, from_pandas=True))
            # Arrow would give every object the keys that any has.
            if not pa.types.is_nested(array.type) or array.to_pylist() == values:
                return array
    return values


def _kept_column(pieces: dict[int, _Values], sizes: list[int]) -> Any:
    """`pieces` lacks those in which no row has the field."""
    parts = [pieces.get(number, pa.nulls(size)) for number, size in enumerate(sizes)]
    if arrays := [] if any(isinstance(part, list) for part in parts) else parts:
        kinds = {array.type for array in arrays} - {pa.null(), pa.list_(pa.null())}
        kinds = {pa.float64()} if kinds == {pa.int64(), pa.float64()} else kinds
        with suppress(*_MISFITS):
            if len(kinds) == 1:
                column = pa.chunked_array([array.cast(*kinds) for array in arrays])
                return column.to_pandas(types_mapper=_kept_type).array
    values = (one for part in parts for one in (part if isinstance(part, list) else part.tolist()))
    return pd.Series(np.fromiter(values, object, sum(sizes)), dtype=object)


def _kept_type(kind: pa.DataType) -> Any:
    return _KEPT_TYPES.get(kind) or pd.ArrowDtype(kind)
