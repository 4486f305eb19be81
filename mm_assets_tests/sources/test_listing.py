import zipfile

import pytest

from mm_assets.errors import ShardError, SourceError
from mm_assets_tests.kit.corpus import png, questions, tar_of, write_rows, write_shard, zebra_row
from mm_assets_tests.kit.validation import answered, open_source, results, spoken

STRAYS = {
    "options.json": (b'{\n  "demo": {"file_name": "a.json"}\n}', "has no row that can be"),
    "state.json": (b'{"_fingerprint": "f"}', "has the fields '_fingerprint', which fit no"),
    "labels.json": (b'["cat", "dog"]', "row 0 is a JSON string"),
    "scores.csv": (b"model,score\na,1\n", "has the fields 'model', 'score', which fit no"),
    "empty.tsv": (b"", "has no rows"),
    "code.tar": (tar_of({"a.c": b"", "b.c": b"", "a.h": b""}), "out of order"),
    "rows.jsonl.zst": (b"(\xb5/\xfd", "Unpack or convert it"),
    "part-2.XLSX": (b"PK", "Unpack or convert it"),
    "rows.zip": (b"PK", "Unpack or convert it"),
    "rows.tfrecord-00000-of-00002": (b"?", "Unpack or convert it"),
}


@pytest.fixture
def strays(tmp_path):
    for name, (data, _) in STRAYS.items():
        (tmp_path / name).write_bytes(data)
    return tmp_path


def test_a_stray_file_is_skipped_with_its_reason(strays):
    write_rows(strays / "a.json", questions(2))
    source = open_source(strays)
    assert [shard.path for shard in source.shards()] == ["a.json"]
    assert source.skipped.keys() == STRAYS.keys()
    assert [name for name, (_, why) in STRAYS.items() if why not in source.skipped[name]] == []


def test_a_source_of_strays_alone_lists_them_and_why(strays):
    with pytest.raises(SourceError, match="holds no shard") as failure:
        open_source(strays).shards()
    lines = str(failure.value).splitlines()[1:]
    for line, (name, (_, why)) in zip(lines, sorted(STRAYS.items()), strict=True):
        assert (line.split()[0], why in line) == (name, True)


@pytest.mark.parametrize("name", ["b.jsonl", "b.parquet"])
def test_a_kind_that_was_always_read_is_never_a_stray(tmp_path, name):
    write_rows(tmp_path / "a.json", questions(2))
    write_rows(tmp_path / name, [{"score": 1}])
    with pytest.raises(ShardError, match=f"^{name} has the fields 'score'"):
        results(tmp_path)


def test_a_newly_read_kind_beside_zebra_shards_is_skipped_unless_a_layout_is_set(tmp_path):
    shard = write_shard(tmp_path / "a.parquet", [zebra_row()])
    write_rows(tmp_path / "b.csv", questions(2))
    for settings, paths in ({}, ["a.parquet"]), ({"layout": "prompt"}, ["a.parquet", "b.csv"]):
        assert [one.path for one in open_source(tmp_path, **settings).shards()] == paths
    shard.unlink()
    assert spoken(results(tmp_path)) == answered(2)


@pytest.mark.parametrize(
    ("name", "spoil", "why"),
    [
        ("b.tar", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("b.tar", lambda data: data[:520], "truncated"),
        ("b.arrow", lambda data: data[:40], "truncated"),
        ("b.feather", lambda data: data[:-20], "truncated"),
        ("b.json", lambda data: data.replace(b":", b"", 1), "JSON array at row 0"),
        ("b.csv.gz", lambda data: data[:20], "damaged gzip"),
    ],
)
def test_damaged_data_fails_unless_it_lies_beside_zebra_shards(tmp_path, name, spoil, why):
    write_rows(tmp_path / "a.json", questions(2))
    path = write_rows(tmp_path / name, questions(2))
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ShardError, match=f"^{name} .*{why}"):
        results(tmp_path)
    write_shard(tmp_path / "c.parquet", [zebra_row()])
    assert [shard.path for shard in open_source(tmp_path).shards()] == ["c.parquet"]


def test_the_rows_of_a_skipped_file_are_counted_where_they_only_lack_a_layout(tmp_path):
    write_rows(tmp_path / "A/a.jsonl", questions(1))
    for kind, count in ("csv", 1500), ("json", 3), ("arrow", 20):
        write_rows(tmp_path / f"A/b.{kind}", [{"frage": "?", "antwort": "!"}] * count)
    (tmp_path / "pictures.tar").write_bytes(tar_of({"1.png": png(), "2.png": png()}))
    (tmp_path / "pictures.zip").write_bytes(b"PK")
    source = open_source(tmp_path)
    source.shards()
    assert source.skipped_rows() == {
        "A/b.arrow": ("A", 20),
        "A/b.csv": ("A", 1500),
        "A/b.json": ("A", 3),
        "pictures.tar": ("default", 0),
        "pictures.zip": ("default", 0),
    }


def test_pictures_that_are_still_packed_fail_their_shard_with_the_archives_name(tmp_path):
    write_rows(tmp_path / "metadata.jsonl", [{"file_name": "1.png", "text": "One."}])
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        archive.writestr("1.png", png())
    with pytest.raises(ShardError, match=r"No picture is read from photos\.zip: unpack"):
        results(tmp_path)
