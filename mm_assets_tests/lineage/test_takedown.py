"""exclude, trace --image and purge. What is gone is looked for in every file of the store."""

import base64
import hashlib
import io
import itertools
import json
import shutil
import sqlite3
from pathlib import Path

import dagster as dg
import pytest
from PIL import Image

from mm_assets import open_cache
from mm_assets.defs.history.instance import open_instance
from mm_assets.errors import SettingsError, StoreError
from mm_assets.lineage import gc
from mm_assets.lineage.audit import audit
from mm_assets.lineage.gc import collect
from mm_assets.lineage.takedown.exclude import exclude, read_list
from mm_assets.lineage.takedown.purge import purge
from mm_assets.lineage.takedown.sightings import find_picture
from mm_assets.store.formats.tables import read_table
from mm_assets.store.pins import write_pin
from mm_assets.store.releases import current_id
from mm_assets.store.store import Store
from mm_assets_tests.kit.chats import said
from mm_assets_tests.kit.corpus import png, saved
from mm_assets_tests.kit.crashes import build_with_fault
from mm_assets_tests.kit.pages import Page
from mm_assets_tests.kit.project import run_command
from mm_assets_tests.kit.stores import file_of, flip, holders, lasting_files
from mm_assets_tests.store.test_format_2 import copied

SECRET = "Jo Bloggs of Quince Lane"
ROWS = [
    said(f"Is this {SECRET}?", "Yes.", images=["0.png"], note=SECRET),
    said("And this?", "A maze.", images=["1.png"]),
    said("Compare.", f"One is {SECRET}.", images=["2.png", "0.png"]),
    said("Count.", "1, 2, 3."),
]
ALL_TRAIN = {"test_fraction": 0, "validation_fraction": 0}


