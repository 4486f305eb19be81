import pytest
from datasets.data_files import SPLIT_KEYWORDS

from mm_assets.errors import ShardError
from mm_assets.sources.identity import doubtful_split_names, held_out_split
from mm_assets.sources.layouts.questions import Questions
from mm_assets_tests.kit.corpus import questions, write_rows
from mm_assets_tests.kit.validation import results


@pytest.mark.parametrize(
    "form",
    [
        "{}.jsonl",
        "data/{}-00000-of-00002-3fa9c1.parquet",
        "data/a_{}-00000-of-00002-3fa9c1.parquet",
        "{}/0.parquet",
        "default/partial-{}/0000.parquet",
        "split={}/part-0.snappy.parquet",
        "{}2017/0.tar",
        "coco_{}2017.json.gz",
    ],
)
def test_each_word_of_datasets_names_its_split(form):
    for split, words in SPLIT_KEYWORDS.items():
        paths = [form.format(spelled) for word in words for spelled in (word, word.upper())]
        assert set(map(held_out_split, paths)) == {None if split == "train" else str(split)}
        assert doubtful_split_names(paths[:1]) == {}


@pytest.mark.parametrize(
    ("shard", "split"),
    [
        ("testmini-00000-of-00001.parquet", "test"),
        ("refcoco_testA.json", "test"),
        ("dog_training_test.jsonl", "test"),
        ("test/dog_training.jsonl", "test"),
        ("test/blood_test_reports.jsonl", "test"),
        ("Chess/dev/0.parquet", "validation"),
        ("test/train.json", None),
        ("eval/training.json", None),
        ("dev/train/0.json", None),
        ("driving_test/train.json", None),
        ("train_val.json", None),
        ("latest/contest_values.json", None),
        ("Unit test repair/0.parquet", None),
    ],
)
def test_the_nearest_name_decides(shard, split):
    assert (held_out_split(shard), doubtful_split_names([shard])) == (split, {})


@pytest.mark.parametrize(
    ("shard", "name", "twin", "no_twin"),
    [
        (
            "a/v2_val2014_qa.json",
            "v2_val2014_qa.json",
            "a/v2_train2014_qa.json",
            "v2_train_qa.json",
        ),
        ("my_eval_5k.csv", "my_eval_5k.csv", "my_training_90k.csv", "train.csv"),
        ("coco_test/0.tar", "coco_test", "coco_train/0.tar", "coco/train.tar"),
        ("train_stop_test.csv", "train_stop_test.csv", "train_stop_train.csv", "train_stop.csv"),
    ],
)
def test_an_ambiguous_name_is_settled_by_its_twin_for_training(shard, name, twin, no_twin):
    assert held_out_split(shard)
    assert doubtful_split_names([shard, no_twin]) == {shard: name}
    assert doubtful_split_names([shard, twin]) == {}


def test_an_ambiguous_name_fails_its_shard_where_names_would_count(tmp_path):
    write_rows(tmp_path / "blood_test_reports.jsonl", questions(2))
    with pytest.raises(ShardError, match=r"^blood_test_r.*splits=true.* test, .*splits=false"):
        results(tmp_path)
    for settings in {"source_splits": True}, {"source_splits": False}, {"layout": Questions.name}:
        assert len(results(tmp_path, **settings)) == 2
