"""The splits of what a caller gives, and each one's rows as plain dicts."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from mm_assets.errors import SettingsError
from mm_assets.sources.containers.base import ClassName
from mm_assets.sources.identity import split_named

_BATCH_ROWS, _BATCH_BYTES = 256, 2**24
_WHAT_IS_TAKEN = (
    "Give build a path, a URL, a datasets.Dataset or DatasetDict, or any iterable of dicts"
)


def splits_of(source: Any) -> list[tuple[str, Iterable[Any]]]:
    """Each part of the data, after the split of the cache that its name means. Reads no row."""
    parts = source if isinstance(source, Mapping) else {"train": source}
    for name, rows in parts.items():
        if split_named(str(name)) is None:
            raise SettingsError(
                f"The source has the key {name!r}, which does not say whether its rows are held "
                "out. Name each split train, validation or test. A dict of columns goes through "
                "datasets.Dataset.from_dict first."
            )
        if hasattr(rows, "iloc"):
            raise SettingsError(f'{_WHAT_IS_TAKEN}. Of a DataFrame, give to_dict("records").')
        is_iterable = isinstance(rows, Iterable) or hasattr(rows, "__getitem__")
        if not is_iterable or isinstance(rows, str | bytes | Mapping | set | frozenset):
            call = " Call the function, and give what it returns." * callable(rows)
            raise SettingsError(f"{_WHAT_IS_TAKEN}, and not a {type(rows).__name__}.{call}")
    return [(str(split_named(str(name))), rows) for name, rows in parts.items()]


def rows_of(rows: Any) -> Iterator[Any]:
    # Nobody has a Dataset without having imported the library, which this package does not need.
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(rows, datasets.Dataset):
        return _transformed(rows) if rows.format["type"] == "custom" else _undecoded(rows)
    if datasets and isinstance(rows, datasets.IterableDataset):
        return _streamed(rows)
    return iter(rows)


def _undecoded(dataset: Any) -> Iterator[dict[str, Any]]:
    """From Arrow, where images and clips are still files. A format only chooses the columns."""
    shown, features = dataset.format, dataset.features
    columns = None if shown["output_all_columns"] else shown["columns"]
    for batch in dataset.with_format("arrow", columns).iter(_BATCH_ROWS):
        step = _BATCH_ROWS if batch.nbytes < _BATCH_BYTES else 1
        for start in range(0, len(batch), step):
            for row in batch.slice(start, step).to_pylist():
                yield _row(row, features, is_decoded=False)


def _transformed(dataset: Any) -> Iterator[dict[str, Any]]:
    """A `ClassLabel` keeps its name, unless the transform has changed its number."""
    features = dict(dataset.features)
    labels = [name for name, feature in features.items() if "ClassLabel" in repr(feature)]
    stored = dataset.with_format(None, labels)
    for number, row in enumerate(dataset):
        same = stored[number] if labels else {}
        changed = [name for name in labels if repr(row.get(name)) != repr(same[name])]
        yield _row(row, features | dict.fromkeys(changed), is_decoded=True)


def _streamed(dataset: Any) -> Iterator[dict[str, Any]]:
    features, dataset = dataset.features, dataset.with_format(None)
    for row in dataset.decode(False) if features else dataset:
        yield _row(row, features or {}, is_decoded=False)


def _row(row: Mapping[str, Any], features: Any, is_decoded: bool) -> dict[str, Any]:
    return {name: _meant(value, features.get(name), is_decoded) for name, value in row.items()}


def _meant(value: Any, feature: Any, is_decoded: bool) -> Any:
    """What a value stands for. A transform may have given it another shape than its feature's."""
    kind = type(feature).__name__
    if value is None:
        return None
    if kind == "Json":
        return value if is_decoded else type(feature)().decode_example(value)
    if kind in ("Image", "Video") and isinstance(value, dict):
        return _file(value, feature)
    if isinstance(value, dict):
        # Arrow gives each object of a column every key that any of them has.
        own = feature if isinstance(feature, dict) else {}
        return _row({k: v for k, v in value.items() if v is not None}, own, is_decoded)
    if isinstance(value, list):
        return [_meant(one, getattr(feature, "feature", None), is_decoded) for one in value]
    if kind == "ClassLabel" and isinstance(value, int):
        return None if value == -1 else ClassName(feature.int2str(value), value)
    if isinstance(value, float) and getattr(feature, "dtype", None) == "float32":
        return np.float32(value)  # Or 0.1 would be taught as 0.10000000149011612.
    return value


def _file(value: dict[str, Any], feature: Any) -> Any:
    if mode := getattr(feature, "mode", None):  # Whoever reads the Dataset sees it converted.
        return type(feature)(mode=mode).decode_example({"bytes": None, "path": None} | value)
    if value.get("bytes") is None and "://" in (path := value.get("path") or ""):
        # A file on the Hub or in an archive, which only `datasets` knows how to open.
        from datasets.utils.file_utils import xopen

        with xopen(path, "rb") as file:
            return {"bytes": file.read()}
    return value
