"""Splits, partitions, diffs and pictures of ordinary fine-tuning data, through whole builds."""

import hashlib
import shutil

import pytest

from mm_assets import ImageDataset, open_cache
from mm_assets.errors import ShardError, SourceError
from mm_assets.io.local import LocalFolder
from mm_assets.lineage.audit import audit
from mm_assets.lineage.diff import diff
from mm_assets.lineage.trace import trace
from mm_assets.sources.layouts import chat
from mm_assets_tests.kit.chats import Chats, said, warnings_of
from mm_assets_tests.kit.corpus import png, zebra_row

THIRDS = {"test_fraction": 0.3, "validation_fraction": 0.3}


@pytest.fixture
def chats(tmp_path):
    return Chats(tmp_path)


def rows(numbers):
    return [said(f"Question {number}?", f"Answer {number}.", id=number) for number in numbers]


def with_pictures(chats, numbers):
    for number in numbers:
        (chats.source / f"p{number}.png").write_bytes(png(100 + number, (32, 32)))
    return [row | {"image": f"p{row['id']}.png"} for row in rows(numbers)]


def splits(chats, **settings):
    manifest = chats.cache(**settings).manifest
    assert audit(str(chats.store), drift=False).faults == ()
    return dict(zip(manifest["id"].tolist(), manifest["split"], strict=True))


def test_one_conversation_in_each_layout_is_one_content_and_one_encoding(chats):
    asked, told = "Describe this image.", "A maze."
    chats.write("a.json", [said(f"<image>\n{asked}", told, images=["0.png"])])
    chats.write("b.jsonl", [{"texts": [{"user": asked, "assistant": told}], "images": ["0.png"]}])
    chats.write("c/d.jsonl", [{"question": asked, "answer": told, "image": "0.png"}])
    (chats.source / "metadata.csv").write_text(f"file_name,text\n0.png,{told}\n")
    cache = chats.cache()
    assert len(cache) == 4
    assert len({(i["content_id"], tuple(i["input_ids"].tolist()), i["split"]) for i in cache}) == 1
    assert chats.result["images_encoded"] == 1
    assert cache[0]["messages"] == [
        {
            "role": "user",
            "content": [{"type": "image", "index": 0}, {"type": "text", "text": asked}],
        },
        {"role": "assistant", "content": [{"type": "text", "text": told}]},
    ]
    assert cache[0]["taught_messages"] == [False, True]


def test_metadata_reaches_items_and_the_manifest(chats):
    chats.write(
        "a.json",
        [
            said("a", "b", id=2**60 + 1, split="x"),
            said("c", "d", id="s", good=True),
            said("e", "f"),
        ],
    )
    cache = chats.cache(test_fraction=0, validation_fraction=0)
    assert [item["metadata"] for item in cache] == [
        {"id": 2**60 + 1, "split": "x"},
        {"id": "s", "good": True},
        {},
    ]
    manifest = cache.manifest
    assert manifest["id"].tolist()[:2] == [2**60 + 1, "s"]
    assert (manifest["split"][0], manifest["metadata.split"][0]) == ("train", "x")
    assert (manifest["dataset"][0], cache[0]["dataset"]) == ("default", "default")


def test_a_sources_own_splits_are_kept_and_not_drawn_again(chats):
    chats.write("train.jsonl", rows(range(10))).write("test/a.json", rows(range(10, 13)))
    found = splits(chats, **THIRDS)
    assert [number for number, split in found.items() if split == "test"] == [10, 11, 12]
    assert list(found.values()).count("validation") == 3
    (chats.source / "test").rename(chats.source / "benchmark")
    assert splits(chats, **THIRDS) == found
    (chats.source / "benchmark").rename(chats.source / "test")
    assert [splits(chats, source_splits=False, **THIRDS)[n] for n in (10, 11, 12)].count(
        "test"
    ) == 1


def test_a_trained_row_that_turns_up_in_a_test_file_is_held_out_and_told_of(chats):
    chats.write("train.jsonl", rows(range(5)))
    trained = next(number for number, split in splits(chats).items() if split == "train")
    chats.write("test.jsonl", rows([trained]))
    manifest = chats.cache().manifest
    assert manifest[manifest["id"] == trained]["split"].tolist() == ["test", "test"]
    assert chats.result["groups_left_train"] == 1
    assert warnings_of(chats.result) == {"group_in_held_out_file": 1}
    assert audit(str(chats.store), drift=False).faults == ()


@pytest.mark.parametrize("unit", ["group", "images"])
def test_renaming_or_copying_a_config_moves_no_row(project, unit):
    def by_content():
        result = project.build(split_unit=unit, **THIRDS)
        assert result["groups_left_train"] == 0
        manifest = open_cache(project.store).manifest
        return set(zip(manifest["content_id"], manifest["split"], strict=True))

    before = by_content()
    (project.source / "Chess").rename(project.source / "Draughts")
    shutil.copytree(project.source / "Maze & Co", project.source / "A copy")
    assert by_content() == before
    assert audit(str(project.store), drift=False).faults == ()


def test_diff_follows_content_when_rows_shift(chats):
    old = with_pictures(chats, range(12))
    first = chats.write("a.json", old).build(**THIRDS)["release"]
    edited = {**old[7], "messages": said("Question 7?", "Another.")["messages"]}
    new = [*old[:2], *with_pictures(chats, [50]), *old[2:7], edited, *old[8:11], said("?", "")]
    chats.write("a.json", new).build(**THIRDS)
    found = diff(str(chats.store), first, "current")
    assert [one.row for one in found.added] == [2]
    assert [(one.row, one.rejected) for one in found.removed] == [(11, None)]
    assert [(one.row, one.aspects) for one in found.changed] == [(8, ["text", "tokens"])]
    assert (found.moved, found.unchanged) == ([], 10)


