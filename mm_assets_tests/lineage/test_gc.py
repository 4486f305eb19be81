import errno
import os
import random
import shutil
import time
from contextlib import contextmanager

import pytest

from mm_assets import open_cache
from mm_assets.errors import ShardError, StoreError
from mm_assets.io import digests
from mm_assets.lineage import gc as gc_module
from mm_assets.lineage.audit import audit
from mm_assets.lineage.catalog import list_releases
from mm_assets.lineage.gc import collect
from mm_assets.lineage.takedown.exclude import exclude
from mm_assets.lineage.takedown.purge import purge
from mm_assets.pipeline.build import Build
from mm_assets.store.files.local import LocalFiles
from mm_assets.store.store import Store
from mm_assets_tests.kit.chats import Chats, said
from mm_assets_tests.kit.corpus import png
from mm_assets_tests.kit.frozen import SECOND
from mm_assets_tests.kit.stores import current_records, file_of, flip, lasting_files

PICTURES = 16


def show(chats, shard, numbers, answer="That."):
    """Each row has a picture of its own, and all are of one size."""
    for number in numbers:
        (chats.source / f"p{number}.png").write_bytes(png(100 + number, (160, 160)))
    return chats.write(shard, [said(f"{n}?", answer, images=[f"p{n}.png"]) for n in numbers])


@pytest.fixture(scope="module")
def shown_once(new_chats, tmp_path_factory):
    chats = show(new_chats(tmp_path_factory.mktemp("shown")), "a.jsonl", range(PICTURES))
    chats.build()
    return chats


