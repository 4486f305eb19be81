"""Rows that are too large or ambiguous as a whole, in each container."""

import csv
import gzip
import json
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mm_assets.errors import RowRejected
from mm_assets.sources.containers import base, json_array, json_text, parquet
from mm_assets_tests.kit.corpus import questions, tar_of
from mm_assets_tests.kit.validation import reasons, results

KINDS = ["jsonl", "json", "csv", "tar", "parquet", "arrow"]
SECOND = [None, "row_too_large", None]
texts = st.text('"\\[]{},: é', max_size=6)
values = st.recursive(
    st.none() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(texts, inner, max_size=4),
    max_leaves=12,
)


def write(path, extra):
    """Three rows, of which the second has the JSON text `extra` in a field that nothing reads."""
    kind, extras = path.name.split(".")[1], ["0", extra, "0"]
    lines = [f'{{"query": "q", "answer": "a", "extra": {one}}}' for one in extras]
    if kind in ("parquet", "arrow"):
        table = pa.Table.from_pylist(questions(3))
        return write_table(path, table.append_column("extra", pa.array(extras, pa.json_())))
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt", newline="") as file:
        if kind == "csv":
            csv.writer(file).writerows(
                [("query", "answer", "extra"), *zip("qqq", "aaa", extras, strict=True)]
            )
        elif kind == "tar":
            file.buffer.write(tar_of({f"{n}.json": one.encode() for n, one in enumerate(lines)}))
        else:
            file.write(f"[{','.join(lines)}]" if kind == "json" else "\n".join(lines))
    return path


def write_table(path, table):
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    else:
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
    return path


def with_list(path, length):
    items = pa.StructArray.from_arrays([np.zeros(length, np.int64)], ["x"])
    extra = pa.ListArray.from_arrays([0, 0, length, length], items)
    return write_table(path, pa.Table.from_pylist(questions(3)).append_column("extra", extra))


def extent(value):
    if not isinstance(value, list | dict):
        return 1, 0
    inner = list(map(extent, value.values() if isinstance(value, dict) else value))
    return 1 + sum(count for count, _ in inner), 1 + max((depth for _, depth in inner), default=0)


@settings(max_examples=200)
@given(st.lists(values, min_size=2), st.sampled_from([None, 1]), st.sampled_from([0, 1, 2]))
def test_values_and_depth_are_counted_exactly_without_parsing(value, indent, lowered):
    count, depth = extent(value)
    limits = {"MOST_VALUES": count - (lowered == 1), "DEEPEST": depth - (lowered == 2)}
    with patch.multiple(base, **limits), patch.multiple(json_text, **limits):
        try:
            json_text.require_small_json(json.dumps(value, indent=indent, ensure_ascii=False))
        except RowRejected:
            assert lowered
        else:
            assert not lowered


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        pytest.param(f"[{'{},' * 10**6}{{}}]", SECOND, id="wide"),
        pytest.param("[" * 600 + "]" * 600, SECOND, id="deep"),
        pytest.param('{"a":' * 99 + "0" + "}" * 99, [None] * 3, id="just shallow enough"),
        pytest.param(json.dumps(['\\"[{,' + "[," * 1_100_000]), [None] * 3, id="long text"),
    ],
)
def test_a_row_past_a_limit_is_rejected_alone(tmp_path, kind, extra, expected):
    assert reasons(results(write(tmp_path / f"a.{kind}", extra))) == expected


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_a_long_list_in_a_column_is_rejected_alone(tmp_path, kind):
    assert reasons(results(with_list(tmp_path / f"a.{kind}", 600_000))) == SECOND


def test_a_parquet_row_that_is_too_large_to_pass_over_costs_its_row_group(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_MOST_DECODED_BYTES", 10**7)
    table = pq.read_table(with_list(path := tmp_path / "a.parquet", 2_100_000))
    pq.write_table(table, path, row_group_size=2)
    assert reasons(results(path)) == ["row_too_large", "row_too_large", None]


def test_a_line_of_very_many_cells_is_rejected_alone(tmp_path):
    (tmp_path / "a.csv").write_text(f'query,answer\nq,a\nq,"a"{"," * 10**6}\nq,a\n')
    assert reasons(results(tmp_path)) == SECOND


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv"])
def test_a_row_that_is_too_long_to_hold_is_rejected_alone(tmp_path, kind, monkeypatch):
    for module in base, json_array:
        monkeypatch.setattr(module, "LONGEST_ROW", 100_000)
    assert reasons(results(write(tmp_path / f"a.{kind}", f'"{"x" * 300_000}"'))) == SECOND


@pytest.mark.parametrize("kind", ["jsonl", "json", "tar", "parquet"])
def test_a_key_with_two_values_at_any_depth_is_named(tmp_path, kind):
    found = results(write(tmp_path / f"a.{kind}", '[{"from": "a", "to": 1, "from": "b"}]'))
    assert reasons(found) == [None, "broken_line", None]
    assert "has the key 'from' 2 times" in found[1].detail


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jsonl.gz", "json.gz", "csv.gz", "tar.gz", "parquet", "lists"])
def test_tens_of_millions_of_values_are_rejected_within_two_gigabytes(tmp_path, kind):
    if kind == "lists":
        with_list(tmp_path / "a.parquet", 33_000_000)
    else:
        write(tmp_path / f"a.{kind}", f"[{'{},' * 43_000_000}{{}}]")
    script = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9,) * 2)\n"
        "from mm_assets_tests.kit.validation import reasons, results\n"
        "print(reasons(results(sys.argv[1])))"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert done.stdout.strip() == str(SECOND), done.stderr
