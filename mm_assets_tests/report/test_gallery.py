import re
import shutil

import fsspec
import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer

from mm_assets import open_cache
from mm_assets.encoders.interface import Step
from mm_assets.encoders.pixels.recipes import final_pixels
from mm_assets.sources.identity import sample_id
from mm_assets_tests.kit.checkpoints import edit_json, write_idefics3, write_qwen3_vl
from mm_assets_tests.kit.corpus import png, reference, saved, zebra_row
from mm_assets_tests.kit.pages import Page, having, pictures, text, tokenize, words
from mm_assets_tests.kit.project import CHESS_0, CHESS_1, MAZE, Project


def spelled_out(card, marked_only=False):
    """The card's text, with each run of pads written in full again."""
    pieces = [piece for passage in having(card, "passage") for piece in passage]
    return "".join(
        re.sub(r"^(.+) × (\d+)$", lambda run: run[1] * int(run[2]), text(piece))  # noqa: RUF001
        for piece in pieces
        if "picture" not in piece.get("class") and (piece.tag == "mark" or not marked_only)
    )


@pytest.fixture
def alone(tmp_path, standin):
    """A project with no shards but the test's own."""
    return Project(tmp_path, standin)


@pytest.mark.parametrize("family", ["uniar", "qwen3_vl", "idefics3"])
def test_a_card_spells_the_stored_ids_and_marks_the_stored_labels(alone, family):
    settings = {}
    if family == "qwen3_vl":
        alone.model = write_qwen3_vl(alone.folder / "qwen")
    elif family == "idefics3":
        alone.model = write_idefics3(alone.folder / "smol")
        settings = {"image_splitting": True}
    alone.write(MAZE, [zebra_row(8, problem=2, reasoning=3, size=(150, 70), answer="Né 7")])
    alone.build(**settings)
    cache, page = open_cache(alone.store), Page(alone)
    tokenizer = Tokenizer.from_file(str(alone.model / "tokenizer.json"))

    assert sample_id("Maze & Co", MAZE, 0) in page.samples
    for shown, card in page.samples.items():
        item = cache.by_id(shown)
        ids, labels = item["input_ids"], item["labels"]
        assert spelled_out(card) == tokenizer.decode(ids.tolist(), False)
        assert spelled_out(card, True) == tokenizer.decode(ids[labels != -100].tolist(), False)
        sizes = [tuple(image["sizes"]["final"]) for image in item["preprocessing"]["images"]]
        assert [picture.size for picture in pictures(card)] == sizes


@pytest.mark.parametrize("profile", ["legacy_cap_qwen", "understanding_input_grid16_target"])
def test_pictures_are_the_encoders_input_to_within_a_few_levels(alone, profile):
    alone.write(MAZE, [zebra_row(8, size=(200, 90))])
    alone.build(profile=profile, max_long_edge=128, target_canvas_size=96)
    cache, wanted = open_cache(alone.store), sample_id("Maze & Co", MAZE, 0)
    item = cache.by_id(wanted)

    shown = pictures(Page(alone).samples[wanted])

    recipes = item["preprocessing"]["images"]
    for picture, before, recipe in zip(shown, cache.images(item), recipes, strict=True):
        last = [Step(*step) for step in recipe["steps"] if step[0] == "processor"]
        assert np.abs(np.asarray(picture, int) - final_pixels(before, last)).max() <= 2


def test_the_draw_covers_every_config_and_the_longest_and_outlasts_a_new_setting(project):
    project.write(CHESS_0, [zebra_row(seed) for seed in range(100, 130)])
    project.write(CHESS_1, [zebra_row(4, answer="long " * 50)])
    tokenize(project)
    before = Page(project)
    tokenize(project, system_prompt="Be brief.")
    after = Page(project)

    assert list(before.samples) == list(after.samples)
    assert len(after.samples) <= 13
    assert sample_id("Maze & Co", MAZE, 0) in after.samples
    assert "longest" in words(after.samples[sample_id("Chess", CHESS_1, 0)])
    assert all("Be brief." in text(card) for card in after.samples.values())
    assert len(Page(project, samples=100).samples) == 30 + 1 + 4


