"""The setting `where`: one SQL expression, which DuckDB works out with no access to files."""

import json
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from difflib import SequenceMatcher
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.errors import SettingsError
from mm_assets.pipeline.inputs import PartitionState
from mm_assets.store.formats.tables import image_counts, read_table
from mm_assets.store.store import Store
from mm_assets.wording import some

_STORED = [
    "row",
    "sequence_length",
    "supervised_tokens",
    "visual_positions",
    "generated_images",
    "videos",
    "video_seconds",
]
_BUILT_IN = [*_STORED, "images", "dataset", "config", "shard"]
_UNKNOWN_NAME = re.compile(r'Referenced (?:column|table) "(.+?)" (?:was )?not found')
_CONFIG = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
    "threads": 1,
    "lock_configuration": True,
}


def parse(where: str) -> Any:
    import duckdb

    with _explained(where, _BUILT_IN):
        return duckdb.SQLExpression(where)


def holds(
    store: Store, partitions: Sequence[PartitionState], where: str, seconds: float | None = None
) -> np.ndarray:
    """For each sample of these partitions. DuckDB is stopped after `seconds`."""
    kept: dict[str, bool] = {}
    tables = [_columns(store, partition, where.casefold(), kept) for partition in partitions]
    table = pa.concat_tables(tables, promote_options="default")
    table = pa.table({n: _typed(table[n]) if kept.get(n) else table[n] for n in table.column_names})
    return holds_in(table, where, [*kept, *_BUILT_IN], seconds)


def holds_in(
    table: pa.Table, where: str, columns: Sequence[str], seconds: float | None
) -> np.ndarray:
    """For each row of the table. An error offers these `columns`."""
    import duckdb

    with _explained(where, columns), duckdb.connect(config=_CONFIG) as database:  # type: ignore[arg-type]
        # So that `random() < 0.1` picks the same samples each time.
        database.execute("SELECT setseed(0)").fetchall()
        try:
            with _interrupting(database, seconds):
                found = database.from_arrow(table).select(parse(where)).to_arrow_table()
        except duckdb.InterruptException:
            raise SettingsError(f"Setting where ({where}) takes too long to work out.") from None
    if found.schema.types != [pa.bool_()] or found.num_rows != table.num_rows:
        raise SettingsError(f"Setting where must be true or false of each sample: {where}")
    return found[0].fill_null(False).to_numpy()


@contextmanager
def _interrupting(database: Any, seconds: float | None) -> Iterator[None]:
    """Again and again, since DuckDB forgets an interrupt that comes before its query starts."""
    ended = threading.Event()

    def interrupt() -> None:
        pause = seconds
        while not ended.wait(pause):
            database.interrupt()
            pause = 0.05

    (thread := threading.Thread(target=interrupt)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _columns(
    store: Store, partition: PartitionState, where: str, kept: dict[str, bool]
) -> pa.Table:
    """Notes in `kept` whether each kept column may be other than text."""
    samples = read_table(store, partition.file("samples"), [*_STORED, "feature_keys", "metadata"])
    count, shard = samples.num_rows, partition.shard
    columns = {name: samples[name] for name in _STORED}
    columns["images"] = image_counts(samples)
    own = {"dataset": shard.dataset, "config": shard.config, "shard": shard.path}
    columns |= {name: pa.repeat(value, count) for name, value in own.items()}
    # Format 1 kept no columns.
    cells = samples["metadata"].to_pylist() if "metadata" in samples.column_names else []
    rows = json.loads(f"[{','.join(cells)}]")
    taken = set(columns)
    if "columns" not in where:  # DuckDB's COLUMNS() picks them by a pattern.
        columns = {name: one for name, one in columns.items() if name in where or name == "row"}
    untyped = shard.path.lower().removesuffix(".gz").endswith((".csv", ".tsv"))
    for field in dict.fromkeys(field for row in rows for field in row):
        name = f"metadata.{field}" if field.casefold() in taken else field
        is_text = not untyped and any(isinstance(row.get(field), str) for row in rows)
        kept[name] = kept.get(name, True) and not is_text
        if field.casefold() in where:
            columns[name] = pa.array([_text(row.get(field)) for row in rows], pa.string())
    return pa.table(columns)


def _text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return str(value) if type(value) is int else json.dumps(value)  # The same, and quicker.


def _typed(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    """By its values, so that a CSV file's numbers compare as a JSON file's do."""
    if pc.any(pc.match_substring_regex(texts, r"^0\d")).as_py():
        return texts
    for kind in (pa.int64(), pa.float64(), pa.bool_()):
        with suppress(pa.ArrowInvalid):
            return texts.cast(kind)
    return texts


@contextmanager
def _explained(where: str, columns: Sequence[str]) -> Iterator[None]:
    import duckdb

    try:
        yield
    except duckdb.Error as error:
        cause = re.sub(r"^[\w ]+ Error: ", "", str(error).partition("\n")[0]).rstrip(".!") + "."
        if unknown := _UNKNOWN_NAME.match(cause):
            cause = _no_such_column(unknown[1], where, columns)
        raise SettingsError(f"Setting where ({where}) cannot be used. {_sentence(cause)}") from None


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:]


def _no_such_column(name: str, where: str, columns: Sequence[str]) -> str:
    def likeness(column: str) -> list[float]:
        """A word of the name counts too, so that `lenght` finds `sequence_length`."""
        forms = [column, *re.split(r"[\W_]", column)]
        ratios = [SequenceMatcher(None, name.casefold(), one.casefold()).ratio() for one in forms]
        return [max(ratios), ratios[0]]

    nearest = max(columns, key=likeness)
    typed = nearest if nearest.isidentifier() else f'"{nearest}"'
    quotes = " A text goes in single quotes." * (f'"{name}"' in where)
    return (
        f"There is no column {name}. Did you mean {typed}?{quotes} "
        f"The columns are {some(columns, 30)}."
    )
