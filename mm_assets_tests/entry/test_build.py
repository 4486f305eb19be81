"""`mm_assets.build`, and what the other commands make of its shards."""

import base64
import io
import json
import os
import pickle
import shutil
from hashlib import sha256
from pathlib import Path

import datasets
import fsspec
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from transformers import AutoTokenizer
from typer.testing import CliRunner

import mm_assets
from mm_assets import building, open_cache
from mm_assets.cli import app
from mm_assets.errors import ModelError, SettingsError, ShardError
from mm_assets.lineage.audit import audit
from mm_assets.lineage.gc import collect
from mm_assets.lineage.takedown.exclude import exclude
from mm_assets.lineage.takedown.purge import purge
from mm_assets.lineage.trace import trace
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.storing import store_rows
from mm_assets.settings import Settings
from mm_assets.store.store import Store
from mm_assets_tests.kit.chats import said
from mm_assets_tests.kit.clip_chats import remux
from mm_assets_tests.kit.clips import numbers_of, write_clip
from mm_assets_tests.kit.corpus import png
from mm_assets_tests.kit.memory import MODEL, build, image, row, seeds, stored_files
from mm_assets_tests.kit.stores import holders

pytestmark = pytest.mark.usefixtures("no_history")
SMALL = {"partition_rows": 3}


def command(*arguments, status=0):
    done = CliRunner().invoke(app, arguments)
    assert done.exit_code == status, done.output
    return done.stdout


def held(store="cache"):
    """The texts and the files' bytes in the store's own shards."""
    tables = [pq.read_table(file).to_pydict() for file in stored_files(store)]
    files = [file for table in tables for some in table["files"] for file in some or ()]
    return "".join(text or "" for table in tables for text in table["fields"]), files


def test_rows_from_memory_give_the_samples_that_a_file_gives(capsys):
    Path("data").mkdir()
    for seed in range(3):
        Path(f"data/{seed}.png").write_bytes(png(seed))
    lines = (json.dumps(row(seed, image=f"{seed}.png")) for seed in range(3))
    Path("data/rows.jsonl").write_text("\n".join(lines))
    from_file = build(Path("data"))
    result = build(datasets.Dataset.from_list([row(seed) for seed in range(3)]), quiet=False)

    assert f"Release {result.release} is current" in capsys.readouterr().out
    ours, theirs = open_cache(result, "train"), open_cache(from_file, "train")
    for index in range(3):
        for name in ("input_ids", "labels"):
            assert ours[index][name].tolist() == theirs[index][name].tolist()
        assert np.array_equal(ours.image(index, 0), theirs.image(index, 0))
    assert result.keys() == json.loads(command("build", "--store=cache", "--json")).keys()
    assert pickle.loads(pickle.dumps(result)).release == result["release"]
    assert repr(result) == (
        f"<BuildResult: release {result.release} in {Path.cwd()}/cache, 3 samples "
        "(3 train, 0 validation, 0 test), 0 rejected>"
    )


def test_a_mapped_dataset_is_read_by_its_messages_though_its_old_columns_stay():
    def to_chat(one):
        asked = [{"type": "text", "text": f"Look. {one['question']}"}, {"type": "image"}]
        return said(asked, [{"type": "text", "text": one["answer"]}])

    splits = {"train": [row(0), row(1)], "test": [row(2)]}
    given = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in splits.items()})
    result = build(given.map(to_chat))
    assert (seeds(result, "train"), seeds(result, "test")) == ([0, 1], [2])
    cache = open_cache(result, "test")
    text = AutoTokenizer.from_pretrained(MODEL).decode(cache[0]["input_ids"])
    assert "Look. What is in figure 2?<|vision_start|>" in text
    assert np.array_equal(cache.image(0, 0), image(2))


def test_an_image_that_map_leaves_beside_its_list_is_one_image():
    def to_chat(one):
        asked = [{"type": "image"}, {"type": "text", "text": one["question"]}]
        shown = image(9) if one["seed"] == 2 else one["image"]
        return said(asked, [{"type": "text", "text": one["answer"]}], images=[shown])

    image(1).save(photo := io.BytesIO(), "JPEG")
    files = [png(0), photo.getvalue(), png(2)]
    rows = [row(n, image={"bytes": file, "path": f"{n}.x"}) for n, file in enumerate(files)]
    given = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    result = build(given.map(to_chat))
    assert (seeds(result), list(result.ways_out)) == ([0, 1], ["ambiguous_field"])
    assert np.array_equal(open_cache(result, "all").image(0, 0), image(0))


