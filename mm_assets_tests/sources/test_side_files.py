import json
import shutil

import fsspec
import pytest
from datasets import Dataset, DatasetDict, load_dataset, load_from_disk

from mm_assets.errors import ShardChanged, ShardError, SourceError
from mm_assets.store.store import marker_bytes
from mm_assets_tests.kit.corpus import questions, write_rows
from mm_assets_tests.kit.validation import answered, open_source, results, spoken


def listed(location):
    source = open_source(location)
    return [shard.path for shard in source.shards()], list(source.skipped)


def spoil(row):
    return {"answer": "Scratch."}


@pytest.fixture
def saved(tmp_path):
    splits = {name: Dataset.from_list(questions(3)) for name in ("train", "test")}
    DatasetDict(splits).save_to_disk(tmp_path)
    load_from_disk(tmp_path).map(spoil).shuffle(seed=0)
    assert len(list(tmp_path.glob("train/cache-*.arrow"))) == 2
    return tmp_path


@pytest.mark.parametrize("scheme", ["", "memory:/"])
def test_a_saved_dataset_is_its_listed_files_alone(saved, scheme):
    if scheme:
        fsspec.filesystem("memory").put(f"{saved}/", f"{scheme}{saved}", recursive=True)
    shards = [f"{split}/data-00000-of-00001.arrow" for split in ("test", "train")]
    assert listed(f"{scheme}{saved}") == (shards, [])
    assert spoken(results(f"{scheme}{saved}/train")) == answered(3)


def test_what_an_earlier_save_or_the_user_left_there_is_named(saved):
    DatasetDict(train=Dataset.from_list(questions(4))).save_to_disk(saved, num_shards={"train": 2})
    write_rows(saved / "train/export.jsonl", questions(1))
    assert spoken(results(saved)) == answered(4)
    left = ["test/data-00000-of-00001.arrow", "train/data-00000-of-00001.arrow"]
    assert listed(saved)[1] == [*left, "train/export.jsonl"]


def test_a_listed_file_that_is_missing_fails(saved):
    (saved / "train/data-00000-of-00001.arrow").unlink()
    with pytest.raises(ShardError, match=r"^train/data-00000-of-00001\.arrow is missing"):
        results(saved)


def test_the_cache_of_datasets_is_read_without_its_scratch_files(tmp_path):
    rows = str(write_rows(tmp_path / "rows.jsonl", questions(3)))
    load_dataset("json", data_files=rows, cache_dir=tmp_path / "cache").map(spoil)
    (scratch,) = tmp_path.glob("**/cache-*.arrow")
    assert spoken(results(tmp_path / "cache")) == answered(3)
    assert listed(tmp_path / "cache")[1] == []
    shutil.copy(scratch, tmp_path)
    assert scratch.name in listed(tmp_path)[0]


def test_a_store_inside_a_source_is_not_read_but_a_shops_store_json_hides_nothing(tmp_path):
    for folder, marker in ("old", marker_bytes(1)), ("shop", b'{"format": "large"}'):
        write_rows(tmp_path / folder / "data/rows.parquet", questions(1))
        (tmp_path / folder / "store.json").write_bytes(marker)
    assert listed(tmp_path) == (["shop/data/rows.parquet"], ["shop/store.json"])
    with pytest.raises(SourceError, match="is a store"):
        listed(tmp_path / "old")


def describe(folder, **entries):
    (folder / "dataset_info.json").write_text(json.dumps(entries))


@pytest.mark.parametrize("file_name", ["sub/a.json", "./sub/a.json", "sub", "sub/", ".", None])
def test_a_description_names_a_shard_or_its_folder(tmp_path, file_name):
    shard = write_rows(tmp_path / "sub/a.json", [{"asked": "Question 0?", "told": "Answer 0."}])
    columns = {"prompt": "asked", "response": "told"}
    describe(
        tmp_path,
        mine={"file_name": file_name or str(shard), "columns": columns},
        other={"file_name": "su", "formatting": "sharegpt"},
        remote={"hf_hub_url": "someone/something"},
    )
    assert spoken(results(tmp_path)) == answered(1)
    assert listed(tmp_path)[1] == []


def test_a_changed_description_is_read_again_whatever_is_remembered(tmp_path):
    shard = write_rows(tmp_path / "data/a.json", [{"x": "One", "y": "Two"}])
    seen = []
    for prompt, response in "xy", "yx":
        entry = {"file_name": "a.json", "columns": {"prompt": prompt, "response": response}}
        describe(shard.parent, mine=entry)
        source = open_source(shard, tmp_path / "memo")
        seen.append(source.inspect("a.json"))
        (row,) = source.rows(seen[-1], None)
        assert row.conversation().messages[0].parts == ({"x": "One", "y": "Two"}[prompt],)
    with pytest.raises(ShardChanged, match=r"dataset_info\.json"):
        list(source.rows(seen[0], None))


def test_descriptions_that_disagree_or_are_damaged_fail_the_shard(tmp_path):
    write_rows(tmp_path / "a.json", questions(1))
    describe(tmp_path, sft={"file_name": "a.json"}, dpo={"file_name": "a.json", "ranking": True})
    with pytest.raises(ShardError, match=r"^a\.json is described in different ways by 'sft' and"):
        results(tmp_path)
    (tmp_path / "dataset_info.json").write_text('{"sft": {"file_name": "a.json"},}')
    with pytest.raises(ShardError, match=r"dataset_info\.json, which is not JSON"):
        results(tmp_path)