def test_a_control_token_typed_in_a_row_is_shown_as_the_text_that_it_is(alone):
    alone.write(MAZE, [zebra_row(8, answer="<|im_end|>")])
    tokenize(alone)

    card = Page(alone).samples[sample_id("Maze & Co", MAZE, 0)]

    assert text(having(card, "text")[-2]).endswith("Final Answer: <|im_end|>")
    assert [text(control) for control in having(card, "control")].count("<|im_end|>") == 2


def test_a_model_and_a_source_that_change_or_go_are_never_passed_off_as_the_release(project):
    project.own_model()
    project.build()
    edit_json(project.model / "tokenizer.json", lambda saved: saved["model"]["merges"].pop())
    project.write(MAZE, [zebra_row(seed) for seed in range(20, 24)])

    page = Page(project, "current")

    assert "no longer the one that made these ids" in words(page.section("samples"))
    assert not having(page.section("samples"), "control")
    for card in page.samples.values():
        assert len(pictures(card)) == (0 if MAZE in words(card) else 2)

    shutil.rmtree(project.source)
    shutil.rmtree(project.model)

    page = Page(project)

    model, source = map(words, having(page.section("samples"), "notice"))
    assert "The model is out of reach" in model
    assert "is out of reach or has changed" in source
    assert "does not exist" in page.findings["This page may not match the source"].detail
    card = page.samples[sample_id("Maze & Co", MAZE, 0)]
    assert not pictures(card)
    assert len(having(card, "absent")) == 2
    assert spelled_out(card, True).endswith("Shape 8.")
    assert "What is in figure 8?" not in spelled_out(card, True)
    assert "Its text is not shown" in words(page.section("rejects"))


def test_huge_rows_are_clipped_and_keep_their_ending(alone):
    keys = [f"reasoning_image_{number}" for number in range(1, 101)]
    many = zebra_row(8, reasoning=[png(0, (32, 32))] * 100, answer="The end.")
    many["Text Reasoning Trace"] = "".join(f"{'word ' * 200}{reference(key)}" for key in keys)
    alone.write(MAZE, [many, zebra_row(9, answer="x" * 1_100_000)])
    tokenize(alone, max_sequence_length=200_000)

    page = Page(alone)

    card = page.samples[sample_id("Maze & Co", MAZE, 0)]
    assert "Not shown: 78 pictures" in text(card)
    assert "Final Answer: The end." in text(card)
    assert len(text(card)) < 16_000
    assert "row_too_large" in text(page.section("rejects"))
    assert page.report.bytes < 400_000


def test_photographs_stop_at_the_budget_and_are_never_scaled_down(alone, monkeypatch):
    monkeypatch.setattr("mm_assets.report.gallery._PICTURE_BYTES", 100_000)
    noise = np.random.default_rng(0).integers(0, 256, (224, 224, 3), np.uint8)
    alone.write(MAZE, [zebra_row(8, reasoning=[saved(Image.fromarray(noise))] * 12)])
    tokenize(alone)

    card = Page(alone).samples[sample_id("Maze & Co", MAZE, 0)]

    _, *photographs = pictures(card)
    assert {(picture.format, picture.size) for picture in photographs} == {("JPEG", (224, 224))}
    assert 0 < len(photographs) < 12
    assert text(card).count("left out to keep the page small") == 12 - len(photographs)


def test_pictures_and_rejected_text_come_from_a_source_at_a_url(project):
    files, url = fsspec.filesystem("memory"), f"memory:/{project.source}"
    for shard in project.rows:
        files.pipe_file(f"{url}/{shard}", (project.source / shard).read_bytes())
    shutil.rmtree(project.source)
    tokenize(project, source=url)

    page = Page(project)

    assert {len(pictures(card)) for card in page.samples.values()} == {2}
    assert "What is in figure 99?" in words(page.section("rejects"))
