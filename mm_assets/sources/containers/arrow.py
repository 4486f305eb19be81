"""Arrow files and streams, and Arrow's values as those of a record."""

import io
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

import pyarrow as pa

from mm_assets.errors import RowRejected
from mm_assets.sources.clips.files import set_aside
from mm_assets.sources.containers.base import (
    DEEPEST,
    MOST_VALUES,
    Broken,
    Container,
    Fields,
    Mark,
    Number,
    Record,
    between,
    require_within_limits,
)
from mm_assets.sources.containers.features import Meaning, decoded, meanings
from mm_assets.sources.pictures.values import is_clip

_LARGE_CLIP = 4 * 2**20
_PLAIN_EXPONENTS = range(-9, 21)


class Arrow(Container):
    def schema(self) -> Fields:
        with naming_damage("Arrow"):
            return types_of(self._open().schema)

    def records(
        self, wanted: Sequence[int] | None, mark: Mark | None, skipped: Collection[str]
    ) -> Iterator[Record]:
        start, position = mark or (0, 0)
        with naming_damage("Arrow"):
            features = meanings(self._open().schema)
            for here, batch in self._batches(position):
                # Arrow trusts a file's offsets, and a damaged one would end the process.
                batch.validate(full=True)
                kept = batch.select(
                    [n for n, f in enumerate(batch.schema) if f.name not in skipped]
                )
                yield from batch_records(
                    kept, features, start, wanted, None if here is None else [start, here]
                )
                start += len(batch)

    def _open(self) -> Any:
        self.file.seek(0)
        is_file = self.file.read(6) == b"ARROW1"
        self.file.seek(0)
        return (pa.ipc.open_file if is_file else pa.ipc.open_stream)(self.file)

    def _batches(self, position: int) -> Iterator[tuple[int | None, pa.RecordBatch]]:
        reader = self._open()
        if isinstance(reader, pa.ipc.RecordBatchFileReader):
            for number in range(position, reader.num_record_batches):
                yield number, reader.get_batch(number)
            return
        # A stream's dictionaries lie among its batches, so with them it has no place to resume.
        resumable = "dictionary" not in str(reader.schema)
        self.file.seek(position := position or self.file.tell())
        for batch in reader:
            yield position if resumable else None, batch
            position = self.file.tell()


@contextmanager
def naming_damage(kind: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise Broken(
            f"is truncated, damaged or not {kind} ({cause}). Download or copy it again."
        ) from error


def types_of(schema: pa.Schema) -> Fields:
    return Fields([(field.name, str(field.type)) for field in schema])


def batch_records(
    batch: pa.RecordBatch,
    features: dict[str, Meaning],
    start: int,
    wanted: Sequence[int] | None,
    mark: Mark | None = None,
) -> Iterator[Record]:
    """A row at a time, since a dictionary's one large value may stand in every row."""
    end = start + len(batch)
    columns = list(zip(batch.schema.names, batch.columns, strict=True))
    values, depth = _extent(batch.columns)
    for number in range(start, end) if wanted is None else between(wanted, start, end):
        record = Record(number, mark=mark if number == start else None, place=f"row {number}")
        try:
            if values > MOST_VALUES or depth > DEEPEST:
                require_within_limits(*_extent(batch.slice(number - start, 1).columns))
            pairs = [(name, _cell(column[number - start])) for name, column in columns]
            record.fields = Fields(decoded(pairs, features) if features else pairs)
            record.raw = {name: value for name, value in pairs if name in features}
        except RowRejected as fault:
            record.reject(fault)
        yield record


def _extent(arrays: list[pa.Array]) -> tuple[int, int]:
    """How many values they hold and how deep, found a level at a time without building any."""
    values = depth = 0
    while depth <= DEEPEST and (arrays := [array for array in arrays if len(array)]):
        values, depth = values + sum(map(len, arrays)), depth + 1
        arrays = [child for array in arrays for child in _children(array)]
    return values, depth


def _children(array: pa.Array) -> list[pa.Array]:
    if isinstance(array, pa.ExtensionArray):
        return _children(array.storage)
    if isinstance(array, pa.StructArray):
        return [array.field(number) for number in range(array.type.num_fields)]
    if isinstance(array, pa.MapArray):
        return [array.items[array.offsets[0].as_py() : array.offsets[-1].as_py()]]
    return [array.flatten()] if hasattr(array.type, "value_field") else []


def _cell(cell: pa.Scalar) -> Any:
    if not cell.is_valid:
        return None
    if isinstance(cell, pa.ExtensionScalar | pa.DictionaryScalar):
        return _cell(cell.value)
    if isinstance(cell, pa.StringScalar):
        return cell.as_buffer().to_pybytes().decode(errors="surrogateescape")
    if isinstance(cell, pa.BinaryScalar | pa.BooleanScalar):
        return _lean(cell.as_py())
    if pa.types.is_integer(cell.type):
        return Number(cell.as_py())
    # A value that cannot be converted rejects its row only if the layout asks for it.
    try:
        if pa.types.is_nested(cell.type):
            return _lean(cell.as_py(maps_as_pydicts="strict"))
        text = cell.cast(pa.string()).as_py()
    except UnicodeDecodeError:
        return RowRejected("invalid_text", "holds text that is not UTF-8")
    except (ValueError, KeyError, OverflowError, NotImplementedError):
        return RowRejected("invalid_text", f"holds a {cell.type} that cannot be read")
    exact = pa.types.is_decimal(cell.type)
    if exact or pa.types.is_floating(cell.type):
        return None if text == "nan" else Number(_as_typed(text, exact))
    return text


def _lean(value: Any) -> Any:
    """Arrow gives each struct of a column every key that any of them has.

    A large clip is set aside, since many rows are under way at once.
    """
    if isinstance(value, bytes) and len(value) > _LARGE_CLIP and is_clip(value):
        return set_aside(io.BytesIO(value), len(value))
    if isinstance(value, dict):
        return {key: _lean(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_lean, value))
    return None if isinstance(value, float) and value != value else value


def _as_typed(text: str, exact: bool) -> str:
    """Arrow gives the right digits, but with exponents and padding that nobody would type."""
    number = Decimal(text)
    if not number:
        return "0"
    if not exact and (number.is_infinite() or number.adjusted() not in _PLAIN_EXPONENTS):
        return text
    digits = f"{number:f}"
    return digits.rstrip("0").removesuffix(".") if "." in digits else digits
