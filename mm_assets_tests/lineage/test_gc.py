import os
import shutil
import time
import uuid

import pytest

from mm_assets import open_cache
from mm_assets.errors import ShardError, StoreError
from mm_assets.lineage.audit import audit
from mm_assets.lineage.catalog import list_releases
from mm_assets.lineage.gc import collect
from mm_assets.pipeline.build import Build
from mm_assets.pipeline.executors import tasks
from mm_assets.store.files.local import LocalFiles
from mm_assets.store.store import Store
from mm_assets_tests.kit.corpus import make_row
from mm_assets_tests.kit.project import CHESS_0, CHESS_1, MAZE
from mm_assets_tests.kit.stores import current_records, file_of, flip, lasting_files


def gc(project, keep=0, **options):
    return collect(str(project.store), keep, **{"apply": True, **options})


def listed(project):
    return [one.release for one in list_releases(str(project.store))]


def passes(project, release=None):
    return audit(str(project.store), release, drift=False).passed


def reword(project, answer, **settings):
    project.write(MAZE, [make_row(4, answer=answer), make_row(5)])
    return project.build(**settings)["release"]


def replace_pictures(project):
    project.write(MAZE, [make_row(20)])
    return project.build()["release"]


def test_a_dry_run_deletes_nothing_and_says_what_applying_then_frees(built):
    old, new = current_records(built)[0].id, replace_pictures(built)
    before = lasting_files(built.store)
    dry = collect(str(built.store), 0)
    assert lasting_files(built.store) == before
    done = gc(built)
    gone = before.keys() - lasting_files(built.store).keys()
    assert set(dry.files) == set(done.files) == gone
    assert dry.bytes_freed == done.bytes_freed == sum(len(before[name]) for name in gone)
    assert (done.kept_releases, done.removed_releases, listed(built)) == ([new], [old], [new])
    report = audit(str(built.store), drift=False)
    assert report.passed
    assert report.files_checked == len(lasting_files(built.store))
    assert built.build()["shards_built"] == 0


def test_trials_do_not_push_out_full_releases(built):
    _, second, third = (reword(built, answer) for answer in "abc")
    trials = [
        built.build(max_source_shards=1, max_long_edge=cap)["release"] for cap in (96, 128, 160)
    ]
    assert gc(built, keep=2).kept_releases == [trials[2], trials[1], third, second]
    assert all(passes(built, release) for release in listed(built))
    assert gc(built).kept_releases == [third]


def test_splits_stay_sticky_after_the_release_that_placed_them_has_gone(built):
    first = built.build()["release"]
    rows = built.rows[CHESS_0]
    built.write(CHESS_0, [make_row(30)])
    built.build(test_fraction=0.5)
    ledgers = {n: d for n, d in lasting_files(built.store).items() if n.startswith("ledgers/")}
    assert gc(built).removed_releases == [first]
    assert ledgers.items() <= lasting_files(built.store).items()
    built.write(CHESS_0, rows)
    assert built.build(test_fraction=0.01)["release"] == first


def fail_in_one_shard(project):
    """The other new shard is encoded, and no release is published."""
    (project.source / "Chess/broken.parquet").write_bytes(b"not parquet")
    with pytest.raises(ShardError):
        project.build()
    (project.source / "Chess/broken.parquet").unlink()


def die_before_assembling(project):
    """What was encoded is in checkpoints alone."""

    def write_checked(path, kind, entries, write=tasks.write_checked):
        if list(project.store.glob("scratch/checkpoints/*/*")):
            raise KeyboardInterrupt
        write(path, kind, entries)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tasks, "write_checked", write_checked)
        with pytest.raises(KeyboardInterrupt):
            project.build()


def stop_after_tokenizing(project):
    with Build(project.resolved(), str(uuid.uuid4())) as build:
        assert len(list(build.run_stage("tokenized_rows", list(project.rows)))) == len(project.rows)


@pytest.mark.parametrize("away", [None, "source", "model", "last-attempt.toml"])
@pytest.mark.parametrize("stop", [fail_in_one_shard, die_before_assembling, stop_after_tokenizing])
def test_work_that_is_in_no_release_yet_is_kept(built, stop, away):
    built.own_model()
    first = built.build()["release"]
    only_in_first = file_of(built, "tokens", 1).name
    replace_pictures(built)
    # One picture pair is new, and one is only in the release that is about to go.
    built.write(CHESS_1, [make_row(40), make_row(5)])
    stop(built)
    receipts = {n: d for n, d in lasting_files(built.store).items() if CHESS_1.encode() in d}
    place = away and (built.store if away.endswith("toml") else built.folder) / away
    (built.store / "last-build.toml").unlink()
    hidden = place and place.rename(built.folder / "hidden")
    done = gc(built)
    if hidden:
        hidden.rename(place)
    assert (done.removed_releases, bool(done.doubts)) == ([first], bool(away))
    assert only_in_first in done.files
    assert receipts.items() <= lasting_files(built.store).items()
    assert built.build()["images_encoded"] == (2 if stop is stop_after_tokenizing else 0)
    assert passes(built)


def test_unreleased_work_keeps_the_earlier_receipts_that_lead_to_it(built):
    rows = built.rows[MAZE]
    replace_pictures(built)
    built.write(MAZE, rows)
    with Build(built.resolved(answer_format=" So: {answer}"), "trial") as build:
        list(build.run_stage("tokenized_rows", [MAZE]))
    hidden = built.source.rename(built.folder / "hidden")
    gc(built)
    hidden.rename(built.source)
    with Build(built.resolved(answer_format=" So: {answer}"), "again") as build:
        list(build.run_stage("encoded_cache", [MAZE]))
        assert build.computed["encoded_cache"] == 0
        assert "again" not in {
            r.run_info.run_id
            for s, r in build.partition(MAZE).receipts.items()
            if s != "encoded_cache"
        }


