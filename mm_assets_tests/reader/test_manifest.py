"""`cache.manifest` holds no Python object for a row, and changes no kept value."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from mm_assets.reader.manifest import manifest_frame
from mm_assets_tests.kit.chats import Chats, said


def test_ordinary_fields_are_typed_across_partitions_and_follow_a_selection(tmp_path):
    fields = [
        {"id": 2**60 + 1, "score": 1, "tags": [], "day": "2024-01-01"},
        {"score": 2.5, "tags": ["a", "b"], "size": {"w": 3}, "good": True},
        {"id": 7, "tags": None, "size": {"w": 4}, "good": False},
    ]
    chats = Chats(tmp_path)
    for number, own in enumerate(fields):
        chats.write(f"{number}.json", [said(f"Is it {number}?", "So.", **own)])
    cache = chats.cache()
    frame = cache.manifest
    objects = [name for name, kind in frame.dtypes.items() if kind == np.dtype(object)]
    assert len({id(one) for name in objects for one in frame[name]}) == 1  # The empty list.
    assert all(frame[name].dtype.storage == "pyarrow" for name in ("sample_id", "split", "day"))
    assert json.loads(frame.to_json(orient="records"))[1]["tags"] == ["a", "b"]
    assert frame["id"].tolist() == [2**60 + 1, pd.NA, 7]
    assert frame.query("score > 1")["size"].tolist() == [{"w": 3}]
    chosen = cache.select([2, 0, 2]).manifest
    assert chosen["shard"].tolist() == ["2.json", "0.json", "2.json"]
    assert (chosen["id"][1], chosen["good"][2]) == (2**60 + 1, False)


def test_pandas_reads_back_a_manifest_that_it_saved(tmp_path):
    lists = [[], ["a", "b"], [], ["c", "d"]]
    piece = pa.table({"names": lists, "metadata": ['{"note": "x"}'] * 4})
    manifest_frame([piece[:1], piece[1:]], np.arange(4)).to_parquet(tmp_path / "saved")
    assert [list(one) for one in pd.read_parquet(tmp_path / "saved")["names"]] == lists


SCALARS = st.sampled_from([None, True, False, 0, 3, 2**60 + 1, 2**70, 0.5, "", "3"])
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.sampled_from("ab"), SCALARS)
RECORDS = st.dictionaries(st.sampled_from(["x", "row"]), VALUES)


@given(st.lists(st.lists(RECORDS, min_size=1, max_size=3), min_size=1, max_size=3), st.data())
def test_every_kept_value_comes_out_as_it_went_in(pieces, data):
    records, numbers = [one for piece in pieces for one in piece], iter(range(9))
    rows = data.draw(st.lists(st.integers(0, len(records) - 1), max_size=6))
    tables = (
        pa.Table.from_pylist([{"row": next(numbers), "metadata": json.dumps(r)} for r in piece])
        for piece in pieces
    )
    frame = manifest_frame(tables, np.array(rows, np.int32))
    assert frame["row"].tolist() == rows
    for name, label in (("x", "x"), ("row", "metadata.row")):
        found = frame[label].tolist() if label in frame else [None] * len(rows)
        wanted = [records[row].get(name) for row in rows]
        found = [None if one is pd.NA else one for one in found]
        assert found == wanted
        assert [isinstance(one, bool) for one in found] == [isinstance(v, bool) for v in wanted]
