"""What an item says of its clips, and their frames read again."""

import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchvision.transforms.functional import pil_to_tensor
from transformers import AutoTokenizer

from mm_assets import BagelDataset, ImageDataset, collate, open_cache
from mm_assets.errors import ShardError
from mm_assets_tests.kit.chats import Chats, said
from mm_assets_tests.kit.clips import asked, decode_all, numbers_of, write_clip, write_frames

ROWS = [
    said(
        "A <video> b <image> c <video> d <image>",
        "No.",
        videos=["a.mp4", "b.mp4"],
        images=["0.png", "1.png"],
    ),
    asked("a.mp4", video_start=2, video_end=4),
    asked("frames", fps=1),
    said("<image>And this?", "A maze.", images=["2.png"], note={"kind": "video"}),
]
READING = """
import sys
from mm_assets import collate, open_cache
cache = open_cache(sys.argv[1], "all")
collate(list(cache), 0), cache.images(cache[0])
assert "av" not in sys.modules
"""


@pytest.fixture(scope="module")
def chats(tiny, tmp_path_factory):
    chats = Chats(tmp_path_factory.mktemp("clips"), tiny("qwen2_5_vl")).write("rows.jsonl", ROWS)
    write_clip(chats.source / "a.mp4", frames=40, fps=10)
    write_clip(chats.source / "b.mp4", frames=25, fps=25, size=(64, 96), seed=1)
    write_frames(chats.source / "frames", frames=4)
    chats.build(video_fps=1)
    return chats


def in_order(chats, **options):
    cache = open_cache(chats.store, "all", **options)
    return cache.select(cache.manifest["row"].argsort())


def test_pictures_and_clips_are_numbered_apart(chats):
    cache = in_order(chats)
    item = cache[0]
    parts = [(p["type"], p["index"]) for p in item["messages"][0]["content"] if "index" in p]
    assert parts == [("video", 0), ("image", 0), ("video", 1), ("image", 1)]
    assert len(item["image_roles"]) == len(item["image_grid_thw"]) == len(cache.images(item)) == 2
    tokenizer, filled = AutoTokenizer.from_pretrained(chats.model), []
    for kind in ("image", "video"):
        pads = item["input_ids"] == tokenizer.convert_tokens_to_ids(f"<|{kind}_pad|>")
        own = [n for spans in item[f"{kind}_spans"] for span in spans for n in range(*span)]
        assert own == pads.nonzero()[:, 0].tolist()
        filled += own
    assert item["image_pad_mask"].nonzero()[:, 0].tolist() == sorted(filled)
    assert item["visual_codes_shape"][0] == len(filled)
    assert cache[3]["preprocessing"]["videos"] == cache.videos(cache[3]) == []
    assert [image.size for image, _ in ImageDataset(cache)] == [(150, 70), (60, 100), (64, 64)]


def test_the_frames_are_the_ones_that_an_item_lists(chats):
    cache = in_order(chats)
    whole, ranged, listed = (cache[n]["preprocessing"]["videos"] for n in range(3))
    for clip, frames, (name, fps) in zip(
        whole, cache.videos(cache[0]), [("a", 10), ("b", 25)], strict=True
    ):
        np.testing.assert_array_equal(
            frames, decode_all(chats.source / f"{name}.mp4")[clip["frames"]]
        )
        assert clip["seconds"] == pytest.approx(np.array(clip["frames"]) / fps)
    assert numbers_of(*cache.videos(cache[1])) == [20 + n for n in ranged[0]["frames"]]
    assert numbers_of(*cache.videos(cache[2])) == listed[0]["frames"] == [0, 1, 2, 3]


def test_a_batch_is_the_same_from_unread_items_and_from_dicts(chats):
    cache = in_order(chats)
    (unread, codes), (read, same) = (
        collate([cache[n] for n in range(4)], 0),
        collate(list(cache), 0),
    )
    assert unread.keys() == read.keys()
    for name, value in unread.items():
        assert value.equal(read[name]) if torch.is_tensor(value) else value == read[name], name
    assert codes.equal(same)
    assert len(unread["image_grid_thw"]) == 3


def test_items_from_before_clips_join_a_batch(chats):
    cache = in_order(chats)
    recipe = json.loads(cache[3]["forward_recipe"])
    del recipe["video"]
    older = {**cache[3], "forward_recipe": json.dumps(recipe)}
    assert collate([older, cache[1]], 0)[0]["forward_recipe"] == cache[1]["forward_recipe"]


def test_a_changed_clip_is_an_error(chats, tmp_path):
    moved = Chats(tmp_path).write("rows.jsonl", ROWS)
    write_clip(moved.source / "a.mp4", frames=40, fps=10, seed=5)
    cache = in_order(chats, source=moved.source)
    with pytest.raises(ShardError, match=r"row 1: video_\d is missing, or is not the clip"):
        cache.videos(cache[1])


@pytest.mark.slow
def test_reading_imports_no_decoder(chats):
    subprocess.run([sys.executable, "-c", READING, chats.store], check=True)


class Pixels:
    stride = 16
    __call__ = staticmethod(pil_to_tensor)


def test_bagel_gets_frames_as_far_apart_as_they_are_in_the_file(chats):
    tokenizer = AutoTokenizer.from_pretrained(chats.model)
    dataset = BagelDataset(in_order(chats), tokenizer, Pixels(), Pixels())
    sample = next(iter(DataLoader(dataset, batch_size=None, num_workers=1)))
    plan = sample["sequence_plan"]
    kinds = ["text", *["vae_image"] * 4, "text", "vit_image", "text"]
    assert [entry["type"] for entry in plan[:8]] == kinds
    numbers = numbers_of(one.permute(1, 2, 0) for one in sample["image_tensor_list"][:4])
    assert numbers == [0, 10, 20, 30]
    assert [entry.get("frame_delta") for entry in plan[1:5]] == [10, 10, 10, None]
    assert [(e["split_start"], e["split_end"]) for e in plan[1:5]] == [
        (1, 0),
        (0, 0),
        (0, 0),
        (0, 1),
    ]
    assert {(entry["loss"], entry["enable_cfg"]) for entry in plan[1:5]} == {(0, 1)}
    pictures = sum(one[0].numel() // 256 for one in sample["image_tensor_list"])
    assert sample["num_tokens"] == pictures + sum(map(len, sample["text_ids_list"]))


def test_frames_are_not_held_twice_and_bagel_holds_few_at_full_size(tiny, tmp_path):
    chats = Chats(tmp_path, tiny("qwen2_5_vl")).write("rows.jsonl", [asked("a.mp4")])
    write_clip(chats.source / "a.mp4", frames=40, fps=2, size=(640, 360))
    cache, whole = chats.cache(max_pixels=4000), 40 * 640 * 360 * 3

    def small(picture):
        return pil_to_tensor(picture.resize((16, 16)))

    def peak(read):
        read()  # Imports, and all else that happens once.
        tracemalloc.start()
        try:
            read()
            return tracemalloc.get_traced_memory()[1] / whole
        finally:
            tracemalloc.stop()

    small.stride = 16
    dataset = BagelDataset(cache, AutoTokenizer.from_pretrained(chats.model), small, small)
    assert 1 <= peak(lambda: cache.videos(cache[0])) < 1.3
    assert peak(lambda: dataset[0]) < 0.3
