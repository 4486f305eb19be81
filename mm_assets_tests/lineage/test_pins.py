import gc
import json
import os
import pickle
import shutil
import time

import pytest
from typer.testing import CliRunner

from mm_assets import open_cache
from mm_assets.cli import app
from mm_assets.errors import SettingsError
from mm_assets.lineage.gc import collect
from mm_assets.store.files import readers
from mm_assets_tests.kit.project import CHESS_0
from mm_assets_tests.kit.stores import current_records


@pytest.fixture
def project(built):
    return built


@pytest.fixture
def old(project):
    """The id of a release that is no longer current."""
    release = current_records(project)[0].id
    project.write(CHESS_0, project.rows[CHESS_0][1:])
    project.build()
    return release


def removed(project):
    gc.collect()
    return collect(str(project.store), 0, apply=True, grace_hours=0).removed_releases


def test_a_pin_names_a_release_and_keeps_it_until_it_is_removed(project, old):
    def pin(*arguments, status=0):
        done = CliRunner().invoke(app, ["pin", *arguments, "--store", str(project.store), "--json"])
        assert done.exit_code == status
        return json.loads(done.stdout)

    assert pin("paper-v1", old[:6]) == {"paper-v1": old}
    assert "already pins" in pin("paper-v1", status=1)["error"]
    assert "cannot name a pin" in pin("../current", status=2)["error"]
    assert removed(project) == []
    assert open_cache(project.store, release="paper-v1").release == old
    assert pin("paper-v1", "--remove") == {}
    assert removed(project) == [old]


def test_a_pickled_copy_holds_its_release(project, old):
    copy = pickle.loads(pickle.dumps(open_cache(project.store, release=old)))
    assert removed(project) == []
    del copy
    assert removed(project) == [old]


def test_a_selection_is_a_cache_of_its_own(project, old):
    whole = open_cache(project.store, release=old)
    ids = list(whole.manifest["sample_id"])
    for wanted in ([5, 2], [ids[5], ids[2]], whole.manifest["sample_id"][[5, 2]]):
        part = whole.select(wanted)
        assert [item["sample_id"] for item in part] == [ids[5], ids[2]]
        assert list(part.manifest["sample_id"]) == [ids[5], ids[2]]
    part = whole.select(whole.manifest["config"] == "Chess")
    assert {item["config"] for item in part} == {"Chess"}
    assert len(part) == len(part.lengths) == 4
    with pytest.raises(SettingsError, match="a mask of 6 values"):
        whole.select([True, False])
    del whole
    assert removed(project) == []


def test_a_release_is_kept_for_a_day_after_it_was_last_read(built, monkeypatch):
    def age(hours):
        for path in built.store.rglob("*"):
            os.utime(path, (then := time.time() - 3600 * hours, then))

    def would_go(**options):
        return collect(str(built.store), 0, **options).removed_releases

    cache = open_cache(built.store)
    old, note = cache.release, built.store / "scratch/opened" / cache.release
    built.build(test_fraction=0.5)
    age(72)
    # What a kill would leave of a loop that has run for days.
    monkeypatch.setattr(readers, "monotonic", lambda: time.monotonic() + 72 * 3600)
    cache[0]
    assert note.stat().st_mtime > time.time() - 3600
    del cache
    gc.collect()
    assert (would_go(), would_go(grace_hours=0)) == ([], [old])
    age(23)
    assert collect(str(built.store), 0, apply=True).lately_read == [old]
    age(25)
    assert collect(str(built.store), 0, apply=True).removed_releases == [old]


def test_a_store_in_which_no_reading_can_be_noted_still_opens(built):
    shutil.rmtree(built.store / "scratch")
    (built.store / "scratch").touch()
    assert len(list(open_cache(built.store))) == 6
