"""What is purged stays gone, whatever then happens to the source."""

import base64
import io
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from mm_assets import open_cache
from mm_assets.cli.commands.build import run_and_print
from mm_assets.errors import ShardError, StoreError
from mm_assets.lineage.audit import audit
from mm_assets.lineage.takedown.exclude import exclude
from mm_assets.lineage.takedown.purge import purge
from mm_assets.lineage.takedown.sightings import find_picture
from mm_assets.sources.pictures import sketches
from mm_assets_tests.kit.chats import said
from mm_assets_tests.kit.clip_chats import remux
from mm_assets_tests.kit.clips import write_clip
from mm_assets_tests.kit.corpus import png
from mm_assets_tests.kit.pages import Page
from mm_assets_tests.kit.stores import holders

NAME, TEXT = "zoë-bloggs.png", "Jo Bloggs of Quince Lane"
ENDING = b"-bloggs.png"
"""Of the name, however its first letters are spelled."""
PICTURE = png(77, (90, 90))
HERS = said(f"Is this {TEXT}?", "Yes.", images=[f"people/{NAME}"])
OTHERS = [said("And this?", "A maze.", images=["1.png"]), said("Count.", "1, 2, 3.")]
ALL_TRAIN = {"test_fraction": 0, "validation_fraction": 0}


