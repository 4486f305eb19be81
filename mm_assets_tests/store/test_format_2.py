"""Stores that the second release wrote, held to what a client saw in them then."""

import json

import pytest

from mm_assets import open_cache
from mm_assets.errors import StoreError
from mm_assets.lineage.audit import audit
from mm_assets.store.last_build import resume_settings
from mm_assets_tests.kit.corpus import write_lines
from mm_assets_tests.kit.frozen import FIRST, SECOND, Frozen, assert_kept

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


@stores(*(name for name in STORES if name not in ("leaky", "mixed")))
def test_a_store_works_as_it_lies_and_its_rebuild_encodes_and_moves_nothing(frozen):
    frozen.assert_works_as_it_lies()
    frozen.assert_rebuild_changes_nothing()
    frozen.assert_sound_after_gc()


@stores("mixed")
def test_so_does_one_with_a_pin_and_a_purge_and_both_still_hold(frozen):
    frozen.assert_works_as_it_lies()
    frozen.assert_rebuild_changes_nothing()
    frozen.assert_sound_after_gc()
    assert_kept(frozen.seen[0], frozen.view("paper-v1"))
    cache = open_cache(frozen.store)
    assert cache.left_out[["shard", "row"]].values.tolist() == [["captions:rows.jsonl", 3]]
    (withdrawn,) = (frozen.store / "withdrawn").iterdir()
    with pytest.raises(StoreError, match="withdrawn"):
        open_cache(frozen.store, release=withdrawn.stem)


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
def test_a_leaky_store_works_as_it_lies_and_the_automation_keeps_no_old_default(frozen):
    frozen.assert_works_as_it_lies()
    settings = resume_settings({"store": str(frozen.store)}).settings
    assert (settings.split_unit, settings.test_fraction) == ("images", 0.2)
