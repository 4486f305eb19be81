"""Audit, trace, diff, gc and takedown, for clips."""

import hashlib
import json
import shutil
from functools import partial
from importlib.metadata import version

import pytest
from PIL import Image
from typer.testing import CliRunner

from mm_assets import open_cache
from mm_assets.building import build
from mm_assets.cli import app
from mm_assets.errors import RowRejected, SettingsError, StoreError
from mm_assets.lineage.audit import audit
from mm_assets.lineage.diff import diff
from mm_assets.lineage.gc import collect
from mm_assets.lineage.takedown.exclude import exclude
from mm_assets.lineage.takedown.purge import purge
from mm_assets.pipeline.matching.stored import pictures_in
from mm_assets.sources.clips import kind
from mm_assets.store.store import Store
from mm_assets_tests.kit.chats import said
from mm_assets_tests.kit.clip_chats import ALL_TRAIN, ClipChats, remux, transcode
from mm_assets_tests.kit.clips import asked, spoil, write_clip, write_frames
from mm_assets_tests.kit.pages import Page
from mm_assets_tests.kit.stores import file_of, holders

SECRET = "Jo Bloggs of Quince Lane"
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def chats(tmp_path, tiny, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ClipChats(tmp_path, tiny("qwen3_vl"))


def run(chats, *arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--store", str(chats.store)])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in arguments else " ".join(result.stdout.split())


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def features(item):
    data = item["visual_codes_packed"].numpy().tobytes()
    return [data[:64], data[-64:]]


@pytest.mark.parametrize("model_type", ["qwen3_vl", slow("smolvlm"), slow("llava_onevision")])
def test_a_sound_store_passes_the_deep_audit(chats, tiny, model_type):
    chats.model = tiny(model_type)
    write_frames(chats.source / "frames")
    both = said("<image><video>?", "So.", videos=["0.mp4"], images=["0.png"], video_start=1)
    chats.write("a.jsonl", [both, asked("frames", fps=3, video_end=1.5)]).build(video_max_frames=4)
    report = audit(str(chats.store), deep=True)
    assert (report.faults, report.samples_remade) == ((), 2)


@pytest.mark.parametrize("precision", [slow("float32"), "bfloat16"])
def test_one_wrong_frame_among_many_fails_the_deep_audit(chats, monkeypatch, precision):
    def faulty(file, parameters):
        frames = list(parameters["frames"])
        frames[30] = frames[29]
        return load(file, {**parameters, "frames": frames})

    write_clip(chats.source / "long.mp4", frames=320)
    chats.write("a.jsonl", [asked("long.mp4")])
    with monkeypatch.context() as patch:
        load = kind.load
        patch.setattr(kind, "load", faulty)
        chats.build(precision=precision)
    assert audit(str(chats.store)).passed
    (fault,) = {one.fault.split(" for ")[1] for one in audit(str(chats.store), deep=True).faults}
    assert fault.startswith("a frame of a clip")


def test_a_clip_that_no_longer_decodes_fails_the_deep_audit(chats, monkeypatch):
    def failing(file, parameters):
        raise RowRejected("undecodable_video", "as under another PyAV")

    release = chats.write("a.jsonl", [asked("0.mp4")]).build()["release"]
    with monkeypatch.context() as patch:
        patch.setattr(kind, "load", failing)
        (fault,) = audit(str(chats.store), deep=True).faults
    assert fault.fault.endswith("whose frames no longer decode")
    # What an audit saw must not cost the next build a row whose features it has.
    assert chats.build()["release"] == release


def test_a_trace_gives_a_clips_file_range_frames_and_decoder(chats):
    both = said("<video><image>?", "So.", videos=["0.mp4"], images=["0.png"], video_start=1)
    chats.write("a.jsonl", [both, asked("1.mp4", video_end=1)]).build(where="images = 1")
    traced = run(chats, "trace", "--shard", "a.jsonl", "--row", 0, "--json")
    (clip,), (picture,) = traced["videos"], traced["images"]
    assert picture["sha256"] == digest(chats.source / "0.png")
    # Six frames, spread evenly over the range's thirty.
    assert {name: clip[name] for name in ("file", "sha256", "start", "end", "frames")} == {
        "file": "0.mp4",
        "sha256": digest(chats.source / "0.mp4"),
        "start": 1,
        "end": None,
        "frames": [0, 6, 12, 17, 23, 29],
    }
    assert clip["seconds"] == pytest.approx([0, 0.6, 1.2, 1.7, 2.3, 2.9])
    printed = run(chats, "trace", traced["sample_id"])
    assert "0.mp4, from 1 s to its end 6 frames: 0 at 0.00 s, 6 at 0.60 s," in printed
    assert f"decoded by PyAV {version('av')}" in printed
    assert "1.mp4, from 0 s to 1 s" in run(chats, "trace", "--shard", "a.jsonl", "--row", 1)
    shutil.rmtree(chats.source)
    assert run(chats, "trace", traced["sample_id"], "--json")["videos"] == [clip | {"file": None}]


def test_a_diff_names_a_new_range_or_new_frames_and_gc_removes_the_old_features(chats):
    rows = [asked("0.mp4", video_end=2), asked("1.mp4", "And?")]
    old = chats.write("a.jsonl", rows).cache(**ALL_TRAIN)
    dropped, release = features(old[0]), old.release
    del old
    new = chats.write("a.jsonl", [asked("0.mp4", video_end=3), rows[1]]).build(**ALL_TRAIN)
    (change,) = diff(str(chats.store), release, new["release"]).changed
    assert (change.row, change.aspects[0]) == (0, "videos")
    assert not {"images", "pixels", "text"} & set(change.aspects)
    fewer = chats.build(video_max_frames=4, **ALL_TRAIN)["release"]
    changes = diff(str(chats.store), new["release"], fewer).changed
    assert [one.aspects for one in changes] == [["pixels", "tokens"]] * 2

    assert holders(chats.store / "data", dropped)
    shutil.rmtree(chats.store / "scratch/opened", ignore_errors=True)
    collect(str(chats.store), 0, apply=True, grace_hours=0)
    assert not holders(chats.store / "data", dropped)
    assert audit(str(chats.store)).passed


@pytest.mark.parametrize("by", ["file", slow("digest")])
def test_an_exclusion_takes_every_range_and_remux_and_lists_the_near_copies(chats, by):
    remux(clip := chats.source / "0.mp4", chats.source / "same.mkv")
    transcode(clip, chats.source / "near.avi", "mpeg4", fps=5)
    rows = [asked("0.mp4", video_end=1), asked("0.mp4", video_start=1), asked("same.mkv")]
    chats.write("a.jsonl", [*rows, asked("near.avi"), asked("1.mp4")]).build(**ALL_TRAIN)
    named = clip if by == "file" else digest(clip)

    done = run(chats, "exclude", "--video", named, "--reason", "Asked for", "--json")

    assert [(one["kind"], one["digest"]) for one in done["changed"]] == [("video", digest(clip))]
    assert (done["in_current"], [one["row"] for one in done["near_copies"]]) == (3, [3])
    assert chats.cache(**ALL_TRAIN).left_out["row"].tolist() == [0, 1, 2]
    seen = run(chats, "trace", "--video", named, "--json")["samples"]
    assert [one["match"] for one in seen] == ["same file", "same file", "same pixels", "near-copy"]
    run(chats, "exclude", "--video", named, "--undo")
    assert len(chats.cache(**ALL_TRAIN)) == 5


def test_an_excluded_sample_leaves_the_same_question_about_another_range(chats):
    rows = [asked("0.mp4", video_end=1), asked("0.mp4", video_start=1)]
    first = chats.write("a.jsonl", rows).cache(**ALL_TRAIN)[0]["sample_id"]
    run(chats, "exclude", "--sample", first, "--reason", "Wrong")
    assert chats.cache(**ALL_TRAIN).manifest["row"].tolist() == [1]


@pytest.mark.parametrize("form", ["list", slow("file"), slow("folder")])
def test_a_purge_leaves_nothing_of_a_clip_and_later_builds_bring_nothing_back(chats, form):
    if form == "file":
        clip = named = "quince.mp4"
        files = [write_clip(chats.source / named, seed=9)]
    else:
        files, named = write_frames(chats.source / "quince", 8, seed=9), "quince"
        clip = named if form == "folder" else [f"quince/{path.name}" for path in files]
    rows = [
        asked(clip, SECRET),
        asked(clip, SECRET, video_start=2),
        asked(clip, SECRET, video_start=99),
        asked(clip, SECRET, answer=""),
        asked("1.mp4"),
    ]
    chats.write("a.jsonl", rows)
    build(lambda: chats.resolved(**ALL_TRAIN))
    stored = run(chats, "trace", "--shard", "a.jsonl", "--row", 0, "--json")["videos"][0]["sha256"]
    cache = open_cache(chats.store)
    sketch = pictures_in(Store(chats.store), file_of(chats, "rows"))["sketch"][0].as_py()
    traces = [SECRET.encode(), b"quince", sketch.encode()]
    traces += [*features(cache[0]), *features(cache[1])]
    assert all(holders(chats.store, [one], pictures=False) for one in traces)
    del cache

    done = run(chats, "exclude", "--video", chats.source / named, "--reason", "Asked", "--json")
    assert done["changed"][0]["digest"] == stored
    assert SECRET not in Page(chats).path.read_text()
    purge(str(chats.store), apply=True, force=True)

    assert holders(chats.store, traces) == []
    assert audit(str(chats.store)).faults == ()
    for path in files:
        path.unlink()
    assert chats.cache(**ALL_TRAIN).left_out["row"].tolist() == [0, 1, 2, 3]
    assert (chats.result["videos_encoded"], chats.result["rejected"]) == (0, 0)
    assert holders(chats.store, traces, pictures=False) == []


@pytest.mark.parametrize("by", ["digest", slow("file")])
def test_a_frame_takes_with_it_every_list_and_folder_that_holds_it(chats, by):
    files = write_frames(chats.source / "quince", 4, seed=9)
    names, frame = [f"quince/{path.name}" for path in files], files[2]
    Image.open(frame).save(chats.source / "again.bmp")
    (chats.source / "bad.png").write_bytes(b"No picture.")
    rows = [
        asked("quince", SECRET),
        asked([names[0], "again.bmp"], SECRET, video_end=0.5),
        asked(names, SECRET, video_start=99),
        asked([names[2], "absent.png"], SECRET),
        asked([names[2], "bad.png"], SECRET),
        asked(names[:2]),
        said("<image>And?", "So.", images=[names[3]]),
    ]
    cache = chats.write("a.jsonl", rows).cache(**ALL_TRAIN)
    traces, named = (
        [SECRET.encode(), features(cache[0])[1]],
        frame if by == "file" else digest(frame),
    )
    del cache

    def seen(*option):
        return {
            one["row"]: one["match"] for one in run(chats, "trace", *option, "--json")["samples"]
        }

    rejected = dict.fromkeys([2, 3, 4], "same file")
    assert seen("--image", named) == {0: "frame", 1: "frame", **rejected}
    sharing = dict.fromkeys([1, 5, 6], "near-copy")
    assert seen("--video", frame.parent) == {0: "same file", 2: "same file", **sharing}
    assert run(chats, "exclude", "--image", named, "--reason", "Asked", "--json")["in_current"] == 2
    with pytest.raises(StoreError, match="2 excluded samples"):
        open_cache(chats.store)
    purge(str(chats.store), apply=True, force=True)

    assert holders(chats.store, traces, pictures=False) == []
    assert audit(str(chats.store)).faults == ()
    chats.write("a.jsonl", [*rows, asked(names[::-1], "New?")])
    assert chats.cache(**ALL_TRAIN).left_out["row"].tolist() == [0, 1, 2, 3, 4, 7]
    assert (chats.result["videos_encoded"], chats.result["rejected"]) == (0, 0)


def test_a_file_that_is_no_clip_and_that_no_row_names_is_not_excluded_in_vain(chats):
    chats.write("a.jsonl", [asked("0.mp4")]).run_steps("validated_rows")
    (cut := chats.folder / "download.mp4").write_bytes((chats.source / "0.mp4").read_bytes()[:999])
    with pytest.raises(SettingsError, match=r"download\.mp4 is no clip that can be read"):
        exclude(str(chats.store), [], [], "Asked for", videos=[str(cut)])


def test_a_clip_that_fails_late_stays_a_reject_through_gc_and_purge_until_it_is_mended(chats):
    def built():
        result = chats.build(**ALL_TRAIN)
        assert audit(str(chats.store)).faults == ()
        return result["release"], result["rejected"], result["videos_encoded"]

    spoil(write_clip(broken := chats.source / "late.mp4", seed=9), 2)
    chats.write("a.jsonl", [asked("late.mp4"), asked("late.mp4", video_end=1), asked("0.mp4")])
    chats.write("b.jsonl", [asked("late.mp4", "Again?"), asked("1.mp4")])
    release, *counts = built()
    assert counts == [2, 3]
    collect(str(chats.store), 0, apply=True, grace_hours=0)
    assert built() == (release, 2, 0)
    shutil.rmtree(chats.store / "scratch/undecodable")
    assert built() == (release, 2, 0)
    run(chats, "exclude", "--video", chats.source / "0.mp4", "--reason", "Asked for")
    successor = purge(str(chats.store), apply=True).successor
    assert built() == (successor, 2, 0)
    write_clip(broken, seed=9)
    assert built()[1:] == (0, 2)


@pytest.mark.parametrize("damage", ["truncated", "inside a frame"])
def test_a_clip_that_does_not_decode_can_be_purged_from_the_rejects(chats, damage):
    broken = write_clip(chats.source / "quince.mp4")
    broken.write_bytes(broken.read_bytes()[:999]) if damage == "truncated" else spoil(broken, 1)
    chats.write("a.jsonl", [asked("quince.mp4", SECRET), asked("1.mp4")])
    assert chats.build(**ALL_TRAIN)["rejected"] == 1
    run(chats, "exclude", "--video", broken, "--reason", "Asked for")
    purge(str(chats.store), apply=True)
    assert holders(chats.store, [SECRET.encode(), b"quince"]) == []
    assert not list(chats.store.rglob(f"{digest(broken)}*"))
    assert audit(str(chats.store)).faults == ()
    assert chats.cache(**ALL_TRAIN).left_out["reason"].tolist() == ["excluded"]
    assert run(chats, "trace", "--video", broken, "--json")["samples"][0]["match"] == "purged"
