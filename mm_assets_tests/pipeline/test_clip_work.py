"""What a build of clips costs, what it says of them, and that it is the same anywhere."""
# ruff: noqa: F811

import pytest

from mm_assets import open_cache
from mm_assets.building import build
from mm_assets.lineage.audit import audit
from mm_assets.pipeline.progress import Progress
from mm_assets_tests.cli.test_plan import plan
from mm_assets_tests.kit.chores import Listener
from mm_assets_tests.kit.clip_chats import ALL_TRAIN, MIXED, ClipChats
from mm_assets_tests.kit.clips import asked, numbers_of
from mm_assets_tests.kit.hub import REPOSITORY, hub  # noqa: F401

EXACT = {"precision": "float32", "max_vision_patch_tokens": 1}
COUNTS = ("images_encoded", "images_reused", "videos_encoded", "videos_reused")


@pytest.fixture
def chats(tmp_path, tiny):
    return ClipChats(tmp_path, tiny("qwen3_vl")).mixed()


def counts(result):
    return [result[name] for name in COUNTS]


def test_ten_questions_encode_a_clip_once_and_rewording_encodes_nothing(chats):
    for shard, numbers in (("a.jsonl", range(6)), ("b.jsonl", range(6, 10))):
        chats.write(shard, [asked("0.mp4", f"Question {n}?") for n in numbers])
    assert counts(chats.build()) == [0, 0, 1, 0]
    (chats.source / "0.mp4").rename(chats.source / "moved.mp4")
    for shard in ("a.jsonl", "b.jsonl"):
        chats.write(shard, [asked("moved.mp4", f"Put in {shard}?", "Put otherwise.")])
    assert counts(chats.build(system_prompt="Be brief.")) == [0, 0, 0, 1]


def test_clips_are_counted_apart_from_images_and_can_be_filtered(chats):
    heard = Listener()
    result = build(lambda: chats.resolved(**ALL_TRAIN), progress=Progress(heard), history=False)
    assert counts(result) == [2, 0, 4, 0]
    assert heard.positions["encoded_cache"].unit == "images and clips"
    assert open_cache(result["store"]).manifest[
        ["images", "videos", "video_seconds"]
    ].values.tolist() == [[0, 0, 0], [1, 0, 0], [0, 1, 4], [1, 1, 1.5], [0, 2, 8], [0, 1, 2]]
    for where, rows in (
        ("images > 0", [1, 3]),
        ("videos = 1 AND video_seconds < 3", [3, 5]),
        ("video_seconds > 4", [4]),
    ):
        assert chats.cache(where=where).manifest["row"].tolist() == rows


def test_a_plan_gives_frames_tokens_and_bytes_and_fetches_no_weights(chats, hub):
    hub.publish(chats.model)
    chats.model = REPOSITORY
    chats.write("a.jsonl", [asked(f"{n % 2}.mp4", f"Question {n}?") for n in range(10)])

    planned, said_aloud = plan(chats, "--json"), plan(chats)

    assert hub.downloads
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]
    cache = chats.cache()
    # Two clips of 4 s, at Qwen3-VL's 2 frames a second.
    assert (planned["estimated_videos"], planned["estimated_video_frames"]) == (2, 16)
    assert planned["estimated_video_tokens"] == 2 * cache.manifest["visual_positions"][0]
    assert planned["estimated_tokens"] == sum(cache.lengths)
    features = [cache[0]["visual_codes_packed"], *cache[0]["extras"].values()]
    assert planned["estimated_video_bytes"] == 2 * sum(one.nbytes for one in features)
    assert "Clips: about 2, with 16 chosen frames, " in said_aloud
    chats.write("b.jsonl", [asked("2.mp4"), asked("1.mp4"), MIXED[1]]).run_steps("tokenized_rows")
    planned = plan(chats, "--json")
    assert [planned[n] for n in ("images_to_encode", "videos_to_encode", "estimated_videos")] == [
        1,
        1,
        3,
    ]


def test_a_plan_counts_clips_that_follow_many_other_rows_or_have_many_questions(chats):
    chats.write("a.jsonl", [MIXED[0]] * 20)
    questions = [asked(f"{n // 20}.mp4", f"Question {n}?") for n in range(60)]
    chats.write("b.jsonl", [MIXED[1]] * 20 + questions)
    planned = plan(chats, "--json")
    assert (planned["estimated_videos"], planned["estimated_video_frames"]) == (3, 3 * 8)


@pytest.mark.slow
def test_a_bucket_gives_the_release_that_a_folder_gives(chats, s3_url, s3_server, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(chats.folder / "cache"))
    local = chats.build(**EXACT)
    s3_server.files().put(f"{chats.source}/", f"{s3_url}/source", recursive=True)
    chats.source, chats.store = f"{s3_url}/source", f"{s3_url}/store"

    cache = chats.cache(**EXACT)

    assert (cache.release, counts(chats.result)) == (local["release"], [2, 0, 4, 0])
    (frames,), (chosen,) = cache.videos(cache[3]), cache[3]["preprocessing"]["videos"]
    assert numbers_of(frames) == [25 + number for number in chosen["frames"]]
    assert audit(chats.store, deep=True).faults == ()
