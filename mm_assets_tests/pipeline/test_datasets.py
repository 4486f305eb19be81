"""Several datasets in one store, their weights, and the choice of samples."""

import json
import pickle
from collections import Counter

import pytest

from mm_assets import TokenBudgetSampler, open_cache
from mm_assets.errors import SettingsError, SourceError
from mm_assets.lineage.audit import audit
from mm_assets.lineage.diff import diff
from mm_assets.lineage.gc import collect
from mm_assets.lineage.trace import id_at, trace
from mm_assets_tests.kit.chats import Chats, said
from mm_assets_tests.kit.corpus import png
from mm_assets_tests.kit.pages import Page

ALL_TRAIN = {"test_fraction": 0, "validation_fraction": 0}
FILE = """
test_fraction = 0
validation_fraction = 0

[datasets.chats]
source = "source"
weight = 2.5
license = "mit"

[datasets.vqa]
source = "vqa/rows.json"
image_root = "photos"
columns = {prompt = "q", completion = "a"}
weight = 0.5
"""


@pytest.fixture
def chats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [said(f"Is it {n}?", "No. " * (n + 1), images=[f"{n}.png"], score=n) for n in range(4)]
    return Chats(tmp_path).write("rows.json", rows)


@pytest.fixture
def mixed(chats):
    """Its second dataset has a file of the same name, and shares one picture."""
    for folder in ("vqa", "photos"):
        (chats.folder / folder).mkdir()
    (chats.folder / "photos/shared.png").write_bytes((chats.source / "0.png").read_bytes())
    (chats.folder / "photos/own.png").write_bytes(png(9))
    rows = [{"q": "What?", "a": "That.", "image": name} for name in ("shared.png", "own.png")]
    (chats.folder / "vqa/rows.json").write_text(json.dumps(rows))
    (chats.folder / "mm-assets.toml").write_text(FILE)
    return chats


def test_each_dataset_is_read_and_weighed_in_its_own_way_and_a_shared_picture_encoded_once(mixed):
    cache = mixed.cache(source="")
    assert mixed.result["images_encoded"] == 5
    assert list(cache.manifest["dataset"]) == ["chats"] * 4 + ["vqa"] * 2
    assert cache.manifest["sample_id"].is_unique
    assert cache.images(cache[5])[0].size == (64, 64)
    report = audit(str(mixed.store), deep=True)
    assert (report.faults, report.source, report.samples_remade) == ((), "unchanged", 6)
    found = trace(str(mixed.store), id_at(str(mixed.store), "vqa:rows.json", 1))
    assert (found.dataset, found.source.location) == ("vqa", str(mixed.folder / "vqa/rows.json"))
    assert mixed.build(source="")["shards_built"] == 0

    (mixed.folder / "photos").rename(mixed.folder / "moved")
    moved = open_cache(mixed.store, image_root={"vqa": mixed.folder / "moved"})
    assert moved.images(moved[5])[0].size == (64, 64)
    (mixed.folder / "moved").rename(mixed.folder / "photos")

    def epoch(some, **options):
        drawn = [n for batch in TokenBudgetSampler(some.lengths, 500, **options) for n in batch]
        return Counter(some[n]["dataset"] for n in drawn)

    assert cache.weights == {"chats": 2.5, "vqa": 0.5}
    assert epoch(cache) == epoch(pickle.loads(pickle.dumps(cache))) == {"chats": 10, "vqa": 1}
    assert epoch(cache.select([0, 1, 4, 5])) == {"chats": 5, "vqa": 1}
    assert epoch(cache, weights={}) == {"chats": 4, "vqa": 2}
    (mixed.folder / "mm-assets.toml").write_text(FILE.replace("2.5", "1"))
    assert epoch(mixed.cache(source="")) == {"chats": 4, "vqa": 1}
    assert mixed.result["shards_built"] == 0


def test_adding_a_dataset_beside_the_source_keeps_its_ids_and_its_work(chats):
    before = chats.cache(**ALL_TRAIN)
    other = Chats(chats.folder / "other").write("rows.json", [said("Hi.", "Hello.")])
    after = chats.cache(**ALL_TRAIN, datasets={"more": {"source": str(other.source)}})
    assert (chats.result["shards_built"], chats.result["images_encoded"]) == (1, 0)
    assert set(before.manifest["sample_id"]) < set(after.manifest["sample_id"])


@pytest.mark.parametrize(
    ("datasets", "words"),
    [
        ({"a": {}}, "a has no source"),
        ({"a": {"source": "x", "licence": "mit"}}, "the key 'licence'; it takes"),
        ({"a": {"source": "x", "weight": -1}}, "weight: should be greater"),
        ({"a/b": {"source": "x"}}, "is no name"),
        ({"a": {"source": "s3://key:secret@bucket/x"}}, "credentials"),
        ({"default": {"source": "x"}}, "both name"),
    ],
)
def test_a_bad_table_is_refused_by_name(chats, datasets, words):
    with pytest.raises(SettingsError, match=words) as refusal:
        chats.build(datasets=datasets)
    assert "secret" not in str(refusal.value)


