import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mm_assets import open_cache
from mm_assets.errors import SourceError
from mm_assets.report.plots import histogram
from mm_assets_tests.kit.corpus import make_row, png, write_lines, zebra_row
from mm_assets_tests.kit.inflation import inflate
from mm_assets_tests.kit.pages import Page, having, tokenize, words
from mm_assets_tests.kit.project import CHESS_0, CHESS_1, MAZE


def bars(page):
    plots = having(page.section("shapes"), "plot")
    return [[words(bar) for bar in plot.iter("rect")] for plot in plots]


def test_counts_plots_and_provenance_are_those_of_the_release(project):
    project.write(MAZE, [zebra_row(seed, reasoning=[png(101), png(102)]) for seed in range(8, 12)])
    release = project.build()["release"]
    manifest = open_cache(project.store).manifest

    page = Page(project)

    assert words(page.root.find(".//h1")) == f"Release {release} current when this was written"
    _, chess, maze, total = page.table("configs")
    assert chess[:6] == ["Chess", "8", "6", "1", "1", "1 11.1%"]
    assert maze[:6] == ["Maze & Co", "4", "2", "1", "1", "0 0%"]
    assert total[7] == str(manifest.sequence_length.max())
    figures = words(having(page.root, "figures")[0])
    assert f"{manifest.sequence_length.sum():,}" in figures
    assert "22of 28 uses · 6 saved by reuse" in figures
    assert bars(page)[1:] == [
        ["images 2: 8 samples", "images 3: 4 samples"],
        ["cap 960: 12 samples"],
    ]
    assert "Chess (11.1%)" in page.findings["1 row rejected (7.7%)"].detail
    assert page.findings["No leak found"].level == "fine"
    kinds = [rect.get("class") for rect in having(page.section("samples"), "strip")[0].iter("rect")]
    assert kinds[:6] == ["prompt", "observed", "prompt", "observed", "prompt", "supervised"]
    assert "None found." in words(page.section("leaks"))
    stages = [row[0] for row in page.table("provenance")[1:]]
    assert stages[-4:] == ["tokenized_rows", "encoded_cache", "split_manifest", "cache_release"]


def test_leaks_repeats_and_shrunk_samples_are_found(project):
    project.write(CHESS_0, [make_row(0), make_row(0), make_row(1, size=(900, 900))])
    project.write(MAZE, [make_row(seed, pictures=[png(107)]) for seed in range(8, 12)])
    tokenize(project, max_sequence_length=600, split_unit="group")

    page = Page(project)

    assert page.report.findings[0].level == "warning"
    assert {
        "Leaks in 2 of 4 held-out rows",
        "1 repeated sample",
        "1 sample shrunk to fit (9.1%)",
    } <= page.findings.keys()
    pairs = [list(one.iter("figcaption")) for one in having(page.section("leaks"), "pair")]
    assert sorted(words(pair[0].find("b")).split()[0] for pair in pairs) == ["test", "validation"]
    assert all(MAZE in words(side) for pair in pairs for side in pair)
    assert len(bars(page)[2]) == 2


def test_each_reason_is_shown_with_its_detail_and_text_however_rare(project):
    project.write(CHESS_0, [make_row(seed, answer=" ") for seed in range(30)])
    project.write(MAZE, [make_row(8, pictures=[b"junk"]), make_row(9, answer="word " * 900)])
    lines = write_lines(project.source / "Lines/a.jsonl", [zebra_row(10, answer="half \ud800")])
    lines.write_text(lines.read_text() + "{broken\n")
    tokenize(project, max_sequence_length=400)

    cards = having(Page(project).section("rejects"), "reason")

    shown = {words(card.find(".//code")): words(card) for card in cards}
    assert len(shown) == 5
    assert "31 rows Chess: 31" in shown["empty_text"]
    assert len(cards[0].findall("article")) == 3
    assert "image_0: not one of PNG" in shown["undecodable_image"]
    assert "What is in figure 8?" in shown["undecodable_image"]
    assert f"{MAZE}, row 1" in shown["context_overflow"]
    assert "half \\ud800" in shown["invalid_text"]
    assert sum("cannot be parsed, so it has no text" in card for card in shown.values()) == 1


def test_a_failed_build_with_no_samples_can_be_looked_into(project):
    for shard in (CHESS_0, CHESS_1):
        project.write(shard, [make_row(0, answer="")])
    project.write(MAZE, [])
    with pytest.raises(SourceError):
        project.build()

    page = Page(project)

    assert page.findings["There are no samples"].detail == "Every row was rejected."
    assert page.table("configs")[-1][:6] == ["Total", "0", "0", "0", "0", "2 100%"]
    assert not page.samples
    assert "What is in figure 0?" in words(page.section("rejects"))


@pytest.mark.parametrize("shards", [16, pytest.param(160, marks=pytest.mark.slow)])
def test_the_page_stays_small_on_many_rows(project, shards):
    project.write(CHESS_0, [*map(make_row, range(4)), make_row(99, answer="")])
    project.build()
    inflate(project, shards, rows=1250)

    page = Page(project, "current")

    assert (page.report.rows, page.report.rejected) == (shards * 1250, shards * 62)
    assert page.report.leaks > 300
    assert len(page.samples) > min(shards, 18) - 1
    assert page.report.bytes < 1_000_000


@given(st.lists(st.integers(0, 10**7), min_size=1, max_size=50))
def test_a_histogram_holds_every_value_in_few_bars_under_its_top(values):
    plot = histogram(np.array(values))

    assert sum(bar.rows for bar in plot.bars) == len(values)
    assert len(plot.bars) <= 40
    assert max(bar.rows for bar in plot.bars) <= plot.top
    assert all(0 <= tick.place < 1 for tick in plot.ticks)
