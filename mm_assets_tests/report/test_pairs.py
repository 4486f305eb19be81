"""Overlaps and leaks, side by side."""

import json

import pytest

from mm_assets.lineage.takedown.exclude import exclude
from mm_assets.sources.identity import sample_id
from mm_assets_tests.kit.chats import Chats, said
from mm_assets_tests.kit.corpus import png
from mm_assets_tests.kit.pages import Browser, Page, having, marks, words

STORY = "A farmer has seventeen sheep and buys four more at the market on each of three Mondays"
ASKED = [{"question": f"{'Read with care. ' * 99}{STORY.upper()}!{' Go on.' * 99}"}]
ASKED.append({"question": "Which planet is the largest?"})
ALL_TRAIN = {"test_fraction": 0, "validation_fraction": 0}


@pytest.fixture
def chats(tmp_path):
    rows = [said(f"{'Some padding. ' * 99}{STORY}?{' More.' * 99}", "29."), said("Hi.", "So.")]
    return Chats(tmp_path).write("rows.json", rows)


def test_an_overlap_marks_its_shared_words_and_never_shows_a_row_that_took_its_number(chats):
    (file := chats.folder / "quiz.json").write_text(json.dumps(ASKED))
    release = chats.build(eval_sets=[str(file)], **ALL_TRAIN)["release"]
    browser = Browser(chats)

    def pairs():
        pages = (browser.get("/current/overlaps"), Page(chats, release).root)
        return [pair for page in pages for pair in having(page, "pair")]

    assert [marks(pair) for pair in pairs()] == [[STORY, STORY.upper()]] * 2
    assert all(f"evaluation set 1 · {file}" in words(pair) for pair in pairs())
    assert len(having(browser.get("/current/overlaps", text="29."), "pair")) == 1
    assert not having(browser.get("/current/overlaps", text="planet"), "pair")

    file.write_text(json.dumps(ASKED[::-1]))
    shown = [("planet" in words(pair), "has changed since" in words(pair)) for pair in pairs()]
    assert shown == [(False, True)] * 2

    file.write_text(json.dumps(ASKED))
    assert [marks(pair) for pair in pairs()] == [[STORY, STORY.upper()]] * 2


def test_leaks_are_paged_and_found_by_either_side_and_a_replaced_picture_is_not_shown(chats):
    chats.write("test.json", [said(f"Held {n}?", "Yes.", images=["0.png"]) for n in range(12)])
    chats.write("train.json", [said("Seen?", "In train.", images=["0.png"])])
    chats.build(**ALL_TRAIN)
    browser = Browser(chats)

    def pairs(**query):
        return having(browser.get("/current/leaks", **query), "pair")

    assert [len(pairs(page=page)) for page in (1, 2)] == [10, 2]
    assert len(pairs(text="in train")) == 10
    (pair,) = pairs(text="held 11")
    assert [words(link) for link in pair.iter("a")] == ["test.json, row 11", "train.json, row 0"]
    assert (marks(pair), len(list(pair.iter("img")))) == (["Held 11"], 2)

    (chats.source / "0.png").write_bytes(png(9))
    (pair,) = pairs(text="held 11")
    assert ("has changed" in words(pair), list(pair.iter("img"))) == (True, [])


def test_the_overview_and_the_list_count_the_same_leaks_after_an_exclusion(chats):
    chats.write("test.json", [said(f"Held {n}?", "Yes.", images=[f"{n}.png"]) for n in range(3)])
    seen = [said(f"Seen {n}?", "In train.", images=[f"{n % 3}.png"]) for n in range(5)]
    chats.write("train.json", seen).build(**ALL_TRAIN)
    first = sample_id("default", "train.json", 1)
    exclude(str(chats.store), [str(chats.source / "0.png")], [first], "Asked.")
    browser = Browser(chats)

    overview = words(browser.get("/current"))
    assert "Leaks in 2 of 2 held-out rows" in overview
    assert "Leaks 2" in overview
    pairs = having(browser.get("/current/leaks"), "pair")
    assert [[words(link) for link in pair.iter("a")] for pair in pairs] == [
        ["test.json, row 1", "train.json, row 4"],
        ["test.json, row 2", "train.json, row 2"],
    ]
    assert Page(chats).report.leaks == 2