def test_what_is_left_out_at_first_is_never_encoded_and_what_was_encoded_never_again(chats):
    teaching = {"teacher_model": chats.model, "teacher_top_k": 2, **ALL_TRAIN}
    some = chats.cache(where="score >= 2 AND images = 1", **teaching)
    assert (chats.result["images_encoded"], chats.result["teacher_samples_scored"]) == (2, 2)
    assert (list(some.manifest["row"]), chats.result["left_out"]) == ([2, 3], {"where": 2})
    assert list(some.left_out["row"]) == [0, 1]
    assert audit(str(chats.store), deep=True).faults == ()
    assert chats.build(where="score >= 2 AND images = 1", **teaching)["shards_built"] == 0
    assert trace(str(chats.store), some.left_out["sample_id"][0]).left_out.reason == "where"
    assert Page(chats).report.left_out == 2

    chats.build(where="score = 3", **teaching)
    del some
    collect(str(chats.store), 0, apply=True, grace_hours=0)
    assert chats.build(where="score > 1", **teaching)["images_encoded"] == 0
    whole = chats.cache(**teaching)
    assert chats.result["images_encoded"] == 2
    longest = chats.cache(where=f"sequence_length >= {whole.lengths.max()}", **teaching)
    assert chats.result["shards_built"] == 0
    assert longest[0]["visual_codes_packed"].equal(whole[3]["visual_codes_packed"])
    removed = diff(str(chats.store), whole.release, "current").removed
    assert [(one.row, one.rejected) for one in removed] == [(n, "where") for n in range(3)]
    assert chats.build(**teaching)["release"] == whole.release


def test_where_compares_a_csv_files_numbers_as_numbers(tmp_path):
    chats = Chats(tmp_path)
    rows = "".join(f"Is it {n}?,No.,{n},{n > 9},{n}x\n" for n in (9, 10, 100))
    (chats.source / "rows.csv").write_text(f"prompt,completion,my score,good,row\n{rows}")
    where = """"my score" < 50 AND good AND "metadata.row" LIKE '1%'"""
    assert list(chats.cache(where=where).manifest["row"]) == [1]
    assert list(chats.cache(where=f"{where} AND COLUMNS('_tokens$') > 0").manifest["row"]) == [1]


BAD_CONDITIONS = [
    ("score >", SettingsError, "cannot be used"),
    ("true; SELECT 1", SettingsError, "cannot be used"),
    ("scroe > 1", SettingsError, r"no column scroe. Did you mean score\? The columns are score"),
    ("lenght < 5", SettingsError, r"\) cannot be used. There is no .* mean sequence_length\?"),
    ("metadata.score > 1", SettingsError, "There is no column metadata"),
    ('config = "Chess"', SettingsError, "A text goes in single quotes"),
    ("lowr(shard) = 'a'", SettingsError, "cannot be used. Scalar Function with name lowr"),
    ("score", SettingsError, "true or false of each sample"),
    ("EXISTS (FROM 'source/rows.json')", SettingsError, "cannot be used"),
    ("score > 9", SourceError, r"Every sample is left out \(4 where\)"),
]


def test_a_bad_condition_publishes_and_encodes_nothing(chats):
    for where, error, words in BAD_CONDITIONS:
        with pytest.raises(error, match=words):
            chats.build(where=where)
    assert not (chats.store / "current").exists()
    assert all(path.stat().st_size < 3000 for path in chats.store.glob("data/encoded_cache/*"))


def test_duplicates_are_counted_across_files_and_can_be_left_out(chats):
    chats.write("again.json", [said("Is it 1?", "No. No. ", images=["1.png"])] * 2)
    assert (len(chats.cache()), chats.result["duplicates"]) == (6, 2)
    cache = chats.cache(drop_duplicates=True)
    assert (chats.result["shards_built"], chats.result["left_out"]) == (0, {"duplicate": 2})
    assert len(cache) == cache.manifest["content_id"].nunique() == 4
    assert audit(str(chats.store)).faults == ()

    # The one that stays is the one with the most weight.
    same = {"source": str(chats.source)}
    datasets = {"a": same | {"weight": 0}, "b": same}
    cache = chats.cache(source="", datasets=datasets, drop_duplicates=True, **ALL_TRAIN)
    assert list(cache.manifest["dataset"]) == ["b"] * 4


def test_splits_are_drawn_among_the_samples_that_stay_and_stick_when_others_return(tmp_path):
    rows = [said(f"What is {n} squared?", str(n * n), n=n) for n in range(100)]
    chats, fractions = Chats(tmp_path).write("rows.json", rows), {"test_fraction": 0.2}
    some = chats.cache(where="n % 10 = 0", **fractions).manifest
    assert (some["split"] == "test").sum() == 2
    whole = chats.cache(**fractions).manifest
    assert (whole["split"] == "test").sum() == 20
    assert list(whole["split"][::10]) == list(some["split"])
    assert audit(str(chats.store)).faults == ()


def test_where_takes_a_string_of_digits_for_a_string(chats):
    chats.write("rows.json", [said(code, "So.", code=code) for code in ("007", "7", "1e1")])
    assert list(chats.cache(where="code IN ('7', '10')").manifest["code"]) == ["7"]
