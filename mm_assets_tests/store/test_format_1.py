"""Stores that the first release wrote, held to what a client saw in them then."""

import json
import shutil
from pathlib import Path

import pytest

from mm_assets import open_cache
from mm_assets.lineage.audit import audit
from mm_assets.lineage.diff import diff
from mm_assets.lineage.gc import collect
from mm_assets.lineage.trace import trace
from mm_assets.pipeline.progress import Progress
from mm_assets.report import write_report
from mm_assets.report.sample import find_sample
from mm_assets.store.last_build import resume_settings
from mm_assets_tests.kit import client
from mm_assets_tests.kit.project import Project
from mm_assets_tests.kit.stores import flip, lasting_files

FROZEN = Path(__file__).parents[1] / "frozen/format-1"
FRACTIONS = {"test_fraction": 0.2, "validation_fraction": 0.2}
SETTINGS = {
    "uniar": {"overlay": FROZEN / "overlay"},
    "qwen3_vl": {
        "include": "Chess",
        "teacher_model": FROZEN / "models/teacher",
        "teacher_top_k": 4,
        "system_prompt": "Be brief.",
    },
    "idefics3": {"include": "Chess,Maze*", "split_unit": "images", "strip_thought_prefixes": True},
}


class Frozen(Project):
    def __init__(self, folder, name):
        super().__init__(folder, FROZEN / "models" / name)
        shutil.copytree(FROZEN / "stores" / name, self.store)
        shutil.copytree(FROZEN / "source", self.source)
        self.own = {**SETTINGS[name], **FRACTIONS}
        self.seen = json.loads((FROZEN / "seen" / f"{name}.json").read_text())

    def places(self):
        named = self.settings(**self.own)
        return {n: named[n] for n in ("source", "overlay", "model", "teacher_model") if n in named}

    def view(self, release=None):
        return client.view(self.store, release, source=self.source, overlay=FROZEN / "overlay")


@pytest.fixture(params=SETTINGS)
def frozen(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Frozen(tmp_path, request.param)


def assert_kept(then, now, where=""):
    """Whatever was there is there still. A later version may add keys."""
    if isinstance(then, dict):
        for name in then:
            assert_kept(then[name], now[name], f"{where}.{name}")
    elif isinstance(then, list):
        assert len(then) == len(now), where
        for number, pair in enumerate(zip(then, now, strict=True)):
            assert_kept(*pair, f"{where}[{number}]")
    else:
        assert then == now, where


def test_every_release_opens_and_audits_and_nothing_is_written(frozen):
    before = lasting_files(frozen.store)
    for seen in frozen.seen:
        assert_kept(seen, frozen.view(seen["release"]))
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
    assert len(list((frozen.store / "ledgers").iterdir())) == 1
    assert_kept(seen | {"release": result["release"]}, frozen.view())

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
    collect(str(frozen.store), 0, apply=True)
    assert audit(str(frozen.store), drift=False).faults == ()


def test_a_saved_loader_state_resumes_on_the_old_release(frozen):
    for seen in frozen.seen:
        loader = client.loader_of(open_cache(frozen.store, "train", seen["release"]))
        loader.load_state_dict(seen["loader_state"])
        assert [batch["sample_ids"] for batch, _ in loader] == seen["batches_after_state"]


def test_a_config_renamed_at_the_upgrade_keeps_its_splits(tmp_path):
    frozen = Frozen(tmp_path, "qwen3_vl")
    (frozen.source / "Chess").rename(frozen.source / "Draughts")
    frozen.build(**frozen.own | {"include": "Draughts"})
    splits = [item["split"] for item in frozen.seen[-1]["items"]]
    assert open_cache(frozen.store).manifest["split"].tolist() == splits


@pytest.mark.parametrize("folder", ["data/encoder_contract", "data/tokenized_rows", "ledgers"])
def test_damage_to_an_old_store_is_named(tmp_path, folder):
    frozen = Frozen(tmp_path, "qwen3_vl")
    file = min(path for path in (frozen.store / folder).rglob("*") if path.is_file())
    flip(file)
    faults = audit(str(frozen.store), drift=False).faults
    assert [fault.name for fault in faults] == [file.relative_to(frozen.store).as_posix()]


def test_an_old_default_does_not_stick_to_a_new_source(frozen):
    settings = resume_settings({"store": str(frozen.store)}).settings
    assert (settings.profile, settings.image_splitting, settings.test_fraction) == (None, None, 0.2)
