"""How a clip is shown, and what it is called."""

import json

import pytest
import yaml

from mm_assets import open_cache
from mm_assets.defs.history import metadata
from mm_assets.report.card import write_card
from mm_assets.store.store import Store
from mm_assets_tests.kit.browser import find_chromium, launched
from mm_assets_tests.kit.chats import said
from mm_assets_tests.kit.clip_chats import ALL_TRAIN, ClipChats
from mm_assets_tests.kit.clips import asked, numbers_of, write_clip
from mm_assets_tests.kit.pages import Page, having, pictures, words
from mm_assets_tests.kit.stores import current_records
from mm_assets_tests.lineage.test_clips import run


@pytest.fixture(scope="module")
def chats(tmp_path_factory, tiny):
    chats = ClipChats(tmp_path_factory.mktemp("clips"), tiny("qwen3_vl"), clips=1)
    write_clip(chats.source / "long.mp4", frames=100, fps=2, size=(320, 64))
    both = said("<image><video>Alike?", "No.", videos=["0.mp4"], images=["2.png"], video_start=2)
    chats.write("a.jsonl", [both, asked("long.mp4")]).build(**ALL_TRAIN)
    chats.ids = open_cache(chats.store).manifest["sample_id"].tolist()
    return chats


def test_the_report_shows_the_chosen_frames_with_their_times(chats):
    page = Page(chats)
    (short,), (long,) = (having(page.samples[one], "clip") for one in chats.ids)
    # Four frames, spread evenly over the twenty from 2 s on.
    assert numbers_of(pictures(short)) == [20, 26, 33, 39]
    assert list(map(words, having(short, "frame"))) == ["0.00 s", "0.60 s", "1.30 s", "1.90 s"]
    assert "from 2 s to its end, 4 chosen frames" in words(short)
    assert "1 image and 1 clip" in words(page.samples[chats.ids[0]])
    assert len(pictures(page.samples[chats.ids[0]])) == 1 + 4

    shown = pictures(long)
    assert "64 of 100 chosen frames" in words(long)
    assert {one.size for one in shown} == {(160, 32)}
    assert [f"{n / 2:.2f} s" for n in numbers_of(shown)] == list(map(words, having(long, "frame")))
    (figures,) = having(page.root, "figures")
    assert "Distinct images1of 1 use" in words(figures)
    assert "Distinct clips2of 2 uses" in words(figures)


def test_a_clip_that_is_gone_has_a_placeholder(chats):
    moved = (chats.source / "0.mp4").rename(chats.folder / "0.mp4")
    try:
        page = Page(chats, open_cache(chats.store).release)
    finally:
        moved.rename(chats.source / "0.mp4")
    assert "Clip not shown" in words(page.samples[chats.ids[0]])


def test_show_prints_the_chosen_frames_with_their_times(chats):
    frames = "4 frames: 0 at 0.00 s, 6 at 0.60 s, 13 at 1.30 s, 19 at 1.90 s"
    assert f"from 2 s to its end, {frames}" in run(chats, "show", chats.ids[0])
    assert run(chats, "show", chats.ids[0], "--json")["videos"][0]["frames"] == [0, 6, 13, 19]


def test_the_card_and_dagster_count_clips_apart(chats, tmp_path):
    store, (release, provenance) = Store(chats.store), current_records(chats)
    write_card(store, release.id, tmp_path)
    header = yaml.safe_load((tmp_path / "README.md").read_text().split("---")[1])
    assert header["task_categories"] == ["image-text-to-text", "video-text-to-text"]
    fields = json.loads((tmp_path / "croissant.json").read_text())["recordSet"][0]["field"]
    assert {"images", "videos", "video_seconds"} <= {one["name"] for one in fields}

    keys = provenance.partition_receipts["a.jsonl"]
    tokenized, encoded = (
        metadata.stage(store, "a.jsonl", store.receipt(stage, keys[stage]))
        for stage in ("tokenized_rows", "encoded_cache")
    )
    for shown in (tokenized, metadata.release(store, provenance, None)):
        names = ("distinct_images", "image_uses", "distinct_videos", "video_uses")
        assert [shown[name] for name in names] == [1, 1, 2, 2]
    assert (encoded["computed"], encoded["videos_computed"]) == (3, 2)


@pytest.mark.slow
def test_frames_fit_the_page_at_any_width(chats):
    with launched(find_chromium()) as browser:
        tab = browser.new_page()
        tab.goto(Page(chats).path.as_uri())
        tab.evaluate("document.querySelectorAll('details').forEach(card => card.open = true)")
        for width in (1280, 360):
            tab.set_viewport_size({"width": width, "height": 800})
            edges = "[...document.querySelectorAll('.frame img')].map(i => i.x + i.width)"
            assert len(found := tab.evaluate(edges)) == 68
            assert max(found) < width == tab.evaluate("document.documentElement.scrollWidth")
