"""An export holds one release's samples, and nothing else that its store knows."""

import json
import math
import shutil
import signal
import socket
import subprocess
import sys
from collections import Counter
from contextlib import nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pyarrow.parquet as pq
import pytest
import torch
from transformers import Trainer
from typer.testing import CliRunner

from mm_assets import open_cache, with_cache
from mm_assets.cli import app
from mm_assets.defs.history import recording
from mm_assets.errors import ShardError, StoreError
from mm_assets.io.digests import digest_file
from mm_assets.lineage.audit import audit
from mm_assets.lineage.gc import collect
from mm_assets.lineage.takedown.exclude import exclude
from mm_assets.lineage.takedown.purge import purge
from mm_assets.pipeline.progress import Progress
from mm_assets_tests.kit import memory
from mm_assets_tests.kit.chats import MODELS, Chats, said
from mm_assets_tests.kit.clip_chats import ClipChats
from mm_assets_tests.kit.corpus import png
from mm_assets_tests.kit.crashes import DISK_FULL, build_with_fault
from mm_assets_tests.kit.dataset_hub import hub  # noqa: F401
from mm_assets_tests.kit.exports import assert_same_samples, exported, samples_of
from mm_assets_tests.kit.frozen import FIRST, SECOND
from mm_assets_tests.kit.pages import Browser, Page, words
from mm_assets_tests.kit.stores import copy_of, current_records, file_of, flip, holders
from mm_assets_tests.kit.trainers import arguments, load

USER, HOST = "rosalind", "kestrel.example"
KEPT = ["apple", "birch", "cedar", "dahlia", "elder"]
GONE = ["outdated", "purgee", "excludee", "belated", "filtered", "benchmark", "rejectee", "lengthy"]
KILLED = """
import os, signal, sys
from mm_assets.cli.commands.export import export
from mm_assets.lineage import export as work
from mm_assets.store.files import lease
lease.SECONDS = 6.0
work.publish_export = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
export(*sys.argv[1:])
"""


def about(word, **fields):
    row = said(f"<image>What is {word}?", f"It is {word}.", images=[f"{word}.png"])
    return row | {"note": word} | fields