def test_rows_may_differ_in_their_keys_wherever_the_shards_are_cut():
    words = {"question": "Why?", "answer": "So.", "seed": 1}
    rows = [row(0, lang="en"), words, row(2, answer=None), row(3, image=None, lang=None)]
    for size in (1, 100):
        result = build(rows, partition_rows=size)
        assert (seeds(result), list(result.ways_out)) == ([0, 1, 3], ["empty_text"])
        assert seeds(build(rows, partition_rows=size, where="lang = 'en'")) == [0]


def test_a_rejected_row_is_named_by_its_index_in_its_split():
    def rows(first, bad):
        texts = ({"question": f"Why {first + n}?", "answer": "So."} for n in range(9))
        return [one | {"answer": None} if n == bad else one for n, one in enumerate(texts)]

    splits = {"train": rows(0, 7), "test": rows(10, None), "dev": rows(20, None)}
    splits["test"][8]["question"] = None
    assert build(splits, **SMALL).partitions > 5
    command("report", "--store=cache", "--output=report.html")
    page = Path("report.html").read_text()
    assert "row 7 of train (" in page
    assert "row 8 of test (" in page
    with pytest.raises(mm_assets.MMAssetsError, match="The first is row 0 of train"):
        build(rows(0, 0)[:1])


def test_the_commands_name_a_row_by_its_index_in_its_split():
    old = build([row(seed) for seed in range(9)], **SMALL)
    new = build([row(seed) for seed in (0, 2, 3, 4, 5, 6, 7, 8, 9)], **SMALL)
    assert new.partitions > 1
    Path("9.png").write_bytes(png(9))
    last = open_cache(new, "all")[8]["sample_id"]
    added, removed = command("diff", old.release, "--store=cache").split("Removed")
    assert "row 1 of train (" in removed
    for asked in (["trace", last], ["trace", "--image=9.png"], ["show", last]):
        assert "row 8 of train (" in command(*asked, "--store=cache")
    assert "row 8 of train (" in added


def test_a_call_does_only_what_its_edit_needs_and_gc_follows():
    def splits(**changes):
        train = [row(seed, **changes) if seed == 4 else row(seed) for seed in range(9)]
        return {"train": train, "test": [row(20), row(21)]}

    first = build(splits(), **SMALL)
    assert (seeds(first, "train"), seeds(first, "test")) == (list(range(9)), [20, 21])
    files = {file: file.stat().st_mtime_ns for file in stored_files()}
    again = build(splits(), **SMALL)
    assert (again.release, again.run_id, again.partitions_built) == (first.release, None, 0)
    assert files == {file: file.stat().st_mtime_ns for file in stored_files()}

    edited = build(splits(answer="Mended."), **SMALL)
    assert edited.partitions > 3
    assert edited.partitions_built <= 2
    assert edited.images_encoded == 0
    collect("cache", 2, apply=True)
    assert "Pattern 4." in held()[0]
    collect("cache", 1, apply=True, grace_hours=0)
    assert "Pattern 4." not in held()[0]
    assert len(stored_files()) == edited.partitions

    shutil.move("cache", "moved")
    report = audit("moved", deep=True)
    assert (report.faults, report.source, report.samples_remade) == ((), "unchanged", 11)
    traced = trace("moved", open_cache("moved", "test")[0]["sample_id"])
    assert Path(traced.source.location, "").is_dir()
    assert json.loads(command("plan", "--store=moved", "--json"))["stale"] == []


def test_a_damaged_shard_fails_the_audit_and_the_same_call_mends_it():
    first = build([row(0)])
    (file,) = stored_files()
    file.write_bytes(file.read_bytes().replace(b"PNG", b"PNH"))
    assert [one.name for one in audit("cache").faults] == [str(file.relative_to("cache"))]
    with pytest.raises(ShardError, match=r"is damaged in the store.*same data"):
        build()
    file.unlink()
    assert [one.fault for one in audit("cache").faults] == ["is missing"]
    assert build([row(0)]).release == first.release
    assert audit("cache").passed


