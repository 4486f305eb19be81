"""Stores that the first release wrote, held to what a client saw in them then."""

import re

import pytest
from typer.testing import CliRunner

from mm_assets import open_cache
from mm_assets.cli import app
from mm_assets.lineage.audit import audit
from mm_assets.lineage.diff import diff
from mm_assets.pipeline.progress import Progress
from mm_assets.report.sample import find_sample
from mm_assets.store.last_build import resume_settings
from mm_assets_tests.kit.chats import warnings_of
from mm_assets_tests.kit.frozen import FIRST as FROZEN
from mm_assets_tests.kit.frozen import Frozen
from mm_assets_tests.kit.stores import flip

SETTINGS = {
    "uniar": {"overlay": FROZEN / "overlay"},
    "qwen3_vl": {
        "include": "Chess",
        "teacher_model": FROZEN / "models/teacher",
        "teacher_top_k": 4,
        "system_prompt": "Be brief.",
        "profile": "legacy_cap_qwen",
    },
    "idefics3": {
        "include": "Chess,Maze*",
        "split_unit": "images",
        "strip_thought_prefixes": True,
        "image_splitting": False,
    },
}


def copied(folder, name):
    places = FROZEN / "stores" / name, FROZEN / "source", FROZEN / "models" / name
    return Frozen(folder, *places, SETTINGS[name])


@pytest.fixture(params=SETTINGS)
def frozen(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return copied(tmp_path, request.param)


def test_a_store_works_as_it_lies_and_its_rebuild_encodes_and_moves_nothing(frozen):
    frozen.assert_works_as_it_lies()
    seen, store = frozen.seen[-1], str(frozen.store)
    assert find_sample(store, seen["items"][0]["sample_id"], None, Progress()).row == 0
    settings = resume_settings({"store": store}).settings
    assert (settings.profile, settings.image_splitting, settings.test_fraction) == (None, None, 0.2)

    frozen.assert_rebuild_changes_nothing()
    found = diff(store, seen["release"], "current")
    assert (found.added, found.removed, found.changed, found.moved) == ([], [], [], [])
    assert (found.unchanged, found.contracts) == (len(seen["items"]), [])
    old, new = open_cache(store, release=seen["release"]), open_cache(store)
    assert old.manifest["content_id"].tolist() == new.manifest["content_id"].tolist()
    assert [item["messages"] for item in old] == [item["messages"] for item in new]
    assert audit(store, seen["release"], drift=False).faults == ()
    frozen.assert_sound_after_gc()


def test_a_file_named_test_that_was_trained_on_is_held_out_only_when_asked(tmp_path):
    frozen = copied(tmp_path, "uniar")

    def built(**settings):
        warnings = warnings_of(frozen.build(**frozen.own, **settings))
        manifest = open_cache(frozen.store).manifest
        own = manifest[manifest["shard"] == "Maze & Co/test.jsonl"]
        return "train" in set(own["split"]), "held_out_name" in warnings

    assert built() == built(system_prompt="Be brief.") == (True, True)
    assert built(source_splits=True) == (False, False)


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [("qwen3_vl", "profile", "legacy_cap_qwen"), ("idefics3", "image_splitting", "false")],
)
def test_a_plan_names_the_setting_that_keeps_the_features(tmp_path, name, setting, value):
    frozen = copied(tmp_path, name)

    def advice(**settings):
        done = CliRunner().invoke(app, ["plan", "--json", *frozen.options(**settings)])
        return set(re.findall(r'To keep [^"]* (\w+=\w+)', done.stdout))

    unset = {key: own for key, own in frozen.own.items() if key != setting}
    assert (advice(**unset), advice(**frozen.own)) == ({f"{setting}={value}"}, set())
    assert frozen.build(**unset)["images_encoded"] > 0


def test_a_config_renamed_at_the_upgrade_keeps_its_splits(tmp_path):
    frozen = copied(tmp_path, "qwen3_vl")
    (frozen.source / "Chess").rename(frozen.source / "Draughts")
    frozen.build(**frozen.own | {"include": "Draughts"})
    splits = [item["split"] for item in frozen.seen[-1]["items"]]
    assert open_cache(frozen.store).manifest["split"].tolist() == splits


@pytest.mark.parametrize("folder", ["data/encoder_contract", "data/tokenized_rows", "ledgers"])
def test_damage_to_an_old_store_is_named(tmp_path, folder):
    frozen = copied(tmp_path, "qwen3_vl")
    file = min(path for path in (frozen.store / folder).rglob("*") if path.is_file())
    flip(file)
    faults = audit(str(frozen.store), drift=False).faults
    assert [fault.name for fault in faults] == [file.relative_to(frozen.store).as_posix()]
