"""Files that `datasets` wrote, read as `datasets` reads them."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, Dataset, Features, Json, LargeList, List, Value
from PIL import Image

from mm_assets.sources.layouts.base import as_json
from mm_assets_tests.kit.validation import open_source, partitions, results, spoken

NAMES = ["cat", "dog", "7"]


@pytest.fixture(params=["parquet", "arrow"])
def save(request, tmp_path):
    def saved(dataset):
        if request.param == "parquet":
            dataset.to_parquet(tmp_path / "a.parquet")
        else:
            dataset.save_to_disk(tmp_path)
        return tmp_path

    return saved


def fields(folder):
    source = open_source(folder)
    (facts,) = partitions(source)
    return [as_json(row.record.fields) for row in source.rows(facts, None)]


def test_trls_vision_format_after_map_has_its_pictures_and_its_texts(save):
    def chat(row):
        asked = [{"type": "image"}, {"type": "text", "text": "Which/colour?"}]
        told = [{"type": "text", "text": row["colour"]}]
        messages = [{"role": "user", "content": asked}, {"role": "assistant", "content": told}]
        return {"messages": messages, "images": [Image.new("RGB", (9, 9), row["colour"])]}

    mapped = Dataset.from_dict({"colour": ["red", "blue"]}).map(chat)
    assert "Json" in str(mapped.features)
    assert spoken(results(save(mapped))) == [
        [("user", 0, "Which/colour?"), ("assistant", colour)] for colour in ("red", "blue")
    ]


def test_json_values_at_any_depth_are_what_datasets_gives(save):
    values = [{"a": [1, None, {"b": "é"}]}, ["x", 2.5], "plain", "[not JSON", True, 3]
    rows = [{"query": "q", "answer": "a", "top": v, "in": [{"deep": [v]}]} for v in values]
    texts = dict.fromkeys(["query", "answer"], Value("string"))
    features = Features({**texts, "top": Json(), "in": LargeList({"deep": List(Json())})})
    dataset = Dataset.from_list(rows, features)
    assert fields(save(dataset)) == list(dataset) == rows


def test_a_class_label_is_its_name_and_minus_one_is_none(save):
    label = ClassLabel(names=NAMES)
    rows = [{"query": "q", "answer": n, "in": {"tags": [n, 0]}} for n in (1, 2, -1)]
    features = Features({"query": Value("string"), "answer": label, "in": {"tags": List(label)}})
    folder = save(Dataset.from_list(rows, features))
    assert [row["in"]["tags"] for row in fields(folder)] == [[n, "cat"] for n in ("dog", "7", None)]
    taught = [[("user", "q"), ("assistant", name)] for name in ("dog", "7")]
    assert spoken(results(folder)) == [*taught, "empty_text"]


def test_features_as_older_versions_spell_them(tmp_path):
    label = {"_type": "ClassLabel", "names": NAMES}
    features = {
        "answer": label,
        "listed": [{"kind": label}],
        "things": {"_type": "Sequence", "feature": {"kind": label}},
        "query": label,  # as left by a tool that has since replaced the column
    }
    rows = [
        {"query": "q", "answer": n, "listed": [{"kind": 1}], "things": {"kind": [1, 0]}}
        for n in (0, 3)
    ]
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.Table.from_pylist(rows, metadata=metadata), tmp_path / "a.parquet")
    named = {"answer": "cat", "listed": [{"kind": "dog"}], "things": {"kind": ["dog", "cat"]}}
    assert fields(tmp_path)[0] == {"query": "q", **named}
    assert results(tmp_path)[1].detail.endswith("is class 3, and there are 3 names")


def test_parquets_own_json_type_needs_no_features(tmp_path):
    parts = ['[{"type": "text", "text": "a"}]', '{"text": "a", "text": "b"}', '{"text": "cu']
    table = pa.table({"query": ["q"] * 3, "answer": pa.array(parts, pa.json_())})
    pq.write_table(table, tmp_path / "a.parquet")
    assert spoken(results(tmp_path)) == [[("user", "q"), ("assistant", "a")], *["broken_line"] * 2]