def test_a_generator_that_raises_leaves_the_release_and_cannot_be_half_used():
    def failing():
        yield from map(row, range(9))
        raise KeyError("mine")

    first = build([row(0)])
    with pytest.raises(KeyError, match="mine"):
        build(failing(), **SMALL)
    assert Store("cache").files.lock_holder() is None
    assert build().release == first.release
    assert seeds(first) == [0]
    assert len(stored_files()) == 1

    spoilt = (one for one in [row(0), {"bad": {1}}, row(2)])
    for told in ("is a set", "only once"):
        with pytest.raises(mm_assets.MMAssetsError, match=told):
            build(spoilt)


def test_a_wrong_call_fails_before_it_reads_a_row():
    rows = iter([row(0)])
    with pytest.raises(SettingsError, match=r"'max_pixel' in the keywords.*'max_pixels'"):
        build(rows, max_pixel=1)
    with pytest.raises(SettingsError, match="Hub id or a folder, and not a Linear"):
        build(rows, model=torch.nn.Linear(1, 1))
    with pytest.raises(SettingsError, match="eval_sets takes paths and URLs"):
        build(rows, eval_sets=[datasets.Dataset.from_list([{"question": "?"}])])
    with pytest.raises(ModelError):
        build(rows, model="./absent")
    assert next(rows)["seed"] == 0


def test_keywords_outrank_the_settings_file_and_a_bare_build_repeats_them(capsys):
    Path("mm-assets.toml").write_text('where = "seed = 0"\ndrop_duplicates = true')
    rows = [row(0), row(1), row(1), row(2)]
    result = mm_assets.build(rows, model=MODEL, device="cpu", where="seed > 0")
    assert "mm-assets.toml: drop_duplicates." in capsys.readouterr().out
    assert seeds(result) == [1, 2]
    exclude(".mm-assets", [], [open_cache(result, "all")[0]["sample_id"]], "wrong")
    assert "is repeated" in command("build")
    assert seeds(".mm-assets") == [2]


@pytest.mark.parametrize("by_path", [False, True])
def test_a_purged_row_leaves_the_shards_and_does_not_come_back(by_path):
    for seed in range(3):
        Path(f"image-{seed}.png").write_bytes(png(seed))
    rows = [row(seed, image=f"image-{seed}.png" if by_path else png(seed)) for seed in range(3)]

    def is_gone():
        texts, files = held()
        assert "figure 2" in texts
        return "figure 1" not in texts and "image-1" not in texts and png(1) not in files

    build(rows[1:])  # An older shard has the row too.
    build(rows)
    exclude("cache", ["image-1.png"], [], "withdrawn")
    assert {str(one.relative_to("cache")) for one in stored_files()} <= set(purge("cache").files)
    assert not is_gone()
    successor = purge("cache", apply=True).successor
    assert is_gone()
    report = audit("cache", deep=True)
    assert (report.faults, report.samples_remade, report.excluded.files) == ((), 2, [])
    assert by_path or report.source == "unchanged"

    blanked = stored_files()
    again = build(rows)
    assert (again.release, again.images_encoded, stored_files()) == (successor, 0, blanked)
    reworded = build([*rows, rows[1] | {"answer": "Reworded."}])
    assert seeds(reworded) == [0, 2]
    assert is_gone()
    with pytest.raises(mm_assets.MMAssetsError, match="must be a dict"):
        build([rows[1] | {"answer": "Never validated."}, None], partition_rows=1)
    assert is_gone()
    assert audit("cache").passed

    exclude("cache", [sha256(png(1)).hexdigest()], [], "", undo=True)
    with pytest.raises(ShardError, match=r"row 1 was purged.*same data"):
        build()
    assert seeds(build(rows)) == [0, 1, 2]


def test_a_purged_image_leaves_the_fields_that_are_not_read():
    image(1).save(copy := io.BytesIO(), "BMP")
    spelled = base64.b64encode(copy.getvalue()).decode()
    rows = [row(0, spare=[png(1), copy.getvalue(), png(5)]), row(2, spare=spelled)]
    settings = {"ignore_fields": ["spare"], "keep_columns": ["seed"]}
    Path("1.png").write_bytes(png(1))

    def is_gone():
        texts, files = held()
        assert png(5) in files
        return spelled not in texts and {png(1), copy.getvalue()}.isdisjoint(files)

    first = build(rows, **settings)
    exclude("cache", ["1.png"], [], "withdrawn")
    assert purge("cache").files == [str(one.relative_to("cache")) for one in stored_files()]
    assert not is_gone()
    purge("cache", apply=True)
    assert is_gone()
    report = audit("cache", deep=True)
    assert (report.faults, report.samples_remade, report.excluded.files) == ((), 2, [])

    erased = stored_files()
    again = build(rows, **settings)
    assert (seeds(again), again.partitions_built, stored_files()) == (seeds(first), 0, erased)
    reading = build([*rows, row(3, spare=png(4))], columns={"image": "spare"}, ignore_fields=[])
    assert (seeds(reading), reading.rejected) == ([3], 0)