@pytest.fixture
def chats(new_chats, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    other = [said("Last?", "A square.", images=["3.png"])]
    return new_chats(tmp_path).write("a.json", ROWS).write("b.json", other)


def take_down(chats, name="0.png", **options):
    return exclude(str(chats.store), [str(chats.source / name)], [], "Asked for", **options)


def traces_of(item):
    """The bytes that would give a sample away."""
    features = item["visual_codes_packed"].numpy().tobytes()
    extras = [
        one.view(-1).view(dtype=item["visual_codes_packed"].dtype)
        for one in item["extras"].values()
    ]
    ids = item["input_ids"].int().numpy().tobytes()
    return [
        SECRET.encode(),
        features[:64],
        features[-64:],
        ids,
        *(x.numpy().tobytes()[:64] for x in extras),
    ]


def test_an_exclusion_follows_the_content_and_can_be_undone_for_nothing(chats):
    whole = chats.build(**ALL_TRAIN)["release"]
    assert take_down(chats).in_current == 2
    assert audit(str(chats.store)).excluded.samples_listed == 2
    cache = chats.cache(**ALL_TRAIN)
    assert (chats.result["shards_built"], list(cache.left_out["row"])) == (0, [0, 2])
    assert cache.left_out["detail"][0].startswith("image ")
    assert SECRET not in Page(chats).path.read_text()
    take_down(chats, undo=True)
    assert chats.build(**ALL_TRAIN)["release"] == whole

    take_down(chats)
    exclude(str(chats.store), [], [cache[0]["sample_id"][:8]], "Wrong")
    chats.picture("0.png").save(chats.source / "back.bmp")
    chats.write("a.json", [said("New.", "So.", images=["back.bmp"]), *ROWS[::-1]])
    cache = chats.cache(taught_turns="last", **ALL_TRAIN)
    assert (list(cache.left_out["row"]), chats.result["images_encoded"]) == ([0, 2, 3, 4], 0)
    assert audit(str(chats.store)).faults == ()


def test_an_excluded_sample_stays_out_when_a_setting_rewords_it(project):
    project.build()
    gone = open_cache(project.store)[0]["sample_id"]
    exclude(str(project.store), [], [gone], "Wrong")
    project.build(answer_format=" So: {answer}")
    assert list(open_cache(project.store).left_out["sample_id"]) == [gone]


def test_a_picture_that_is_excluded_before_the_first_release_is_never_encoded(chats):
    take_down(chats)
    assert chats.build()["images_encoded"] == 2


@pytest.mark.slow
def test_the_commands_from_a_list_to_the_audits_word(chats):
    def command(*arguments, **options):
        return run_command(*arguments, "--store", chats.store, **options)

    chats.build_by_command(**ALL_TRAIN)
    item = open_cache(chats.store)[0]
    assert holders(chats.store / "scratch", []) == []
    assert holders(chats.store / "dagster", [SECRET.encode()]) == []
    listed = f"# Asked for\r\n\r\n0.png\r\n{open_cache(chats.store)[3]['sample_id']} \r\n"
    (chats.source / "list.txt").write_text(listed, encoding="utf-8-sig", newline="")
    assert "Give a --reason" in command("exclude", "--file", "source/list.txt", status=2).stderr
    assert (
        "cover 3 samples"
        in command("exclude", "--file", "source/list.txt", "--reason", "A|B").stdout
    )
    assert [one["kind"] for one in json.loads(command("exclude", "--list", "--json").stdout)] == [
        "image",
        "sample",
    ]
    before = lasting_files(chats.store)
    assert "A dry run" in command("purge").stdout
    assert lasting_files(chats.store) == before

    assert "cannot reach" in command("purge", "--apply").stdout

    assert holders(chats.store, traces_of(item)) == []
    assert "No excluded content remains" in command("audit").stdout
    assert "excluded: image" in command("trace", "--shard", "a.json", "--row", "2").stdout
    assert "purged" in command("trace", "--image", "source/0.png").stdout
    assert "withdrew" in command("releases").stdout


def test_purge_needs_no_source_and_a_later_build_brings_nothing_back(chats):
    settings = ALL_TRAIN | {"teacher_model": chats.model, "teacher_top_k": 4}
    first = chats.build(**settings)["release"]
    items = list(chats.cache(max_pixels=4096, min_pixels=1024, **settings))
    needles = [*traces_of(open_cache(chats.store, release=first)[0]), *traces_of(items[0])]
    needles.append(items[2]["visual_codes_packed"].numpy().tobytes()[:64])
    needles.append(items[0]["extras"]["teacher_logprobs"].numpy().tobytes())
    assert len(holders(chats.store, needles)) > 6
    take_down(chats)
    chats.source.rename(chats.folder / "away")

    done = purge(str(chats.store), apply=True)

    assert holders(chats.store, needles) == []
    assert len(done.withdrawn) == 2
    with pytest.raises(
        StoreError, match=rf"withdrawn .*\(Asked for\). Its successor is {done.successor}"
    ):
        open_cache(chats.store, release=first[:6])
    for item in open_cache(chats.store):
        (old,) = (one for one in items if one["sample_id"] == item["sample_id"])
        assert all(item[name].equal(old[name]) for name in ("input_ids", "visual_codes_packed"))
    assert purge(str(chats.store)).files == []
    (chats.folder / "away").rename(chats.source)
    report = audit(str(chats.store), deep=True)
    assert (report.faults, report.excluded.files) == ((), [])
    again = chats.build(max_pixels=4096, min_pixels=1024, **settings)
    assert (again["release"], again["shards_built"]) == (done.successor, 0)

    chats.write("a.json", ROWS[::-1])
    result = chats.build(**settings)
    assert (result["images_encoded"], result["left_out"]) == (0, {"excluded": 2})
    assert holders(chats.store, needles) == []
    assert audit(str(chats.store)).faults == ()
    take_down(chats, undo=True)
    assert (len(chats.cache(**settings)), chats.result["images_encoded"]) == (5, 2)


def test_a_second_purge_leaves_the_first_ones_work_and_names_the_last_successor(chats):
    first = chats.build(**ALL_TRAIN)["release"]
    chats.write("b.json", [said("Last?", "A square.", images=["3.png"]), said("More?", "No.")])
    chats.build(**ALL_TRAIN)
    for name in ("0.png", "3.png"):
        take_down(chats, name)
        last = purge(str(chats.store), apply=True).successor
    assert chats.build(**ALL_TRAIN)["shards_built"] == 0
    with pytest.raises(StoreError, match=last):
        open_cache(chats.store, release=first)


def test_purge_breaks_a_pin_or_a_reader_only_by_force(chats):
    cache = chats.cache()
    write_pin(Store(chats.store), "paper", cache.release)
    take_down(chats)
    before = lasting_files(chats.store)
    with pytest.raises(
        StoreError, match=r"(?s)pinned as paper.*open in a running process.*--force"
    ):
        purge(str(chats.store), apply=True)
    assert lasting_files(chats.store) == before
    purge(str(chats.store), apply=True, force=True)
    with pytest.raises(StoreError, match="was withdrawn"):
        open_cache(chats.store, release="paper")


@pytest.mark.slow
def test_a_kill_anywhere_leaves_a_whole_store_and_a_second_run_finishes(chats):
    first = chats.build(**ALL_TRAIN)["release"]
    needles = traces_of(open_cache(chats.store)[0])
    take_down(chats)
    kept = shutil.copytree(chats.store, chats.folder / "kept")
    for at in itertools.count(1, 3):
        shutil.rmtree(chats.store)
        shutil.copytree(kept, chats.store)
        status = build_with_fault(chats, "kill", at, "purge")
        if current_id(Store(chats.store)) == first:
            with pytest.raises(StoreError, match="2 excluded samples"):
                open_cache(chats.store)
        else:
            assert len(list(open_cache(chats.store))) == 3
        purge(str(chats.store), apply=True)
        report = audit(str(chats.store), drift=False)
        assert (report.faults, report.excluded.files, holders(chats.store, needles)) == (
            (),
            [],
            [],
        ), at
        if status == 0:
            break
        assert status == -9
    assert at > 40


def test_a_killed_builds_other_features_outlast_a_purge(chats):
    chats.build(**ALL_TRAIN)
    needles = traces_of(open_cache(chats.store)[0])
    for name in ("releases", "receipts/encoded_cache", "references", "receipts/split_manifest"):
        shutil.rmtree(chats.store / name)
    (chats.store / "current").unlink()
    chats.run_steps("tokenized_rows")
    for name in ("0.png", "3.png"):
        take_down(chats, name)
        purge(str(chats.store), apply=True)
        collect(str(chats.store), 0, apply=True)
    assert holders(chats.store, needles) == []
    assert chats.build(**ALL_TRAIN)["images_encoded"] == 0


@pytest.mark.parametrize("at", [None, "header", "keys", "its features"])
def test_purge_empties_a_segment_that_is_a_duplicate_or_damaged(chats, at):
    items = list(chats.cache(**ALL_TRAIN))
    needles, segment = traces_of(items[0]), chats.store / file_of(chats, "codes").name
    data = segment.read_bytes()
    segment.with_stem("a" * 64).write_bytes(data[:-1])
    key = bytes.fromhex(
        read_table(Store(chats.store), file_of(chats, "requests"))["key"][0].as_py()
    )
    places = {"header": 20, "keys": data.index(key), "its features": data.index(needles[1]) + 100}
    if at:
        flip(segment, (places[at] + 0.5) / len(data))
    take_down(chats)
    purge(str(chats.store), apply=True)
    report = audit(str(chats.store))
    assert (holders(chats.store, needles), report.faults, report.excluded.files) == ([], (), [])
    assert chats.build(**ALL_TRAIN)["shards_built"] == 0


def test_purge_finds_features_whose_tables_gc_has_removed(chats, monkeypatch):
    monkeypatch.setattr(gc, "_LEAST_DEAD", 0.99)
    monkeypatch.setattr(gc, "_SMALL_BYTES", 0)
    needles = traces_of(chats.cache(**ALL_TRAIN)[0])
    chats.write("a.json", [ROWS[1], ROWS[3]]).build(**ALL_TRAIN)
    collect(str(chats.store), 0, apply=True, grace_hours=0)
    assert holders(chats.store, needles)
    take_down(chats)
    assert purge(str(chats.store), apply=True).withdrawn == []
    assert (holders(chats.store, needles), audit(str(chats.store)).faults) == ([], ())


def test_what_was_made_of_clean_rows_goes_with_the_receipt_that_traces_it(chats):
    chats.write("b.json", [ROWS[1], said("Blank?", " ", images=["0.png"])]).build(**ALL_TRAIN)
    flip(chats.store / file_of(chats, "reject_signs", 1).name)
    (chats.source / "b.json").unlink()
    chats.build(**ALL_TRAIN)
    take_down(chats)
    purge(str(chats.store), apply=True)
    report = audit(str(chats.store))
    assert (report.faults, report.excluded.files) == ((), [])


def test_a_purge_after_an_undo_keeps_no_row_out_that_is_let_back_in(chats):
    chats.build(**ALL_TRAIN)
    take_down(chats)
    purge(str(chats.store), apply=True)
    take_down(chats, undo=True)
    take_down(chats, "1.png")
    with pytest.raises(StoreError, match="no longer excluded"):
        purge(str(chats.store), apply=True)
    chats.build(**ALL_TRAIN)
    purge(str(chats.store), apply=True)
    assert list(chats.cache(**ALL_TRAIN).left_out["row"]) == [1]


@pytest.mark.parametrize("name", ["mixed", "scored"])
def test_a_format_2_store_is_purged_as_it_lies(tmp_path, name):
    store = (frozen := copied(tmp_path, name)).store
    items = [dict(item) for item in open_cache(store, "all")]
    gone = next(item for item in items if len(item["visual_codes_packed"]))
    others = b"".join(
        item["visual_codes_packed"].numpy().tobytes() for item in items if item is not gone
    )
    needles = [needle for needle in traces_of(gone) if needle not in others]
    if name == "scored":
        needles.append(gone["extras"]["teacher_logprobs"].numpy().tobytes())
    assert all(holders(store, [needle]) for needle in needles[1:])
    exclude(str(store), [], [gone["sample_id"]], "Asked for")

    purge(str(store), apply=True, force=True)

    report = audit(str(store), drift=False)
    assert (holders(store, needles), report.faults, report.excluded.files) == ([], (), [])
    kept = [item for item in items if item["content_id"] != gone["content_id"]]
    for old, new in zip(kept, open_cache(store, "all"), strict=True):
        assert (new["split"], new["messages"]) == (old["split"], old["messages"])
        assert all(new[key].equal(old[key]) for key in ("labels", "visual_codes_packed"))
    assert audit(str(store), deep=True, samples=3, flags=frozen.places()).faults == ()
    assert frozen.build(**frozen.own)["images_encoded"] == 0
    assert holders(store, needles) == []


def test_the_first_releases_previews_go_from_its_history_and_memo(chats):
    chats.build()
    store, thumbnail = (
        Store(chats.store),
        base64.b64encode(saved(chats.picture("0.png"), "JPEG")).decode(),
    )
    preview = f'Sample `{"a" * 24}`: row 0, 9 tokens\n\n"{SECRET}\\"\n\n'
    preview += f"![1](data:image/jpeg;base64,{thumbnail})"
    store.files.memo.put(["preview", "key"], preview)

    @dg.asset
    def tokenized_rows():
        return dg.MaterializeResult(metadata={"preview": dg.MetadataValue.md(preview), "rows": 4})

    with open_instance(store) as instance:
        dg.materialize(
            [tokenized_rows],
            instance=instance,
            run_config={"loggers": {"console": {"config": {"log_level": "ERROR"}}}},
        )
    take_down(chats)
    assert any(name.startswith("dagster/") for name in audit(str(chats.store)).excluded.files)
    index = chats.store / "dagster/history/runs/index.db"
    watcher = sqlite3.connect(index)
    watcher.execute("SELECT count(*) FROM event_logs").fetchall()

    purge(str(chats.store), apply=True)

    assert holders(chats.store, [SECRET.encode(), thumbnail[200:260].encode()]) == []
    watcher.close()
    with open_instance(store) as instance:
        event = instance.get_latest_materialization_event(tokenized_rows.key)
    assert event.asset_materialization.metadata["rows"].value == 4


@pytest.mark.slow
def test_a_format_1_store_is_purged_after_one_build(tmp_path):
    frozen = Path(__file__).parents[1] / "frozen/format-1"
    store = shutil.copytree(frozen / "stores/uniar", tmp_path / "store")
    item = open_cache(store)[0]
    exclude(str(store), [], [item["sample_id"]], "Asked for")
    with pytest.raises(StoreError, match="format 1"):
        purge(str(store), apply=True)
    places = [
        f"--{name}={frozen / folder}"
        for name, folder in (
            ("source", "source"),
            ("overlay", "overlay"),
            ("model", "models/uniar"),
        )
    ]
    run_command("build", *places, "--store", store, "--set=answer_format= {answer}")
    purge(str(store), apply=True)
    assert holders(store, [item["input_ids"].int().numpy().tobytes()]) == []
    assert audit(str(store)).excluded.files == []


@pytest.mark.slow
def test_purge_clears_a_bucket_and_this_machines_copies(chats, s3_url, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(chats.folder / "cache"))
    chats.build(store=s3_url, **ALL_TRAIN)
    needles = traces_of(open_cache(s3_url)[0])
    assert holders(chats.folder / "cache", needles)
    exclude(s3_url, [str(chats.source / "0.png")], [], "Asked for")

    done = purge(s3_url, apply=True)

    assert any("old versions" in place for place in done.out_of_reach)
    store = Store(s3_url)
    for folder in (
        "data",
        "references",
        "receipts",
        "releases",
        "scratch",
        "exclusions",
        "withdrawn",
    ):
        for number, name in enumerate(store.files.list(folder)):
            (chats.folder / f"cache/{folder}-{number}").write_bytes(store.read(name))
    assert holders(chats.folder / "cache", needles) == []
    assert (audit(s3_url).faults, len(open_cache(s3_url))) == ((), 3)


def test_trace_finds_a_picture_and_its_near_copies_in_every_release(chats):
    smooth = Image.open(io.BytesIO(png(7))).resize((200, 200), Image.Resampling.BILINEAR)
    smooth.save(chats.source / "0.png")
    smooth.resize((120, 120)).save(chats.source / "small.jpg")
    old = chats.build(**ALL_TRAIN)["release"]
    chats.write("a.json", [ROWS[1], said("Small?", "Yes.", images=["small.jpg"])])
    new = chats.build(**ALL_TRAIN)["release"]

    found = find_picture(str(chats.store), str(chats.source / "0.png"))

    assert [(one.row, one.match, one.releases) for one in found.samples] == [
        (1, "near-copy", {new: "train"}),
        (0, "same file", {old: "train"}),
        (2, "same file", {old: "train"}),
    ]
    by_digest = find_picture(str(chats.store), found.sha256)
    assert (len(by_digest.samples), by_digest.unsearched) == (2, ["a.json", "b.json"])


def test_bad_requests_record_nothing_and_a_lost_ledger_stops_the_build(chats):
    chats.build()
    good = str(chats.source / "0.png")
    for images, samples, error in [
        ([good, "missing.png"], [], SettingsError),
        ([good, str(chats.source / "a.json")], [], SettingsError),
        ([good], ["f" * 24], StoreError),
        ([], [""], SettingsError),
    ]:
        with pytest.raises(error):
            exclude(str(chats.store), images, samples, "Why")
    with pytest.raises(SettingsError, match="is not excluded"):
        take_down(chats, undo=True)
    assert not (chats.store / "exclusions").exists()
    take_down(chats)
    chats.build()
    shutil.rmtree(chats.store / "exclusions/entries")
    assert not audit(str(chats.store)).passed
    assert chats.build()["left_out"] == {"excluded": 2}
    assert audit(str(chats.store)).passed
    shutil.rmtree(chats.store / "exclusions")
    with pytest.raises(StoreError, match="excluded rows could return"):
        chats.build()


def test_an_older_report_that_quotes_a_reject_is_not_vouched_for(chats):
    chats.write("a.json", [said(f"Is this {SECRET}?", " ", images=["0.png"])])
    release = chats.build(**ALL_TRAIN)["release"]
    (folder := chats.store / "scratch/reports").mkdir()
    Page(chats).path.rename(folder / f"{release}.html")
    take_down(chats)
    assert f"scratch/reports/{release}.html" in audit(str(chats.store)).excluded.files
    purge(str(chats.store), apply=True)
    assert holders(chats.store, [SECRET.encode()]) == []


def test_pixels_decide_whichever_way_a_picture_is_saved_or_named(chats):
    last = chats.cache(**ALL_TRAIN)[-1]
    (listed := chats.folder / "list.txt").write_text(last["content_id"])
    (done,) = exclude(str(chats.store), *read_list(listed), "Wrong").changed
    assert done.kind == "sample"
    chats.picture("3.png").save(chats.source / "3.png", compress_level=0)
    chats.picture("1.png").save(owners := chats.folder / "owners.bmp")
    digest = hashlib.sha256(owners.read_bytes()).hexdigest()
    for named in (digest, str(owners)):
        exclude(str(chats.store), [named], [], "Wrong")
    assert list(chats.cache(**ALL_TRAIN).left_out["row"]) == [1, 0]


def test_a_purge_of_every_sample_leaves_no_release_and_no_trace(chats):
    cache = chats.cache(**ALL_TRAIN)
    release, traces, ids = cache.release, traces_of(cache[0]), list(cache.manifest["sample_id"])
    del cache
    exclude(str(chats.store), [], ids, "All of it")
    assert purge(str(chats.store), apply=True).successor is None
    assert purge(str(chats.store), apply=True).files == []
    assert holders(chats.store, traces) == []
    with pytest.raises(StoreError, match="withdrawn"):
        open_cache(chats.store, release=release)
    assert len(chats.write("c.json", [said("New.", "So.")]).cache(**ALL_TRAIN)) == 1
    take_down(chats, "1.png")
    assert find_picture(str(chats.store), str(chats.source / "1.png")).withdrawn == []