def feature_files(chats):
    return {path.name for path in (chats.store / "data/encoded_cache").iterdir()}


@pytest.mark.slow
def test_a_large_file_is_cut_and_an_edit_spares_the_other_partitions(chats):
    listed = with_pictures(chats, range(60))
    cache = chats.write("a.json", listed).cache(partition_rows=8)
    assert cache.manifest["cache_shard"].nunique() == chats.result["partitions"] > 3
    assert cache.manifest["row"].tolist() == cache.manifest["id"].tolist() == list(range(60))
    assert cache.images(cache[57])[0].tobytes() == chats.picture("p57.png").tobytes()
    before = feature_files(chats)

    listed[30]["messages"][1]["content"] = "Mended."
    chats.write("a.json", listed)
    assert audit(str(chats.store)).source == "drifted"
    result = chats.build(partition_rows=8)
    assert result["images_encoded"] == 0
    assert 1 <= result["partitions_built"] <= 2

    result = chats.write("a.json", [*with_pictures(chats, [99]), *listed]).build(partition_rows=8)
    assert result["images_encoded"] == 1
    assert len(feature_files(chats) - before) <= len(before) / 3
    report = audit(str(chats.store), deep=True)
    assert (report.faults, report.source) == ((), "unchanged")
    last = trace(str(chats.store), open_cache(chats.store)[60]["sample_id"])
    assert (last.row, last.layout) == (60, "messages")
    assert last.source.sha256 == hashlib.sha256((chats.source / "a.json").read_bytes()).hexdigest()


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_reading_a_picture_costs_the_same_however_long_the_file(chats, monkeypatch, name):
    padded = [row | {"image": "2.png", "notes": ["x" * 2000]} for row in rows(range(600))]
    cache = chats.write(name, padded).cache()
    cache.images(cache[0])
    read, lengths = LocalFolder.read, []
    monkeypatch.setattr(
        LocalFolder, "read", lambda s, p, a, b: lengths.append(b - a) or read(s, p, a, b)
    )
    assert cache.images(cache[599])[0].size == (64, 64)
    assert sum(lengths) < (chats.source / name).stat().st_size / 5

    chats.write(name, padded[1:])
    with pytest.raises(ShardError, match=f"^{name} has changed since the release was built"):
        cache.images(cache[599])


def test_pictures_by_role_need_not_come_in_order(chats):
    row = said("<image>", "<image>", "<image>", "ok", images=["0.png", "1.png", "2.png"])
    cache = chats.write("a.json", [row]).cache()
    sizes = {
        role: [image.size for image, _ in ImageDataset(cache, role)]
        for role in ("observation", "generated_state")
    }
    assert sizes == {"observation": [(150, 70), (64, 64)], "generated_state": [(60, 100)]}
    assert cache[0]["generated_image_token_counts"].tolist() == [6]
    assert audit(str(chats.store), deep=True).faults == ()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([], r"^The source has no rows in a\.jsonl"),
        (
            [said("<image>", "a"), said("<image>", "b"), said("a", "")],
            r"^placeholder_mismatch rejects 2 of 3 rows\. Check image_placeholder",
        ),
    ],
)
def test_a_source_that_gives_no_sample_fails_and_publishes_nothing(chats, content, message):
    with pytest.raises(SourceError, match=message):
        chats.write("a.jsonl", content).build()
    assert not (chats.store / "current").exists()


def test_the_deep_audit_passes_a_row_with_a_picture_that_nothing_refers_to(project):
    project.write("Spare/0.parquet", [zebra_row(50, question="No reference.")])
    assert warnings_of(project.build()) == {"unreferenced_picture": 1}
    assert audit(str(project.store), deep=True).faults == ()


def test_a_release_keeps_the_pictures_of_rows_that_a_later_version_rejects(chats, monkeypatch):
    chats.write("in/a.json", [said("q", "a", images=["1.png", "2.png"], hint="Unread.")])
    with monkeypatch.context() as earlier:
        earlier.setattr(chat, "require_all_read", lambda *_: None)
        chats.build()
    shutil.rmtree(chats.store / "scratch/memo")
    cache = open_cache(chats.store)
    assert [image.size for image in cache.images(cache[0])] == [(60, 100), (64, 64)]
    assert audit(str(chats.store)).source == "unchanged"


def test_each_dataset_and_evaluation_set_has_its_own_templates(chats, tmp_path):
    tables = {name: tmp_path / f"{name}.csv" for name in ("sums", "bench")}
    tables["sums"].write_text("x,y,total\n1,2,3\n2,2,4\n")
    tables["bench"].write_text("left,right\n2,2\n")
    sums = {"source": str(tables["sums"]), "prompt_template": "{{ x }} + {{ y }}?"}
    bench = {"source": str(tables["bench"]), "prompt_template": "{{ left }} + {{ right }}?"}
    chats.write("a.json", [said("q", "a")])

    def replies(template):
        datasets = {"sums": sums | {"reply_template": template}}
        cache = chats.cache(
            datasets=datasets, eval_sets=[bench], test_fraction=0, validation_fraction=0
        )
        return [item["messages"][1]["content"][0]["text"] for item in cache]

    assert replies("{{ total }}") == ["a", "3"]
    assert replies("It is {{ total }}.") == ["a", "It is 3."]