def test_a_purged_image_leaves_a_text_that_is_too_long_to_be_metadata():
    noise = np.random.default_rng(0).integers(0, 256, (60, 60, 3), np.uint8)
    Image.fromarray(noise).save("noise.png")
    spelled = base64.b64encode(Path("noise.png").read_bytes()).decode()
    rows = [row(0, page=f'<img src="data:image/png;base64,{spelled}">Kept.'), row(2, page=spelled)]
    build(rows, ignore_fields=["page"])
    exclude("cache", ["noise.png"], [], "withdrawn")
    purge("cache", apply=True)
    assert (spelled[100:200] in held()[0], ">Kept." in held()[0]) == (False, True)
    assert audit("cache", deep=True).faults == ()
    assert seeds(build([*rows, row(3)], ignore_fields=["page"])) == [0, 2, 3]
    assert spelled[100:200] not in held()[0]


@pytest.mark.parametrize("alone", [False, True])
def test_a_copy_of_a_purged_image_leaves_the_shards_after_a_change_of_decode(alone):
    (clear := image(1).convert("RGBA")).putalpha(128)
    clear.save("1.png")
    clear.save(copy := io.BytesIO(), "TIFF")
    rows = [row(0, spare=copy.getvalue()), row(1, image=copy.getvalue()), row(2)]
    build(rows[2:])
    exclude("cache", ["1.png"], [], "withdrawn")
    settings = {"decode": "plain", "ignore_fields": ["spare"]}
    build(rows[1:2] if alone else rows, **settings)
    assert (purge("cache", apply=True).successor is None) == alone
    assert copy.getvalue() not in held()[1]
    assert alone or (seeds("cache"), audit("cache", deep=True).faults) == ([0, 2], ())
    assert seeds(build(rows, **settings)) == [0, 2]
    assert copy.getvalue() not in held()[1]


def test_purging_a_black_image_spares_a_black_drawing_on_a_clear_ground():
    (drawing := Image.new("RGBA", (12, 12))).paste((0, 0, 0, 255), (2, 2, 9, 5))
    drawing.save(file := io.BytesIO(), "PNG")
    Image.new("RGB", drawing.size).save("black.png")
    spelled = base64.b64encode(file.getvalue()).decode()
    rows = [row(0, image="black.png"), row(1, image=drawing), row(2, thumbnail=spelled), row(3)]
    settings = {"ignore_fields": ["thumbnail"], "keep_columns": ["seed", "thumbnail"]}
    build(rows, **settings)
    exclude("cache", ["black.png"], [], "a placeholder")
    purge("cache", apply=True)
    assert seeds("cache") == seeds(build(rows, **settings)) == [1, 2, 3]


def test_a_purged_image_in_metadata_leaves_the_shards_and_the_samples():
    Path("1.png").write_bytes(small := png(1, (12, 12)))
    spelled = base64.b64encode(small).decode()
    rows = [row(0, thumbnail=spelled), row(2)]
    build(rows, ignore_fields=["thumbnail"], keep_columns=["seed", "thumbnail"])
    exclude("cache", ["1.png"], [], "withdrawn")
    purge("cache", apply=True)
    assert holders("cache", [spelled.encode()], pictures=False) == []
    assert audit("cache", deep=True).passed
    assert seeds(build(rows)) == [2]
    build([row(2), row(3, thumbnail=spelled)])
    assert audit("cache", deep=True).passed
    assert holders("cache", [spelled.encode()], pictures=False) == []


