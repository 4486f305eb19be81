"""Stores that the first release wrote, held to what a client saw in them then."""

import pytest

from mm_assets import open_cache
from mm_assets.lineage.audit import audit
from mm_assets.lineage.diff import diff
from mm_assets.lineage.gc import collect
from mm_assets.lineage.trace import trace
from mm_assets.pipeline.inputs import Inputs
from mm_assets.pipeline.planning.forecast import forecast
from mm_assets.pipeline.planning.plan import make_plan
from mm_assets.pipeline.progress import Progress
from mm_assets.report import write_report
from mm_assets.report.sample import find_sample
from mm_assets.store.last_build import resume_settings
from mm_assets_tests.kit import client
from mm_assets_tests.kit.frozen import FIRST as FROZEN
from mm_assets_tests.kit.frozen import Frozen, assert_kept
from mm_assets_tests.kit.stores import flip, lasting_files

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
PLACES = {"overlay": FROZEN / "overlay"}


def copied(folder, name):
    places = FROZEN / "stores" / name, FROZEN / "source", FROZEN / "models" / name
    return Frozen(folder, *places, SETTINGS[name])


@pytest.fixture(params=SETTINGS)
def frozen(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return copied(tmp_path, request.param)


def test_every_release_opens_and_audits_and_nothing_is_written(frozen):
    before = lasting_files(frozen.store)
    for seen in frozen.seen:
        assert_kept(seen, frozen.view(seen["release"], source=frozen.source, **PLACES))
        report = audit(str(frozen.store), seen["release"], deep=True, flags=frozen.places())
        assert (report.faults, report.samples_remade) == ((), len(seen["items"]))
        assert (report.source, report.model) == ("unchanged", "unchanged")
    first = frozen.seen[-1]["items"][0]["sample_id"]
    assert trace(str(frozen.store), first).placement.split == frozen.seen[-1]["items"][0]["split"]
    assert find_sample(str(frozen.store), first, None, Progress()).row == 0
    page = write_report(str(frozen.store), frozen.folder / "page.html")
    assert page.rows == len(frozen.seen[-1]["items"])
    assert lasting_files(frozen.store) == before


def test_a_rebuild_encodes_nothing_and_moves_nothing(frozen):
    seen = frozen.seen[-1]
    result = frozen.build(**frozen.own)
    assert (result["images_encoded"], result["teacher_samples_scored"]) == (0, 0)
    assert result["groups_left_train"] == 0
    assert_kept(seen | {"release": result["release"]}, frozen.view(source=frozen.source, **PLACES))

    found = diff(str(frozen.store), seen["release"], "current")
    assert (found.added, found.removed, found.changed, found.moved) == ([], [], [], [])
    assert (found.unchanged, found.contracts) == (len(seen["items"]), [])
    old, new = open_cache(frozen.store, release=seen["release"]), open_cache(frozen.store)
    assert old.manifest["content_id"].tolist() == new.manifest["content_id"].tolist()
    assert [item["messages"] for item in old] == [item["messages"] for item in new]

    loader = client.loader_of(open_cache(frozen.store, "train"))
    loader.load_state_dict(seen["loader_state"])
    assert [batch["sample_ids"] for batch, _ in loader] == seen["batches_after_state"]
    for release in (seen["release"], result["release"]):
        assert audit(str(frozen.store), release, drift=False).faults == ()
    collect(str(frozen.store), 0, apply=True, grace_hours=0)
    assert audit(str(frozen.store), drift=False).faults == ()


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [("qwen3_vl", "profile", "legacy_cap_qwen"), ("idefics3", "image_splitting", "false")],
)
def test_a_plan_names_the_setting_that_keeps_the_features(tmp_path, name, setting, value):
    frozen = copied(tmp_path, name)

    def advice(**settings):
        inputs = Inputs(frozen.resolved(**settings).settings)
        shards = forecast(inputs, make_plan(inputs)).shards
        return {why.rpartition(" ")[2] for one in shards for why in one.reasons if "To keep" in why}

    unset = {key: own for key, own in frozen.own.items() if key != setting}
    assert (advice(**unset), advice(**frozen.own)) == ({f"{setting}={value}"}, set())
    assert frozen.build(**unset)["images_encoded"] > 0


def test_a_saved_loader_state_resumes_on_the_old_release(frozen):
    for seen in frozen.seen:
        loader = client.loader_of(open_cache(frozen.store, "train", seen["release"]))
        loader.load_state_dict(seen["loader_state"])
        assert [batch["sample_ids"] for batch, _ in loader] == seen["batches_after_state"]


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


def test_an_old_default_does_not_stick_to_a_new_source(frozen):
    settings = resume_settings({"store": str(frozen.store)}).settings
    assert (settings.profile, settings.image_splitting, settings.test_fraction) == (None, None, 0.2)