@pytest.fixture
def chats(new_chats, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chats = new_chats(tmp_path).write("a.jsonl", [HERS, *OTHERS])
    (chats.source / "people").mkdir()
    for path in (chats.source / "people" / NAME, tmp_path / "sent.png"):
        path.write_bytes(PICTURE)
    return chats


def take_down(chats):
    exclude(str(chats.store), [str(chats.folder / "sent.png")], [], "Asked for")
    return purge(str(chats.store), apply=True)


def delete_picture(chats):
    (chats.source / "people" / NAME).unlink()


def assert_gone(chats):
    """From the report that a user asks for, and then from every byte of the store."""
    page = Page(chats).path.read_text()
    report = audit(str(chats.store))
    assert (NAME in page, TEXT in page, report.faults, report.excluded.files) == (
        False,
        False,
        (),
        [],
    )
    sketch = sketches.sketch_of(
        sketches.thumbnail_of(Image.open(io.BytesIO(PICTURE)).convert("RGB"))
    )
    assert holders(chats.store, [ENDING, TEXT.encode(), sketch.encode()]) == []


@pytest.mark.parametrize("then", ["kept", "deleted", "deleted and moved", "deleted and reworded"])
def test_nothing_of_a_purged_row_comes_back(chats, then):
    chats.build(**ALL_TRAIN)
    assert holders(chats.store / "scratch/memo", [ENDING])
    take_down(chats)
    if "deleted" in then:
        delete_picture(chats)
    if "moved" in then:
        (chats.source / "a.jsonl").unlink()
        chats.write("b.jsonl", [*OTHERS, HERS])
    if "reworded" in then:
        chats.write("a.jsonl", [said(f"{TEXT}, is it?", "So.", images=HERS["images"]), *OTHERS])
    result = chats.build(**ALL_TRAIN)
    assert (result["left_out"], result["rejected"]) == ({"excluded": 1}, 0)
    assert_gone(chats)
    assert chats.build(**ALL_TRAIN)["shards_built"] == 0


def test_nor_if_the_purge_could_not_reach_the_source(chats):
    chats.build(**ALL_TRAIN)
    away = chats.source.rename(chats.folder / "away")
    take_down(chats)
    away.rename(chats.source)
    delete_picture(chats)
    chats.write("a.jsonl", [*OTHERS, HERS]).build(**ALL_TRAIN)
    assert_gone(chats)


def test_nor_if_the_picture_was_deleted_first(chats):
    chats.build(**ALL_TRAIN)
    delete_picture(chats)
    chats.build(**ALL_TRAIN)
    assert holders(chats.store / "data/split_manifest", [ENDING])
    assert len(take_down(chats).withdrawn) == 2
    assert_gone(chats)


def test_nor_if_an_embedded_picture_is_emptied(chats):
    def write(picture):
        images = [picture and {"bytes": picture, "path": NAME}, {"bytes": png(1), "path": None}]
        rows = {"question": [f"Is this {TEXT}?", "And?"], "answer": ["Yes.", "No."]}
        pq.write_table(pa.table(rows | {"image": images}), chats.source / "a.parquet")

    (chats.source / "a.jsonl").unlink()
    write(PICTURE)
    chats.build(**ALL_TRAIN)
    take_down(chats)
    write(None)
    assert chats.build(**ALL_TRAIN)["left_out"] == {"excluded": 1}
    assert_gone(chats)


def test_nor_if_the_row_cannot_be_read_without_its_picture(chats):
    def write(pictures):
        chats.write("a.jsonl", [said(f"<image>Is this {TEXT}?", "Yes.", images=pictures), *OTHERS])

    write(HERS["images"])
    chats.build(**ALL_TRAIN)
    take_down(chats)
    write([])
    assert chats.build(**ALL_TRAIN)["rejected"] == 1
    assert_gone(chats)


def test_rejected_rows_that_hold_the_picture_go_and_other_rejects_stay(chats):
    rejected = [
        said(f"Is this {TEXT}?", " ", images=HERS["images"]),
        said(f"Which is {TEXT}?", "The first.", images=[*HERS["images"], "absent-1.png"]),
        said("Whose is this?", "Mine.", images=["absent-2.png"]),
        said("An innocent question?", " ", images=["1.png"]),
    ]
    chats.write("a.jsonl", [*rejected, *OTHERS]).build(**ALL_TRAIN)
    found = find_picture(str(chats.store), str(chats.folder / "sent.png")).samples
    assert [(one.row, *one.releases.values()) for one in found] == [
        (0, "rejected"),
        (1, "rejected"),
    ]
    exclude(str(chats.store), [str(chats.folder / "sent.png")], [], "Asked for")
    assert TEXT not in Page(chats).path.read_text()
    assert audit(str(chats.store)).excluded.releases

    successor = take_down(chats).successor

    assert_gone(chats)
    assert chats.build(**ALL_TRAIN)["release"] == successor
    delete_picture(chats)
    cache = chats.cache(**ALL_TRAIN)
    assert (list(cache.left_out["row"]), list(cache.rejects["row"])) == ([0, 1], [2, 3])
    assert "absent-2.png" in cache.rejects["detail"][0]
    assert "An innocent question?" in Page(chats).path.read_text()
    assert_gone(chats)


def test_an_evaluation_set_that_has_the_picture_leaves_no_sketch(chats):
    (benchmark := chats.folder / "benchmark").mkdir()
    (benchmark / NAME).write_bytes(PICTURE)
    (benchmark / "rows.jsonl").write_text(json.dumps({"question": f"{TEXT}?", "image": NAME}))
    settings = ALL_TRAIN | {"eval_sets": [str(benchmark)]}
    chats.build(**settings)
    take_down(chats)
    chats.write("a.jsonl", [*OTHERS, HERS]).build(**settings)
    assert_gone(chats)


def test_the_audit_fails_on_each_kind_of_file_that_comes_back(chats):
    chats.write("b.jsonl", [said(f"{TEXT}?", "Yes.", images=[*HERS["images"], "absent.png"])])
    chats.build(**ALL_TRAIN)
    backup = shutil.copytree(chats.store, chats.folder / "backup")
    take_down(chats)
    names = holders(backup, [ENDING, TEXT.encode(), b"absent.png"])
    names = [name for name in names if not name.startswith("data/split_manifest")]
    assert {name.split("/")[1] for name in names} == {"validated_rows", "tokenized_rows", "memo"}
    for name in names:
        shutil.copy(backup / name, chats.store / name)
        (fault,) = audit(str(chats.store), drift=False).faults
        assert name in fault.fault
        purge(str(chats.store), apply=True)
    assert_gone(chats)


@pytest.mark.slow
def test_dagsters_history_loses_the_name_and_never_gets_it_again(chats):
    def fail():
        delete_picture(chats)
        with pytest.raises(ShardError, match="none is found"):
            run_and_print(lambda: chats.resolved(**ALL_TRAIN), None, True)
        (chats.source / "people" / NAME).write_bytes(PICTURE)

    chats.write("a.jsonl", [HERS]).write("b.jsonl", OTHERS)
    run_and_print(lambda: chats.resolved(**ALL_TRAIN), None, True)
    fail()
    assert holders(chats.store / "dagster", [ENDING])
    take_down(chats)
    assert holders(chats.store, [ENDING]) == []
    fail()
    assert holders(chats.store / "dagster", [ENDING]) == []
    run_and_print(lambda: chats.resolved(**ALL_TRAIN), None, True)
    assert audit(str(chats.store)).faults == ()


def test_other_rows_that_lack_a_picture_are_not_taken_for_a_purged_one(chats):
    def caption(path):
        return {"text": "A photo.", "image": path}

    chats.write("a.jsonl", [caption(f"people/{NAME}"), caption("absent.png"), caption("1.png")])
    chats.write("b/c.jsonl", [said("Who?", "No one.", images=HERS["images"]), *OTHERS])
    (chats.source / "b/people").mkdir()
    for name in ("1.png", f"people/{NAME}"):
        shutil.copy(chats.source / "1.png", chats.source / "b" / name)
    chats.build(**ALL_TRAIN)
    take_down(chats)
    delete_picture(chats)
    (chats.source / "b/people" / NAME).unlink()
    cache = chats.cache(**ALL_TRAIN)
    assert list(cache.left_out["shard"]) == ["a.jsonl"]
    assert list(cache.rejects["reason"]) == ["missing_image"] * 2
    assert_gone(chats)


def test_a_row_whose_metadata_carries_the_picture_goes_with_it(new_chats, tmp_path):
    Image.open(io.BytesIO(small := png(77, (12, 12)))).save(copy := io.BytesIO(), "BMP")
    same, alike, other = (
        base64.b64encode(one).decode() for one in (small, copy.getvalue(), png(78, (12, 12)))
    )
    carried = [
        same,
        {"sizes": [f"data:image/bmp;base64,{alike}"]},
        base64.encodebytes(small).decode(),
        f'<img src="data:image/png;base64,{same}">',
        other,
    ]
    rows = [said(f"Row {n}?", "Yes.", thumbnail=one) for n, one in enumerate(carried)]
    chats, sent = new_chats(tmp_path).write("a.jsonl", rows), tmp_path / "sent.png"
    store, needles = str(chats.store), [same[20:70].encode(), alike[80:130].encode()]
    sent.write_bytes(small)

    def is_gone():
        report = audit(store)
        assert (report.faults, report.excluded.files) == ((), [])
        assert [item["metadata"] for item in open_cache(store, "all")] == [{"thumbnail": other}]
        return holders(chats.store, needles, pictures=False) == []

    settings = ALL_TRAIN | {"ignore_fields": ["thumbnail"], "keep_columns": ["thumbnail"]}
    chats.build(**settings)
    assert all(holders(chats.store, [one], pictures=False) for one in needles)
    assert [one.row for one in find_picture(store, str(sent)).samples] == [0, 1, 2, 3]
    assert exclude(store, [str(sent)], [], "Asked for").in_current == 4
    with pytest.raises(StoreError, match="4 excluded samples"):
        open_cache(store)
    purge(store, apply=True)
    assert is_gone()

    chats.write("b.jsonl", [said("New?", "Yes.", thumbnail=alike)])
    assert chats.build(**settings)["left_out"] == {"excluded": 5}
    assert is_gone()


@pytest.mark.slow
def test_a_row_whose_metadata_carries_the_clip_goes_with_it(new_chats, tmp_path):
    write_clip(sent := tmp_path / "sent.mp4", frames=8)
    write_clip(tmp_path / "other.mp4", frames=6)
    remux(sent, tmp_path / "alike.mkv")
    same, alike, other = (
        base64.b64encode((tmp_path / name).read_bytes()).decode()
        for name in ("sent.mp4", "alike.mkv", "other.mp4")
    )
    carried = [same, f'<video src="data:video/x-matroska;base64,{alike}">', other]
    rows = [said(f"Row {n}?", "Yes.", preview=one) for n, one in enumerate(carried)]
    chats = new_chats(tmp_path).write("a.jsonl", rows)
    store, needles = str(chats.store), [same.encode(), alike.encode()]

    def is_gone():
        report = audit(store)
        assert (report.faults, report.excluded.files) == ((), [])
        assert [item["metadata"] for item in open_cache(store, "all")] == [{"preview": other}]
        return holders(chats.store, needles, pictures=False) == []

    settings = ALL_TRAIN | {"ignore_fields": ["preview"], "keep_columns": ["preview"]}
    chats.build(**settings)
    assert all(holders(chats.store, [one], pictures=False) for one in needles)
    assert [one.row for one in find_picture(store, str(sent), "video").samples] == [0, 1]
    assert exclude(store, [], [], "Asked for", videos=[str(sent)]).in_current == 2
    with pytest.raises(StoreError, match="2 excluded samples"):
        open_cache(store)
    purge(store, apply=True)
    assert is_gone()

    chats.write("b.jsonl", [said("New?", "Yes.", preview=alike)])
    assert chats.build(**settings)["left_out"] == {"excluded": 3}
    assert is_gone()
