"""Splits, evaluation sets and leaks, for rows about clips."""

import json
from itertools import combinations

import pytest

from mm_assets.conversation import Media
from mm_assets.pipeline.matching.clips import clip_thumbnails
from mm_assets.pipeline.matching.pictures import PictureIndex
from mm_assets.settings import Settings
from mm_assets.sources.clips import kind
from mm_assets_tests.kit.chats import said
from mm_assets_tests.kit.clip_chats import ALL_TRAIN, ClipChats, transcode
from mm_assets_tests.kit.clips import asked, spoil, write_clip
from mm_assets_tests.kit.pages import Page, having

COPIES = {
    "poor": {"crf": "35"},
    "small": {"shrink": 4, "crf": "28"},
    "mpeg4": {"codec": "mpeg4", "shrink": 2, "b": "200k"},
    "24": {"shrink": 2, "fps": 24},
    "5": {"shrink": 2, "fps": 5},
    "60": {"shrink": 4, "fps": 60},
}


def described(paths):
    """As an index takes them, by file name."""
    sketches, thumbnails = {}, {}
    for path in paths:
        with path.open("rb") as file:
            facts = kind.describe(file, Media("", kind="video"), Settings())
            sketches[path.name] = facts.sketch
            thumbnails[path.name] = clip_thumbnails(file, facts, "visual")
    return sketches, lambda names: {name: thumbnails[name] for name in names}


def test_ranges_and_copies_of_a_clip_share_a_split_wherever_they_stand(tmp_path, tiny):
    chats, rows = ClipChats(tmp_path, tiny("qwen3_vl"), clips=8), []
    for n in range(8):
        transcode(chats.source / f"{n}.mp4", chats.source / f"copy{n}.avi", "mpeg4", fps=5)
        later = said(f"Ready {n}?", "Yes.", "<video>Go.", "So.", videos=[f"{n}.mp4"], video_end=1)
        ranges = [asked(f"{n}.mp4", video_start=s, video_end=s + 1) for s in (1, 2)]
        rows += [row | {"clip": n} for row in (*ranges, later, asked(f"copy{n}.avi"))]
    chats.write("a.jsonl", rows)

    manifest = chats.cache(test_fraction=0.3, validation_fraction=0.2).manifest

    assert manifest.groupby("clip")["split"].nunique().tolist() == [1] * 8
    assert set(manifest["split"]) == {"train", "validation", "test"}


def test_an_evaluation_set_finds_a_copy_whatever_its_range_and_no_other_clip(tmp_path, tiny):
    chats = ClipChats(tmp_path, tiny("qwen3_vl"))
    # The first frame, the length and the scene of clip 0, at another pace.
    write_clip(chats.source / "slow.mp4", frames=20, fps=5)
    rows = [asked("0.mp4", video_start=2), asked("1.mp4"), asked("slow.mp4"), asked("0.mp4")]
    chats.write("a.jsonl", [*rows, said("<image>And?", "So.", images=["0.png"])])
    transcode(chats.source / "0.mp4", tmp_path / "exam/q.avi", "mpeg4", fps=25, b="500k")
    (tmp_path / "exam/rows.jsonl").write_text(json.dumps({"question": "Why?", "video": "q.avi"}))

    cache = chats.cache(eval_sets=str(tmp_path / "exam"), **ALL_TRAIN)

    assert cache.left_out[["row", "reason"]].values.tolist() == [
        [n, "eval_overlap"] for n in (0, 3)
    ]
    assert chats.result["videos_encoded"] == 2
    pairs = having(Page(chats).section("left-out"), "pair")
    assert [len(list(pair.iter("img"))) for pair in pairs] == [2, 2]


def test_a_damaged_copy_does_not_end_the_build_and_stays_out_of_train(tmp_path, tiny):
    chats = ClipChats(tmp_path, tiny("qwen3_vl"))
    spoil(write_clip(chats.source / "damaged.mp4"), 2)
    chats.write("a.jsonl", [asked("damaged.mp4", video_end=1), asked("1.mp4")])
    chats.write("test.jsonl", [asked("0.mp4")])
    cache = chats.cache(eval_sets=str(chats.source / "test.jsonl"), validation_fraction=0)
    assert cache.left_out[["row", "reason"]].values.tolist() == [[0, "eval_overlap"]]


def test_a_copy_under_a_held_out_name_is_a_leak(tmp_path, tiny):
    chats = ClipChats(tmp_path, tiny("qwen3_vl"))
    transcode(chats.source / "0.mp4", chats.source / "copy.mkv", crf="30")
    chats.write("train.jsonl", [asked("0.mp4", video_end=2), asked("1.mp4", video_end=2)])
    held_out = [asked("copy.mkv"), asked("1.mp4", video_start=2), asked("2.mp4")]
    chats.write("test.jsonl", held_out).build(validation_fraction=0)
    assert "Leaks in 2 of 3 held-out rows" in Page(chats).findings


@pytest.mark.slow
def test_real_copies_are_found_and_signs_in_one_room_are_told_apart(conformance, tmp_path):
    if not (signs := sorted(conformance.parent.glob("videos/asl/*/*.mkv"))):
        pytest.skip("the clips of signs are not beside the conformance set")
    index = PictureIndex(*(originals := described(signs)))
    assert len(signs) == 12
    assert all(len(found) == 1 for found in index.links(*originals).values())
    kinds = list(combinations(COPIES, 2))
    made = {
        transcode(sign, tmp_path / f"{sign.stem}-{name}.mp4", **COPIES[name]): sign.name
        for sign, names in zip(signs, kinds[-12:], strict=True)
        for name in names
    }
    found = index.nearest(*described(made))
    assert found == {copy.name: [original] for copy, original in made.items()}