def everything(folder):
    files = (path for path in sorted(Path(folder).rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def shape_of(folder):
    """How many files each folder has. A segment's name differs each time that it is written."""
    return Counter(name.rpartition("/")[0] for name in everything(folder))


def assert_trains(export, folder):
    """With the recipient's own copy of the model."""
    model, cache = load(MODELS / "qwen3_vl"), open_cache(export, "train")
    options = arguments(Trainer, folder, max_steps=1, save_strategy="steps")
    trainer = with_cache(Trainer)(model=model, args=options, train_dataset=cache)
    assert 0 < trainer.train().training_loss < math.inf


def id_of(chats, word):
    manifest = open_cache(chats.store, "all").manifest
    return manifest["sample_id"][manifest["note"] == word].item()


@pytest.fixture(scope="module")
def eventful(tmp_path_factory):
    """A store with a row of every fate, in a folder that has its user's name.

    `traces` has what would give each row away, and `items` the samples that should be exported.
    """
    home = tmp_path_factory.mktemp(USER)
    chats = Chats(home, shutil.copytree(MODELS / "qwen3_vl", home / "model"))
    for seed, word in enumerate([*KEPT, *GONE], 10):
        (chats.source / f"{word}.png").write_bytes(png(seed))
    shutil.copy(chats.source / "benchmark.png", home)
    (home / "exam.json").write_text(json.dumps([about("benchmark")]))
    first = [*map(about, ["apple", "purgee", "birch", "excludee", "outdated", "filtered"])]
    second = [
        *map(about, ["cedar", "belated", "benchmark", "dahlia", "apple"]),
        about("rejectee", images=[str(home / "rejectee.png")]),
        said("<image>What is lengthy?", "Very lengthy. " * 200, images=["lengthy.png"]),
    ]
    chats.write("a.jsonl", first).write("b.jsonl", second).write("test.jsonl", [about("elder")])
    chats.own = {"test_fraction": 0, "validation_fraction": 0, "max_sequence_length": 200}
    chats.own |= {"teacher_model": shutil.copytree(MODELS / "teacher", home / "teacher")}
    chats.own |= {"teacher_top_k": 4, "image_root": chats.source}
    with patch.object(socket, "gethostname", return_value=HOST), pytest.MonkeyPatch.context() as m:
        for name in ("USER", "LOGNAME"):
            m.setenv(name, USER)
        chats.build(**chats.own)
        chats.traces = {
            word: [word.encode(), digest_file(chats.source / f"{word}.png").encode()]
            for word in [*KEPT, *GONE]
        }
        cache = open_cache(chats.store, "all")
        for item, word in zip(cache, cache.manifest["note"], strict=True):
            chats.traces[word] += traces_of(item)
        del cache, item
        for partition in current_records(chats)[0].partitions:
            for row in pq.read_table(chats.store / partition.files["samples"].name).to_pylist():
                ids = (row[name] for name in row if name.endswith(("group_id", "prompt_id")))
                chats.traces[json.loads(row["metadata"])["note"]] += map(str.encode, ids)
        chats.write("a.jsonl", [row for row in first if row["note"] != "outdated"])
        chats.own |= {"where": "note != 'filtered'", "drop_duplicates": True}
        chats.own |= {"eval_sets": [str(home / "exam.json")]}
        exclude(str(chats.store), [], [id_of(chats, "purgee")], f"{USER} was asked to")
        chats.build(**chats.own)
        purge(str(chats.store), apply=True)
        exclude(str(chats.store), [], [id_of(chats, "excludee")], f"{USER} was asked again")
        chats.release = chats.build(**chats.own)["release"]
        cache = open_cache(chats.store, "all")
        chats.items = samples_of(cache.select(cache.manifest.note != "belated"))
        exclude(str(chats.store), [], [id_of(chats, "belated")], "")
    return chats


def traces_of(item):
    """Its id of content, its tokens, its features and its teacher's scores, as they are stored."""
    scores = item["extras"]["teacher_logprobs"]
    tensors = item["input_ids"].int(), item["visual_codes_packed"], scores
    raw = (one.view(torch.uint8).numpy().tobytes() for one in tensors)
    return [item["content_id"].encode(), *raw]


@pytest.fixture(scope="module")
def handed(eventful, tmp_path_factory):
    """The export of that store, which no test may change."""
    folder = tmp_path_factory.mktemp("handed") / "export"
    result = exported(eventful.store, folder)
    assert (result["exported_from"], result["samples"]) == (eventful.release, len(KEPT))
    assert result["excluded_since"] == 1
    before = everything(folder)
    assert (result["files"], result["bytes"]) == (len(before), sum(map(len, before.values())))
    yield folder
    assert everything(folder) == before


def test_no_byte_tells_of_another_row(eventful, handed):
    for word in KEPT:
        assert all(holders(handed, [trace], pictures=False) for trace in eventful.traces[word])
    for word in GONE:
        assert holders(handed, eventful.traces[word]) == [], word
    for word in ("excludee", "belated", "filtered", "benchmark"):
        assert all(holders(eventful.store, [one], pictures=False) for one in eventful.traces[word])


def test_no_byte_names_a_place_a_user_or_a_host(eventful, handed):
    private = [USER, HOST, str(eventful.folder.parent), "was asked"]
    assert all(holders(eventful.store, [one.encode()], pictures=False) for one in private)
    assert holders(handed, [one.encode() for one in (*private, socket.gethostname())]) == []


def test_it_has_the_releases_samples_and_counts_the_other_rows(eventful, handed):
    cache = open_cache(handed, "all")
    assert samples_of(cache) == eventful.items
    splits = dict(zip(cache.manifest["note"], cache.manifest["split"], strict=True))
    assert splits == dict.fromkeys(KEPT, "train") | {"elder": "test"}
    assert list(cache.rejects["reason"]) == ["unsafe_image_path", "context_overflow"]
    card = (handed / "README.md").read_text()
    for reason, rows in {"excluded": 3, "where": 1, "eval_overlap": 1, "duplicate": 1}.items():
        (line,) = (line for line in card.splitlines() if line.startswith(f"| `{reason}` |"))
        assert line.endswith(f"| {rows} |")
    assert f"an export of release `{eventful.release}`" in card
    assert cache.release in (handed / "croissant.json").read_text()


def test_it_holds_one_release_and_only_the_files_of_that(handed):
    assert len(list(handed.glob("releases/*"))) == 2
    assert {path.name for path in handed.iterdir()} == {
        *("README.md", "croissant.json", "store.json", "current"),
        *("data", "ledgers", "receipts", "references", "releases"),
    }
    assert audit(str(handed), drift=False).files_checked == len(everything(handed)) - 2


def test_it_audits_and_trains_with_neither_source_nor_model(eventful, handed, tmp_path):
    away = eventful.folder.rename(eventful.folder.with_name("away"))
    try:
        report = audit(str(handed))
        assert (report.faults, report.source, report.model) == ((), "out of reach", "out of reach")
        assert all("An export does not say where" in note for note in report.drift)
        assert_trains(handed, tmp_path)
    finally:
        away.rename(eventful.folder)


def test_whoever_has_the_source_and_the_model_can_make_its_samples_again(eventful, handed):
    places = {"source": eventful.source, "image_root": eventful.source}
    models = {"model": eventful.model, "teacher_model": eventful.own["teacher_model"]}
    flags = {name: str(place) for name, place in (places | models).items()}
    report = audit(str(handed), deep=True, flags=flags)
    assert (report.faults, report.samples_remade) == ((), len(KEPT))
    assert (report.source, report.model) == ("unchanged", "unchanged")
    cache = open_cache(handed, "all", **places)
    assert len(cache.images(cache[0])) == 1
    with pytest.raises(ShardError, match=r"An export does not say where.*pass source="):
        open_cache(handed, "all").images(cache[0])


def test_commands_read_it(eventful, handed, tmp_path, monkeypatch):
    def printed(*words):
        done = CliRunner().invoke(app, [*words, "--store", str(handed)], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.stdout

    monkeypatch.chdir(tmp_path)
    cache = open_cache(handed, "all")
    assert cache.release in printed("releases")
    assert "It is apple." in printed("show", cache[0]["sample_id"])
    assert "a.jsonl" in printed("trace", cache[0]["sample_id"])
    assert cache[0]["sample_id"] in printed("trace", "--image", str(eventful.source / "apple.png"))
    for table in (cache.rejects, cache.left_out):
        for sample, reason in zip(table["sample_id"], table["reason"], strict=True):
            assert reason in printed("trace", sample)
    printed("card")
    assert Path("card/README.md").read_text() == (handed / "README.md").read_text()


def test_the_report_and_the_browser_say_what_it_lacks(handed, tmp_path):
    project = SimpleNamespace(store=handed, folder=tmp_path)
    page, browser, cache = Page(project), Browser(project), open_cache(handed, "all")
    assert len(page.samples) == len(KEPT)
    assert "An export does not hold this row." in words(page.root)
    absent = cache.left_out[cache.left_out["reason"] != "excluded"]
    for sample in (*absent["sample_id"], *cache.rejects["sample_id"]):
        row = browser.get(f"/{cache.release}/rows/{sample}")
        assert "An export does not hold this row." in words(row)


def test_nothing_changes_it(eventful, handed):
    sample = open_cache(handed, "all")[0]["sample_id"]
    for change in (
        lambda: eventful.build(store=handed),
        lambda: exclude(str(handed), [], [sample], "Asked for"),
        lambda: purge(str(handed), apply=True),
        lambda: collect(str(handed), 0, apply=True),
    ):
        with pytest.raises(StoreError, match="is an export, which is never changed"):
            change()


@pytest.mark.slow
def test_it_opens_audits_and_trains_after_hf_upload(eventful, handed, hub, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in ("XET", "UPDATE_CHECK", "TELEMETRY"):
        monkeypatch.setenv(f"HF_HUB_DISABLE_{name}", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    upload = ["upload", "someone/cache", handed, "--repo-type", "dataset", "--private"]
    subprocess.run([Path(sys.executable).with_name("hf"), *upload], check=True, timeout=600)
    url = "hf://datasets/someone/cache"
    assert samples_of(open_cache(url, "all")) == eventful.items
    assert audit(url).faults == ()
    assert_trains(url, tmp_path)
    first, opened = hub.branches["someone/cache", "main"], open_cache(url, "all")
    hub.commit("someone/cache", {"README.md": b"Taken down."}, "main")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another cache"))
    assert samples_of(opened) == samples_of(open_cache(f"{url}@{first}", "all")) == eventful.items


def test_a_source_on_the_hub_keeps_its_commit(hub, new_chats, tmp_path):  # noqa: F811
    chats = new_chats(tmp_path).write("a.json", [said("<image>What?", "That.", images=["0.png"])])
    commit = hub.publish("someone/data", chats.source)
    chats.build(source="hf://datasets/someone/data")
    exported(chats.store, tmp_path / "export")
    assert f"hf://datasets/someone/data@{commit}" in (tmp_path / "export/README.md").read_text()
    cache = open_cache(tmp_path / "export", "all")
    assert len(cache.images(cache[0])) == 1


@pytest.mark.slow
def test_a_bucket_gets_it_also_after_a_kill(
    eventful, handed, s3_url, s3_server, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    killed = subprocess.run([sys.executable, "-c", KILLED, s3_url, eventful.store], timeout=600)
    assert killed.returncode == -signal.SIGKILL
    features = s3_server.files().find(f"{s3_url}/data/encoded_cache")
    assert any(name.endswith(".safetensors") for name in features)
    assert exported(eventful.store, s3_url)["release"] == open_cache(handed, "all").release
    assert s3_server.files().find(f"{s3_url}/data/encoded_cache") == features
    assert samples_of(open_cache(s3_url, "all")) == eventful.items
    assert audit(s3_url).faults == ()
    s3_server.files().get(f"{s3_url}/", str(tmp_path / "copy"), recursive=True)
    assert shape_of(tmp_path / "copy") == shape_of(handed)
    private = [one.encode() for one in (USER, HOST, socket.gethostname())]
    assert holders(tmp_path / "copy", private) == []
    exported(s3_url, tmp_path / "back")
    assert_same_samples(handed, tmp_path / "back")


def test_a_model_in_the_hubs_cache_is_named_by_its_id(tmp_path):
    snapshot = tmp_path / USER / "hub/models--someone--model/snapshots" / ("ab" * 20)
    chats = Chats(tmp_path, shutil.copytree(MODELS / "qwen3_vl", snapshot))
    chats.write("a.json", [said("What?", "That.")]).build()
    exported(chats.store, tmp_path / "export")
    assert f"| `someone/model` | `{snapshot.name}` |" in (tmp_path / "export/README.md").read_text()
    assert holders(tmp_path / "export", [USER.encode()]) == []


def test_an_older_release_is_exported_by_its_id(built, tmp_path):
    old = open_cache(built.store, "all").release
    built.build(include="Chess")
    before = everything(built.store)
    assert exported(built.store, tmp_path / "old", "--release", old[:6])["exported_from"] == old
    assert_same_samples(built.store, tmp_path / "old", old)
    changed = {name for name, _ in everything(built.store).items() ^ before.items()}
    assert all(name.startswith("scratch/") for name in changed)


def test_rows_from_memory_leave_their_copy_behind(tmp_path, monkeypatch):
    (home := tmp_path / USER).mkdir()
    monkeypatch.chdir(home)
    monkeypatch.setattr(recording, "recording", lambda *_: nullcontext())
    (home / "photo.png").write_bytes(png(9))
    rows = [*map(memory.row, range(3)), memory.row(3, image=str(home / "photo.png"))]
    memory.build(rows, where="seed != 1")
    private = [USER.encode(), b"figure 1?", png(0)[-40:]]
    assert holders("cache", private[:1], pictures=False)
    exported("cache", tmp_path / "export")
    assert holders(tmp_path / "export", private) == []
    assert not (tmp_path / "export/source").exists()
    assert_same_samples("cache", tmp_path / "export")


def test_a_pictures_column_that_is_left_as_metadata_loses_its_path(tmp_path):
    chats = Chats(tmp_path / USER)
    path, own = str(chats.source / "0.png"), {"solution": "/etc/hosts", "name": "a/0.png"}
    left = {"photo": {"bytes": None, "path": path}, "origin": path, "seen": [f"s3://bucket{path}"]}
    chats.write("a.json", [said("<image>What?", "That.", images=[path], **left, **own)]).build()
    assert open_cache(chats.store, "all")[0]["metadata"] == left | own
    exported(chats.store, folder := tmp_path / "export")
    assert holders(folder, [USER.encode()]) == []
    gone = "(withheld)"
    expected = {"photo": {"bytes": None, "path": gone}, "origin": gone, "seen": [gone], **own}
    assert open_cache(folder, "all")[0]["metadata"] == expected
    flags = {"source": str(chats.source), "model": str(chats.model)}
    report = audit(str(folder), deep=True, flags=flags)
    assert (report.faults, report.samples_remade) == ((), 1)


def test_a_held_out_row_does_not_name_the_evaluation_sets_file(tmp_path, new_chats):
    chats, rows = new_chats(tmp_path), [said("<image>What?", "That.", images=["0.png"])]
    chats.write("train.json", [said("Other?", "Yes.")]).write("test.json", rows)
    exam = Chats(tmp_path / "exam").write("unreleased.json", rows)
    assert len(chats.cache(eval_sets=[str(exam.source)])) == 2
    assert holders(chats.store, [b"unreleased"], pictures=False)
    exported(chats.store, tmp_path / "export")
    assert holders(tmp_path / "export", [b"unreleased"]) == []
    assert_same_samples(chats.store, tmp_path / "export")


def test_clips_and_a_trial_of_one_shard_are_exported(tmp_path, tiny):
    chats = (
        ClipChats(tmp_path, tiny("qwen2_5_vl")).mixed().write("b.jsonl", [said("Later?", "Yes.")])
    )
    trial = chats.build(max_source_shards=1, where="row != 4")["release"]
    exported(chats.store, tmp_path / "export", "--release", trial)
    assert_same_samples(chats.store, tmp_path / "export", trial)


def test_a_row_keeps_its_split_when_the_row_that_decided_it_is_gone(tmp_path, new_chats):
    """It is in `test` since a held-out file asks the same, and `where` leaves that row out."""
    rows = [said(f"<image>Is it {n}?", "So.", images=[f"{n % 4}.png"], n=n) for n in range(8)]
    chats = new_chats(tmp_path).write("train.json", rows).write("test.json", [rows[0] | {"n": 9}])
    chats.build()
    assert chats.cache(where="n NOT IN (1, 9)").manifest.set_index("n")["split"][0] == "test"
    exported(chats.store, tmp_path / "export")
    assert_same_samples(chats.store, tmp_path / "export")


def test_a_partition_may_be_left_with_no_sample(built, tmp_path):
    built.build(where="config = 'Chess'")
    exported(built.store, tmp_path / "export")
    assert_same_samples(built.store, tmp_path / "export")


@pytest.mark.parametrize(
    "name",
    [
        "1/stores/uniar",
        "1/stores/qwen3_vl",
        *(f"2/stores/{n}" for n in ("mixed", "scored", "int8", "uniar")),
    ],
)
def test_a_store_of_an_earlier_format_is_exported(name, tmp_path):
    store = shutil.copytree(FIRST.parent / f"format-{name}", tmp_path / "store")
    exported(store, tmp_path / "export")
    assert_same_samples(store, tmp_path / "export")
    assert holders(tmp_path / "export", [b"/data/format-"]) == []
    if name == "1/stores/uniar":
        places = {"source": "source", "overlay": "overlay", "model": "models/uniar"}
        flags = {setting: str(FIRST / place) for setting, place in places.items()}
        report = audit(str(tmp_path / "export"), deep=True, samples=2, flags=flags)
        assert (report.faults, report.samples_remade) == ((), 2)
    if name == "2/stores/uniar":
        flags = {"source": str(SECOND / "source/zebra"), "model": str(FIRST / "models/uniar")}
        notes = []
        progress = Progress()
        progress.say = notes.append
        report = audit(str(tmp_path / "export"), deep=True, flags=flags, progress=progress)
        assert (report.faults, report.samples_remade > 0) == ((), True)
        assert not [note for note in notes if "come out otherwise" in note]


def test_an_unfinished_export_does_not_outlive_an_exclusion(built, tmp_path):
    folder, sample = tmp_path / "export", open_cache(built.store, "all")[0]["sample_id"]
    with patch("mm_assets.report.card.markdown", side_effect=StoreError("Stopped.")):
        exported(built.store, folder, status=1)
    with pytest.raises(StoreError, match="an export that has not finished"):
        open_cache(folder, "all")
    exclude(str(built.store), [], [sample], "Asked for")
    assert "from before an exclusion" in exported(built.store, folder, status=1)


def test_a_place_that_holds_anything_else_is_left_alone(built, tmp_path):
    (tmp_path / "papers").mkdir()
    (tmp_path / "papers/README.md").write_text("Mine.")
    first = exported(built.store, tmp_path / "export")
    before = everything(tmp_path / "export")
    assert exported(built.store, tmp_path / "export") == first
    built.build(include="Chess")
    other = copy_of(built, tmp_path / "other").store
    for place, message in {
        tmp_path / "papers": "holds other files",
        tmp_path / "papers/README.md": "README.md",
        tmp_path / "export": "holds another export",
        other: "holds a store",
        built.store: "is within the store",
        built.store / "out": "is within the store",
        "hf://datasets/someone/cache": 'send that with "hf upload"',
    }.items():
        assert message in exported(built.store, place, status=1)
    assert everything(tmp_path / "export") == before
    assert everything(tmp_path / "papers") == {"README.md": b"Mine."}


def test_an_export_that_has_lost_a_file_is_not_called_done(eventful, handed, tmp_path):
    folder = shutil.copytree(handed, tmp_path / "export")
    (lost := next(folder.glob("data/encoded_cache/*.safetensors"))).unlink()
    before = everything(folder)
    assert lost.name in exported(eventful.store, folder, status=1).replace(" ", "")
    assert everything(folder) == before


@pytest.mark.parametrize("output", ["rows", "samples", "tokens", "codes"])
def test_damage_is_not_passed_on(built, output, tmp_path):
    damaged = file_of(built, output).name
    flip(built.store / damaged, 0.9)
    assert Path(damaged).name in exported(built.store, tmp_path / "export", status=1)
    with pytest.raises(StoreError):
        open_cache(tmp_path / "export", "all")


@pytest.mark.slow
def test_it_resumes_after_a_kill_or_a_full_disk_at_any_write(built, tmp_path):
    def features(folder):
        return {
            one: one.stat().st_ino for one in folder.glob("data/encoded_cache/**/*.safetensors")
        }

    whole, kept = tmp_path / "whole", 0
    exported(built.store, whole)
    for at in range(1, 1000, 7):
        folder, fault = tmp_path / str(at), "kill" if at % 3 else "full"
        status = build_with_fault(built, fault, at, "export", destination=folder)
        if status == 0:
            break
        assert status == (-9 if fault == "kill" else DISK_FULL)
        with suppress(StoreError):  # Only the very last write leaves one that opens.
            open_cache(folder, "all")
            assert shape_of(folder) == shape_of(whole)
        before = features(folder)
        exported(built.store, folder)
        assert shape_of(folder) == shape_of(whole)
        assert_same_samples(built.store, folder)
        assert before.items() <= features(folder).items()
        kept += len(before)
    assert kept
