"""Stores that the second release wrote, held to what a client saw in them then."""

import json
import math

import pytest
from transformers import Trainer

from mm_assets import open_cache, with_cache
from mm_assets.errors import StoreError
from mm_assets.lineage.audit import audit
from mm_assets.lineage.gc import collect
from mm_assets.lineage.trace import trace
from mm_assets.report import write_report
from mm_assets.store.last_build import resume_settings
from mm_assets_tests.kit import client, trainers
from mm_assets_tests.kit.corpus import write_lines
from mm_assets_tests.kit.frozen import FIRST, SECOND, Frozen, assert_kept
from mm_assets_tests.kit.stores import lasting_files

SMOLVLM, QWEN = SECOND / "models/smolvlm", FIRST / "models/qwen3_vl"
CAPTIONS = {"source": str(SECOND / "source/captions"), "weight": 2, "license": "cc0-1.0"}
SCORERS = {"teacher_model": FIRST / "models/teacher", "teacher_top_k": 4, "reference_model": QWEN}
STORES = {
    "mixed": ("chats", SMOLVLM, {"datasets": {"captions": CAPTIONS}}),
    "tower": ("chats", SMOLVLM, {"cut": "tower", "precision": "float32"}),
    "int8": ("chats", SMOLVLM, {"feature_dtype": "int8"}),
    "idefics3": (
        "chats",
        FIRST / "models/idefics3",
        {"image_splitting": False, "system_prompt": "Be brief."},
    ),
    "scored": ("pairs", QWEN, SCORERS),
    "leaky": ("questions", SECOND / "models/llava", {}),
    "uniar": ("zebra", FIRST / "models/uniar", {}),
}


def copied(folder, name):
    source, model, own = STORES[name]
    frozen = Frozen(folder, SECOND / "stores" / name, SECOND / "source" / source, model, own)
    # An audit looks for a second dataset where the last build had it.
    saved = frozen.store / "last-build.toml"
    saved.write_text(saved.read_text().replace("/data/format-2/source", str(SECOND / "source")))
    return frozen


@pytest.fixture(params=STORES)
def frozen(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return copied(tmp_path, request.param)


def stores(*names):
    return pytest.mark.parametrize("frozen", names, indirect=True)


def view(frozen, release=None):
    places = {name: table["source"] for name, table in frozen.own.get("datasets", {}).items()}
    return frozen.view(release, source={"default": frozen.source, **places})


def test_every_release_opens_resumes_and_audits_and_nothing_is_written(frozen):
    before = lasting_files(frozen.store)
    for seen in frozen.seen:
        assert_kept(seen, view(frozen, seen["release"]))
        loader = client.loader_of(open_cache(frozen.store, "train", seen["release"]))
        loader.load_state_dict(seen["loader_state"])
        assert [batch["sample_ids"] for batch, _ in loader] == seen["batches_after_state"]
        assert audit(str(frozen.store), seen["release"], drift=False).faults == ()
    report = audit(str(frozen.store), deep=True, flags=frozen.places())
    assert (report.faults, report.samples_remade) == ((), len(seen["items"]))
    assert (report.source, report.model) == ("unchanged", "unchanged")
    first = seen["items"][0]
    assert trace(str(frozen.store), first["sample_id"]).placement.split == first["split"]
    assert write_report(str(frozen.store), frozen.folder / "page.html").rows == len(seen["items"])
    assert lasting_files(frozen.store) == before


@stores("mixed", "tower", "int8", "idefics3", "leaky")
def test_an_old_release_verifies_and_trains(frozen):
    cache, model = open_cache(frozen.store, "train"), trainers.load(frozen.model)
    cache.verify(model=model)
    options = {"max_steps": 1, "train_sampling_strategy": "random"}
    arguments = trainers.arguments(Trainer, frozen.folder, **options)
    trainer = with_cache(Trainer)(model=model, args=arguments, train_dataset=cache)
    assert math.isfinite(loss := trainer.train().training_loss)
    assert loss > 0


@stores(*(name for name in STORES if name != "leaky"))
def test_a_rebuild_encodes_nothing_and_moves_nothing(frozen):
    seen, result = frozen.seen[-1], frozen.build(**frozen.own)
    work = ("images_encoded", "teacher_samples_scored", "reference_samples_scored")
    assert [result[name] for name in (*work, "groups_left_train")] == [0, 0, 0, 0]
    assert_kept(seen | {"release": result["release"]}, view(frozen))
    collect(str(frozen.store), 0, apply=True, grace_hours=0)
    assert audit(str(frozen.store), drift=False).faults == ()


@stores("leaky")
@pytest.mark.parametrize("wording", ["{}", "Look closely. {}"])
def test_an_upgrade_ends_leaks_and_holds_out_nothing_that_was_trained_on(frozen, wording):
    before = {item["source"]["row"]: item["split"] for item in frozen.seen[-1]["items"]}
    trained = {row // 3 for row, split in before.items() if split == "train"}
    assert any(split != "train" and row // 3 in trained for row, split in before.items())
    path = frozen.source / "rows.jsonl"
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    write_lines(path, [row | {"question": wording.format(row["question"])} for row in rows])
    result = frozen.build(**frozen.own)
    assert (result["images_encoded"], result["groups_left_train"]) == (0, 0)
    manifest = open_cache(frozen.store).manifest
    assert set(manifest[manifest["split"] == "train"]["row"]) == {
        row for row in before if row // 3 in trained
    }
    assert audit(str(frozen.store), drift=False).faults == ()


@stores("leaky")
def test_the_automation_does_not_keep_an_old_default(frozen):
    settings = resume_settings({"store": str(frozen.store)}).settings
    assert (settings.split_unit, settings.test_fraction) == ("images", 0.2)


@stores("mixed")
def test_a_pin_and_a_purge_still_hold(frozen):
    frozen.build(**frozen.own)
    collect(str(frozen.store), 0, apply=True, grace_hours=0)
    assert_kept(frozen.seen[0], view(frozen, "paper-v1"))
    cache = open_cache(frozen.store)
    assert cache.left_out[["shard", "row"]].values.tolist() == [["captions:rows.jsonl", 3]]
    (withdrawn,) = (frozen.store / "withdrawn").iterdir()
    with pytest.raises(StoreError, match="withdrawn"):
        open_cache(frozen.store, release=withdrawn.stem)