def test_unreleased_work_goes_once_the_last_build_has_no_use_for_it(built):
    built.write(CHESS_1, [make_row(40)])
    die_before_assembling(built)
    with Build(built.resolved(precision="float32", max_long_edge=64), "other"):
        pass
    done = gc(built)
    assert any(name.startswith("scratch/checkpoints/") for name in done.files)
    assert any(name.startswith("receipts/tokenized_rows/") for name in done.files)
    assert not any(name.startswith("receipts/validated_rows/") for name in done.files)


def test_an_old_release_keeps_the_pack_that_can_repair_the_current_one(built):
    donor = file_of(built, "codes", 1).name
    built.write(MAZE, [make_row(4)])
    built.build()
    flip(built.store / file_of(built, "codes", 1).name)
    assert donor not in gc(built).files
    assert built.build()["images_encoded"] == 0
    assert donor in gc(built).files


def test_a_teachers_outputs_stay_and_go_with_their_release(taught, teaching):
    taught.build(model=teaching["model"])
    assert not gc(taught, keep=2).files
    gc(taught)
    assert not [name for name in lasting_files(taught.store) if "teacher" in name]
    assert passes(taught)


def test_files_that_are_not_the_stores_own_are_left(built):
    digest = "a" * 64
    foreign = [
        "notes.txt",
        "data/encoded_cache/mine.safetensors",
        f"data/mine/{digest}.parquet",
        f"data/encoded_cache/{digest}.safetensors.bak",
        f"receipts/encoded_cache/old/{digest}.json",
        "releases/README.json",
        "scratch/checkpoints/model.safetensors",
    ]
    own = f"data/encoded_cache/{digest}.safetensors"
    for name in (*foreign, own):
        (built.store / name).parent.mkdir(parents=True, exist_ok=True)
        (built.store / name).write_text("kept")
    assert gc(built).files == [own]
    assert all((built.store / name).exists() for name in foreign)


@pytest.mark.parametrize("apply", [False, True])
def test_it_refuses_beside_a_build_and_names_it(built, apply):
    with Build(built.resolved(), "nightly"), pytest.raises(StoreError, match="held by run nightly"):
        gc(built, apply=apply)


def test_it_refuses_while_the_current_release_cannot_be_read(built):
    flip(built.store / f"releases/{current_records(built)[0].id}.json")
    with pytest.raises(StoreError, match="cannot be read"):
        gc(built)


def test_a_kept_release_with_a_damaged_record_keeps_its_files(built):
    old, pack = current_records(built)[0].id, file_of(built, "codes", 1).name
    replace_pictures(built)
    flip(built.store / f"releases/{old}.json")
    assert [one.damaged for one in list_releases(str(built.store))] == [False, True]
    assert gc(built, keep=2).files == []
    assert pack in gc(built).files


@pytest.mark.parametrize("deletions", [1, 2, 3, 12, 20])
def test_a_crash_leaves_no_broken_release_and_the_next_gc_finishes(built, deletions):
    reword(built, "a")
    replace_pictures(built)
    delete, permits, holders = LocalFiles.delete, iter(range(deletions)), set()

    def dying(self, name):
        holders.add(Store(built.store).files.lock_holder().split()[0])
        if next(permits, None) is None:
            raise KeyboardInterrupt
        delete(self, name)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalFiles, "delete", dying)
        with pytest.raises(KeyboardInterrupt):
            gc(built)
    assert holders == {"gc"}
    assert all(passes(built, release) for release in listed(built))
    gc(built)
    assert len(lasting_files(built.store)) == audit(str(built.store), drift=False).files_checked


def test_a_young_release_keeps_all_its_files_however_old_they_are(built):
    first = current_records(built)[0].id
    second = reword(built, "a")
    replace_pictures(built)
    two_days_ago = time.time() - 48 * 3600
    for name in lasting_files(built.store):
        if second not in name:
            os.utime(built.store / name, (two_days_ago, two_days_ago))
    stray = shutil.copy(
        built.store / "current", built.store / f"data/encoded_cache/{'a' * 64}.json"
    )
    done = gc(built, grace_hours=24)
    assert (done.removed_releases, done.bytes_in_grace) == ([first], os.path.getsize(stray))
    assert passes(built, second)


def test_a_release_stays_while_a_trainer_has_it_open(built):
    reader = open_cache(built.store)
    old = reader.release
    report = built.store / f"scratch/reports/{old}.html"
    report.parent.mkdir(exist_ok=True)
    report.touch()
    built.build(max_reject_fraction=1)
    new = replace_pictures(built)
    assert gc(built).in_use == [old]
    assert len(list(reader)) == len(reader)
    del reader
    removed = gc(built, grace_hours=0).removed_releases
    assert (removed, listed(built), report.exists()) == ([old], [new], False)


def test_building_one_config_does_not_give_up_the_unreleased_codes_of_the_others(project):
    (project.source / "Chess/bad.parquet").write_text("not Parquet")
    with pytest.raises(ShardError):
        project.build()
    project.build(include=["Maze*"])
    gc(project)
    (project.source / "Chess/bad.parquet").unlink()
    assert project.build()["images_encoded"] == 0
