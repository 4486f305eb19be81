import pytest

from mm_assets import open_cache
from mm_assets_tests.kit.clip_chats import ALL_TRAIN, ClipChats
from mm_assets_tests.kit.clips import asked, spoil, write_clip
from mm_assets_tests.kit.orchestration import errors, latest, run


@pytest.mark.parametrize(
    "asset", ["teacher_topk", pytest.param("cache_release", marks=pytest.mark.slow)]
)
def test_a_run_rejects_a_clip_that_fails_in_the_first_asset_to_decode_it(
    instance, tmp_path, tiny, asset
):
    chats = ClipChats(tmp_path, model := tiny("qwen3_vl"), clips=1)
    spoil(write_clip(chats.source / "late.mp4", seed=9), 2)
    chats.write("a.jsonl", [asked("late.mp4"), asked("0.mp4")])
    settings = {"teacher_model": str(model), "teacher_top_k": 4, **ALL_TRAIN}

    result = run(instance, [asset], **chats.settings(**settings))

    assert result.success, errors(instance, result)
    rejects = latest(instance, "tokenized_rows", "a.jsonl").metadata["rejects"].records
    assert [(one.data["row"], one.data["reason"]) for one in rejects] == [(0, "undecodable_video")]
    assert latest(instance, "teacher_topk", "a.jsonl").metadata["computed"].value == 1
    built = chats.build(**settings)
    assert (built["rejected"], built["teacher_samples_scored"]) == (1, 0)
    assert open_cache(chats.store, "all").manifest["row"].tolist() == [1]