@pytest.mark.slow
def test_a_purged_clip_leaves_the_fields_that_are_not_read():
    write_clip(Path("a.mp4"), frames=8)
    write_clip(Path("b.mp4"), frames=6)
    remux(Path("a.mp4"), Path("a.mkv"))
    clip, remuxed, other = (Path(name).read_bytes() for name in ("a.mp4", "a.mkv", "b.mp4"))
    spelled = base64.b64encode(clip).decode()
    rows = [row(0, spare=[clip, remuxed, other]), row(2, spare=spelled), row(3, spare="a.mp4")]
    settings = {"ignore_fields": ["spare"], "keep_columns": ["seed"]}

    def left():
        texts, files = held()
        return [spelled in texts, *(one in files for one in (clip, remuxed, other))]

    build(rows, **settings)
    exclude("cache", [], [], "withdrawn", videos=["a.mp4"])
    assert left() == [True] * 4
    purge("cache", apply=True)
    assert left() == [False, False, False, True]
    assert audit("cache", deep=True).passed
    assert seeds(build([*rows, row(4, spare=remuxed)], **settings)) == [0, 2, 3, 4]
    assert left() == [False, False, False, True]


def test_a_purged_row_that_is_edited_does_not_outlast_a_stopped_build(monkeypatch):
    def stopped(*_, **__):
        raise KeyboardInterrupt

    Path("1.png").write_bytes(png(1))
    build([row(0), row(1)])
    exclude("cache", ["1.png"], [], "withdrawn")
    purge("cache", apply=True)
    edited = [row(0), row(1, answer="Edited.", image=png(1)), row(1, image="1.png")]
    with monkeypatch.context() as patch:
        patch.setattr(building, "run_steps", stopped)
        with pytest.raises(KeyboardInterrupt):
            build(edited)
    assert "figure 1" not in held()[0]
    assert audit("cache").passed

    # A kill leaves the rows as they were stored.
    store_rows([("train", edited)], Settings(store="cache", model=str(MODEL)), Progress())
    assert png(1) not in held()[1]
    assert "may hold" in audit("cache").faults[0].fault
    assert seeds(build(edited)) == [0]
    assert "figure 1" not in held()[0]
    assert audit("cache").passed


@pytest.mark.slow
def test_clips_come_as_paths_as_bytes_and_as_frames(tiny):
    write_clip(Path("a.mp4"), frames=8)
    data = Path("a.mp4").read_bytes()
    asked = {"question": "What moves?", "answer": "Blocks."}
    clips = ["a.mp4", data, [image(0), image(1)]]
    cache = open_cache(
        build([asked | {"video": one} for one in clips], model=tiny("qwen3_vl")), "all"
    )
    by_path, by_bytes, frames = (cache.videos(cache[index])[0] for index in range(3))
    assert numbers_of(by_path) == numbers_of(by_bytes) == sorted(numbers_of(by_path))
    assert np.array_equal(frames[0], image(0))
    assert np.array_equal(frames[-1], image(1))
    dataset = datasets.Dataset.from_list([asked | {"video": {"bytes": data, "path": None}}])
    result = build(dataset.cast_column("video", datasets.Video()), model=tiny("qwen3_vl"))
    assert (result.videos_encoded, result.videos_reused) == (0, 1)


@pytest.mark.slow
def test_the_source_may_be_a_url(s3_url):
    fs, folder = fsspec.url_to_fs(s3_url)
    fs.pipe(f"{folder}/0.png", png(0))
    fs.pipe(f"{folder}/rows.jsonl", json.dumps(row(0, image="0.png")).encode())
    assert np.array_equal(open_cache(build(s3_url), "train").image(0, 0), image(0))


@pytest.mark.slow
def test_a_store_in_a_bucket_owns_its_shards_too(s3_url, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("local"))
    rows = [row(seed, image=png(seed)) for seed in range(3)]
    first = build(rows, store=s3_url)
    assert build(rows, store=s3_url).run_id is None
    assert np.array_equal(open_cache(first, "train").image(2, 0), image(2))
    exclude(s3_url, [sha256(png(1)).hexdigest()], [], "withdrawn")
    successor = purge(s3_url, apply=True, force=True).successor
    assert build(rows, store=s3_url).release == successor
    files = Store(s3_url).files
    (shard,) = map(files.read, files.list("source/shards"))
    assert png(2) in shard
    assert png(1) not in shard
    assert not any(png(1) in one.read_bytes() for one in Path("local").rglob("*") if one.is_file())
    assert audit(s3_url, deep=True).passed
    build(rows[:1], store=s3_url)
    collect(s3_url, 1, apply=True, grace_hours=0)
    assert [png(2) in files.read(name) for name in files.list("source/shards")] == [False]