@pytest.fixture
def chats(shown_once, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(shown_once.folder, tmp_path, dirs_exist_ok=True)
    return Chats(tmp_path)


def gc(project, keep=0, **options):
    return collect(str(project.store), keep, **{"apply": True, **options})


def listed(project):
    return [one.release for one in list_releases(str(project.store))]


def passes(project, release=None):
    return audit(str(project.store), release, drift=False).passed


def has_only_its_release(project):
    report = audit(str(project.store), drift=False)
    return report.passed and report.files_checked == len(lasting_files(project.store))


def keep_only(chats, numbers, **settings):
    return show(chats, "a.jsonl", numbers).build(**settings)["release"]


def features(cache):
    return [item["visual_codes_packed"].numpy().tobytes() for item in cache]


def feature_bytes(project):
    return sum(path.stat().st_size for path in project.store.glob("data/encoded_cache/*"))


@contextmanager
def failing(error, when):
    """Each change of the store for which `when(name)` holds raises `error`."""

    def guarded(change):
        def attempt(self, name, *more):
            if when(name):
                raise error
            return change(self, name, *more)

        return attempt

    with pytest.MonkeyPatch.context() as patch:
        for method in ("adopt", "delete"):
            patch.setattr(LocalFiles, method, guarded(getattr(LocalFiles, method)))
        yield


def test_dropping_half_of_the_pictures_frees_half_as_a_dry_run_says(chats):
    old, whole = current_records(chats)[0].id, feature_bytes(chats)
    new = keep_only(chats, range(0, PICTURES, 2))
    early, late = open_cache(chats.store), open_cache(chats.store)
    expected, before = features(early), lasting_files(chats.store)
    dry = collect(str(chats.store), 0)
    assert lasting_files(chats.store) == before

    done = gc(chats)

    after = lasting_files(chats.store)
    assert set(dry.files) == set(done.files) <= before.keys() - after.keys()
    assert done.bytes_freed == sum(map(len, before.values())) - sum(map(len, after.values()))
    assert dry.bytes_freed == pytest.approx(done.bytes_freed, rel=0.05)
    assert feature_bytes(chats) == pytest.approx(whole / 2, rel=0.1)
    assert (done.kept_releases, done.removed_releases, listed(chats)) == ([new], [old], [new])
    assert features(early) == features(late) == features(open_cache(chats.store)) == expected
    assert has_only_its_release(chats)
    assert (gc(chats).files, chats.build()["shards_built"]) == ([], 0)


def test_a_large_segment_is_not_copied_for_a_few_bytes(chats, monkeypatch):
    monkeypatch.setattr(gc_module, "_SMALL_BYTES", 0)
    keep_only(chats, range(1, PICTURES))
    segment = file_of(chats, "codes").name
    assert segment not in gc(chats).files
    keep_only(chats, range(2, PICTURES))
    assert segment in gc(chats).files


def test_a_full_disk_only_puts_off_compacting(chats):
    old = current_records(chats)[0].id
    keep_only(chats, range(4))
    segment = file_of(chats, "codes").name
    with failing(OSError(errno.ENOSPC, "Full"), lambda name: not (chats.store / name).exists()):
        done = gc(chats)
    assert (done.removed_releases, segment in done.files, passes(chats)) == ([old], False, True)
    assert "no room" in done.doubts[0]
    assert segment in gc(chats).files


def test_a_kill_at_any_point_loses_nothing_and_the_next_gc_finishes(chats):
    show(chats, "b.jsonl", range(4, 8))
    keep_only(chats, range(4))
    expected = features(open_cache(chats.store))
    kept = shutil.copytree(chats.store, chats.folder / "kept")
    holders, changes = set(), []
    with failing(None, lambda name: changes.append(name)):
        gc(chats)
    assert len(changes) > 20
    # The first is the lock's own, and the deleting of receipts and tables is all alike.
    for last in (2, 3, 4, 9, *range(len(changes) - 11, len(changes))):
        shutil.rmtree(chats.store)
        shutil.copytree(kept, chats.store)

        def dies(name, permits=iter(range(last))):  # noqa: B008
            holders.add(Store(chats.store).files.lock_holder().split()[0])
            return next(permits, None) is None

        with failing(KeyboardInterrupt, dies), pytest.raises(KeyboardInterrupt):
            gc(chats)
        assert all(passes(chats, release) for release in listed(chats)), last
        gc(chats)
        assert (features(open_cache(chats.store)), gc(chats).files) == (expected, []), last
    assert "gc" in holders
    assert has_only_its_release(chats)


def fail_in_one_shard(chats):
    """The other shards are encoded, and no release is published."""
    (chats.source / "broken.parquet").write_bytes(b"not parquet")
    with pytest.raises(ShardError):
        chats.build()
    (chats.source / "broken.parquet").unlink()


def die_after_encoding(chats):
    """What was encoded is in segments that nothing refers to."""
    dying = failing(KeyboardInterrupt, lambda name: name.endswith(".entries.safetensors"))
    with dying, pytest.raises(KeyboardInterrupt):
        chats.build()


def stop_after_tokenizing(chats):
    chats.run_steps("tokenized_rows")


def try_one_shard(chats):
    chats.build(max_source_shards=1)


@pytest.mark.parametrize(
    "stop", [fail_in_one_shard, die_after_encoding, stop_after_tokenizing, try_one_shard]
)
def test_what_stopped_builds_saved_or_would_reuse_is_kept_without_source_or_model(chats, stop):
    chats.own_model()
    first, whole = current_records(chats)[0].id, feature_bytes(chats)
    keep_only(chats, [0])
    # Of each build's pictures one is new, and one is only in the release that is about to go.
    for numbers in ([1, 20], [2, 21]):
        stop(show(chats, "a.jsonl", numbers))
    shutil.rmtree(chats.store / "scratch")
    away = [place.rename(f"{place}-away") for place in (chats.source, chats.model)]
    done = gc(chats)
    for place in away:
        place.rename(str(place).removesuffix("-away"))
    assert (first in done.removed_releases, "--drop-draft" in done.doubts[0]) == (True, True)
    assert feature_bytes(chats) < whole / 2
    assert chats.build()["shards_built"] == (stop in (die_after_encoding, stop_after_tokenizing))
    result = show(chats, "a.jsonl", [1, 2, 20, 21]).build()
    assert result["images_encoded"] == (stop is stop_after_tokenizing)
    gc(chats)
    assert has_only_its_release(chats)


def test_a_draft_keeps_no_features_of_another_contract_and_can_be_dropped(chats):
    other = file_of(chats, "codes").name
    chats.build(precision="float32")
    show(chats, "b.jsonl", [20]).run_steps("encoded_cache", precision="float32")
    done = gc(chats)
    assert (other in done.files, has_only_its_release(chats)) == (True, False)
    gc(chats, drop_draft=True)
    assert (has_only_its_release(chats), gc(chats).doubts) == (True, [])


def test_building_one_config_does_not_give_up_the_unreleased_work_on_the_others(chats):
    for config in ("x", "y"):
        shutil.copytree(chats.source, chats.folder / config)
    for config, number in (("x", 2), ("y", 3)):
        (chats.folder / config).rename(chats.source / config)
        chats.write(f"{config}/a.jsonl", [said("So?", "So.", images=[f"{number}.png"])])
    fail_in_one_shard(chats)
    chats.build(include=["x"])
    gc(chats)
    assert chats.build()["images_encoded"] == 0


def test_without_a_draft_all_that_a_stopped_build_may_need_is_kept(chats):
    keep_only(chats, [0])
    die_after_encoding(show(chats, "b.jsonl", [1, 20]))
    (chats.store / "draft.json").unlink()
    assert "--drop-draft" in gc(chats).doubts[0]
    chats.run_steps("source_shards")
    gc(chats)
    assert chats.build()["images_encoded"] == 0
    assert (gc(chats).doubts, has_only_its_release(chats)) == ([], True)


def test_an_old_stores_packs_are_compacted_and_its_stopped_builds_packs_kept(tmp_path):
    chats = Chats(tmp_path, SECOND / "models/llava")
    shutil.copytree(SECOND / "stores/leaky", chats.store)
    shutil.copytree(SECOND / "source/questions", chats.source, dirs_exist_ok=True)
    pack = file_of(chats, "codes").name
    left = chats.store / f"scratch/checkpoints/{'a' * 64}/{'b' * 32}.safetensors"
    left.parent.mkdir(parents=True)
    shutil.copy(chats.store / pack, left)
    assert (gc(chats).files, left.exists()) == ([], True)
    for shard in chats.source.rglob("*.jsonl"):
        shard.write_text("".join(shard.read_text().splitlines(keepends=True)[:2]))
    assert chats.build()["images_encoded"] == 0
    expected = features(open_cache(chats.store, "all"))
    assert (pack in gc(chats).files, left.exists()) == (True, False)
    assert (features(open_cache(chats.store, "all")), passes(chats)) == (expected, True)


@pytest.mark.parametrize("stopped", [None, "with other settings", "after the last release"])
def test_an_old_store_is_collected_unless_its_last_build_was_stopped(tmp_path, stopped):
    store = shutil.copytree(SECOND / "stores/mixed", tmp_path / "store")
    shutil.rmtree(store / "pins")
    newer, older = (one.release for one in list_releases(str(store)))
    # That leaves receipts which no release names, as a failed build does.
    gone, stays = (newer, older) if stopped == "after the last release" else (older, newer)
    for record in store.glob(f"releases/{gone}*"):
        record.unlink()
    (store / "current").write_text(f"{stays}\n")
    if stopped == "with other settings":
        (store / "last-attempt.toml").write_text("format = 2\n")
    done = collect(str(store), 0, apply=True)
    assert (bool(done.files), bool(done.doubts)) == (not stopped, bool(stopped))
    assert audit(str(store), drift=False).faults == ()


def test_no_order_of_builds_stops_and_gc_encodes_a_wanted_picture_twice(chats):
    chance, had = random.Random(1), set(range(PICTURES))
    for _ in range(3):
        numbers = chance.sample(range(PICTURES + 8), 6)
        show(show(chats, "a.jsonl", numbers[:4]), "b.jsonl", numbers[2:])
        stop = chance.choice([fail_in_one_shard, stop_after_tokenizing])
        stop(chats)
        gc(chats)
        new = set(numbers) - had if stop is stop_after_tokenizing else ()
        assert chats.build()["images_encoded"] == len(new)
        gc(chats)
        had = set(numbers)
    assert has_only_its_release(chats)


def test_trials_do_not_push_out_full_releases(chats):
    second, third = (keep_only(chats, [number]) for number in range(2))
    trials = [keep_only(chats, [number], max_source_shards=1) for number in range(2, 5)]
    assert gc(chats, keep=2).kept_releases == [trials[2], trials[1], third, second]
    assert all(passes(chats, release) for release in listed(chats))
    assert gc(chats).kept_releases == [third]


def test_splits_stay_sticky_after_the_release_that_placed_them_has_gone(chats):
    first = current_records(chats)[0].id
    split = list(open_cache(chats.store, "all").manifest["split"])
    keep_only(chats, [30], test_fraction=0.5)
    ledgers = {n: d for n, d in lasting_files(chats.store).items() if n.startswith("ledgers/")}
    assert gc(chats, grace_hours=0).removed_releases == [first]
    assert ledgers.items() <= lasting_files(chats.store).items()
    keep_only(chats, range(PICTURES), test_fraction=0.01)
    assert list(open_cache(chats.store, "all").manifest["split"]) == split


@pytest.mark.parametrize("damaged", ["data/encoded_cache", "references"])
def test_what_can_repair_a_damaged_release_is_kept(chats, damaged):
    keep_only(chats, range(4))
    donor = shutil.copy(segment := chats.store / file_of(chats, "codes").name, chats.folder)
    gc(chats)
    hit = [chats.store / file_of(chats, "codes").name]
    shutil.copy(donor, segment)
    flip(*(hit if damaged != "references" else chats.store.glob("references/*/*")))
    gc(chats)
    assert (chats.build()["images_encoded"], passes(chats)) == (0, True)


@pytest.mark.parametrize("kind", ["entries", "places"])
def test_rot_that_nothing_has_noticed_in_references_costs_no_features(chats, monkeypatch, kind):
    (file,) = chats.store.glob(f"data/encoded_cache/*.{kind}.safetensors")
    stamp, before = digests.stamp, digests.settled_stamp(file)
    monkeypatch.setattr(digests, "stamp", lambda path: before if path == file else stamp(path))
    gc(chats, apply=False)
    flip(file, at=0.99)
    assert gc(chats).files == []
    assert (chats.build()["images_encoded"], passes(chats)) == (0, True)


def test_a_teachers_outputs_stay_and_go_with_their_release(taught, teaching):
    taught.build(model=teaching["model"])
    assert not gc(taught, keep=2).files
    gc(taught)
    assert not [name for name in lasting_files(taught.store) if "teacher" in name]
    assert passes(taught)


def test_files_that_are_not_the_stores_own_are_left(chats):
    digest = "a" * 64
    foreign = [
        "notes.txt",
        "data/encoded_cache/mine.safetensors",
        f"data/mine/{digest}.parquet",
        f"data/encoded_cache/{digest}.safetensors.bak",
        f"receipts/encoded_cache/old/{digest}.json",
        "references/encoded_cache/mine.json",
        "releases/README.json",
        "scratch/checkpoints/model.safetensors",
    ]
    own = f"data/encoded_cache/{digest}.safetensors"
    for name in (*foreign, own):
        (chats.store / name).parent.mkdir(parents=True, exist_ok=True)
        (chats.store / name).write_text("kept")
    assert gc(chats).files == [own]
    assert all((chats.store / name).exists() for name in foreign)


def test_it_refuses_beside_a_build_and_while_the_current_release_cannot_be_read(chats):
    with Build(chats.resolved(), "nightly"):
        for apply in (False, True):
            with pytest.raises(StoreError, match="held by run nightly"):
                gc(chats, apply=apply)
    flip(chats.store / f"releases/{current_records(chats)[0].id}.json")
    with pytest.raises(StoreError, match="cannot be read"):
        gc(chats)


def test_a_kept_release_with_a_damaged_record_keeps_its_files(chats):
    old, segment = current_records(chats)[0].id, file_of(chats, "codes").name
    keep_only(chats, [20])
    flip(chats.store / f"releases/{old}.json")
    assert [one.damaged for one in list_releases(str(chats.store))] == [False, True]
    assert gc(chats, keep=2).files == []
    assert segment in gc(chats).files


def test_young_files_stay_and_a_young_release_keeps_its_old_ones(chats):
    first, segment = current_records(chats)[0].id, file_of(chats, "codes").name
    second = keep_only(chats, range(4))
    keep_only(chats, [20])
    two_days_ago = time.time() - 48 * 3600
    for name in lasting_files(chats.store):
        if second not in name and name != segment:
            os.utime(chats.store / name, (two_days_ago, two_days_ago))
    done = gc(chats, grace_hours=24)
    assert (done.removed_releases, passes(chats, second)) == ([first], True)
    assert (segment in done.files, "grace period" in done.doubts[0]) == (False, True)


def test_after_a_purge_no_young_file_is_kept_that_would_fail_the_audit(chats):
    exclude(str(chats.store), [str(chats.source / "p0.png")], [], "Asked for")
    old = purge(str(chats.store), apply=True).successor
    keep_only(chats, range(4))
    two_days_ago = time.time() - 48 * 3600
    for path in (*chats.store.glob("releases/*"), *chats.store.glob("receipts/*/*")):
        os.utime(path, (two_days_ago, two_days_ago))
    assert (gc(chats, grace_hours=24).removed_releases, passes(chats)) == ([old], True)


def test_a_release_stays_while_a_trainer_has_it_open(chats):
    reader = open_cache(chats.store)
    old = reader.release
    report = chats.store / f"scratch/reports/{old}.html"
    report.parent.mkdir(exist_ok=True)
    report.touch()
    chats.build(max_reject_fraction=1)
    new = keep_only(chats, [20])
    assert gc(chats).in_use == [old]
    assert len(list(reader)) == len(reader)
    del reader
    removed = gc(chats, grace_hours=0).removed_releases
    assert (removed, listed(chats), report.exists()) == ([old], [new], False)
