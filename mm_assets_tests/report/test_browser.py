import json
import sys
from pathlib import Path

import pytest

from mm_assets.store.pages import pages_port
from mm_assets.store.store import Store
from mm_assets_tests.kit.browser import find_chromium, launched
from mm_assets_tests.kit.chats import Chats, said
from mm_assets_tests.kit.corpus import png, reference, zebra_row
from mm_assets_tests.kit.pages import Page, tokenize
from mm_assets_tests.kit.project import run_command
from mm_assets_tests.kit.servers import HOST, serving

pytestmark = pytest.mark.slow

NAME = "\"'><img src=x onerror=alert(1)><b id=injected>{{7*7}}"
TEXT = f"</mark></style></title><script>alert(1)</script>{NAME}<!-- &amp;"


@pytest.fixture
def browser():
    with launched(find_chromium()) as running:
        yield running


def test_hostile_text_stays_text_and_the_page_stands_alone_at_any_width(project, browser):
    asked = f"{TEXT}\u202e\x00{'W' * 300}{reference('problem_image_1')}"
    rows = [zebra_row(n, problem=[png(0, (900, 90))], question=asked + str(n)) for n in range(3)]
    rows.append(zebra_row(3, question=TEXT, trace=reference(f"reasoning_image_{TEXT}")))
    project.write(f"{NAME}/{NAME}.parquet", rows)
    tokenize(project, system_prompt=TEXT, split_unit="group")  # So that there are leaks to show.
    url = Page(project).path.as_uri()
    tab, events = browser.new_page(viewport={"width": 1280, "height": 800}), []
    tab.on("request", lambda request: request.url == url or events.append(request.url))
    tab.on("console", lambda message: events.append(message.text))
    tab.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))

    tab.goto(url)
    tab.evaluate("document.querySelectorAll('details').forEach(card => card.open = true)")

    assert events == []
    assert tab.locator("script, #injected, [onerror], [src]:not([src^='data:image/'])").count() == 0
    for section in ("configs", "samples", "rejects", "leaks", "provenance"):
        assert NAME in tab.inner_text(f"#{section}")
    assert f"{TEXT}\\u202e\\x00" in tab.inner_text("#samples")
    assert TEXT in tab.inner_text("#rejects")
    assert tab.evaluate(
        "[...document.querySelectorAll('.picture img')].every(i => i.width === i.naturalWidth)"
    )

    background = "getComputedStyle(document.body).backgroundColor"
    light = tab.evaluate(background)
    tab.emulate_media(color_scheme="dark")
    assert tab.evaluate(background) != light
    for width in (1280, 360):
        tab.set_viewport_size({"width": width, "height": 800})
        assert tab.evaluate("document.documentElement.scrollWidth") == width

    # Were escaping ever to fail, the policy would still keep a script from running.
    tab.evaluate("""() => {
        const script = document.createElement('script');
        script.textContent = 'document.title = "ran"';
        document.body.append(script);
    }""")
    assert tab.title() != "ran"


def test_a_user_chooses_samples_and_finds_any_row_that_is_not_one(tmp_path, browser):
    rows = [said(f"What is {n} squared?", str(n * n) if n % 10 else "", n=n) for n in range(200)]
    chats = Chats(tmp_path).write("rows.json", rows)
    other = Chats(tmp_path / "other").write("test.json", [said(f"Größe {TEXT}?", "Ja.")])
    cache = chats.cache(
        datasets={"more": {"source": str(other.source)}}, where="n IS NULL OR n < 150"
    )
    tab, page = browser.new_page(viewport={"width": 360, "height": 800}), tmp_path / "page.html"

    def shown(*options):
        run_command("report", "--store", chats.store, "--output", page, *options)
        tab.goto(page.as_uri())
        assert tab.evaluate("document.documentElement.scrollWidth") == 360
        return tab.locator(".sample .question").all_inner_texts()

    assert shown("--text", "IS  137 ") == shown(
        "--sample", cache.manifest.query("n == 137")["sample_id"].item()[:8]
    )
    assert tab.locator(".sample .question").all_inner_texts() == ["What is 137 squared?"]
    assert shown("--dataset", "more", "--split", "test") == [f"Größe {TEXT}?"]
    assert shown("--shard", "rows.json", "--row", "173") == []
    assert "What is 173 squared?" in tab.inner_text("#left-out")
    assert len(shown("--samples", "30")) >= 30
    tab.click("#absent summary")
    assert tab.locator("#absent tbody tr").count() == 20 + 45
    assert (
        "empty_text"
        in tab.locator(
            "#absent tr", has=tab.get_by_role("cell", name="190", exact=True)
        ).inner_text()
    )


def test_a_user_browses_a_store_on_a_small_phone(tmp_path, browser):
    story = "A farmer has seventeen sheep and buys four more at the market on three Mondays"
    rows = [said(f"What is {n} squared?", str(n * n) if n % 10 else "") for n in range(40)]
    rows += [rows[1], said(f"{'Padding. ' * 99}{story}?", "29."), said(TEXT, "W" * 300)]
    rows += [said("<image>Where?", f"{'Hay. ' * 999}A needle.{' Hay.' * 999}", images=["3.png"])]
    chats = Chats(tmp_path).write(f"{NAME}/train.json", rows)
    chats.write("test.json", [said("<image>Which?", "That.", images=["3.png"])])
    (quiz := tmp_path / "quiz.json").write_text(json.dumps([{"question": story.upper()}]))
    for drop in (False, True):
        chats.build(eval_sets=[str(quiz)], drop_duplicates=drop, max_reject_fraction=1)
    tab, events = browser.new_page(viewport={"width": 320, "height": 640}), []
    tab.on("console", lambda message: events.append(message.text))
    tab.set_default_timeout(180_000)

    def follow(name, role="link"):
        with tab.expect_event("load"):
            tab.get_by_role(role, name=name).first.click()
        assert tab.evaluate("document.documentElement.scrollWidth") == 320
        assert tab.locator("script, #injected, [onerror]").count() == 0

    def match_is_in_view():
        box = tab.locator("#match").bounding_box()
        return 0 <= box["x"] < 320 and 0 <= box["y"] < 640 - box["height"]

    port = pages_port(Store(chats.store))
    command = [Path(sys.executable).with_name("mm-assets"), "ui", "--pages-only"]
    with serving([*command, "--store", chats.store], port):
        tab.goto(f"http://{HOST}:{port}/")
        for name in ("what changed", "mm-assets", "samples", "Next", "row 42"):
            follow(name)
        assert TEXT in tab.inner_text("#content")
        follow("Rejected")
        assert tab.locator(".detail").first.bounding_box()["width"] > 240
        for name in ("Left out", "Overlaps", "Leaks", "Release"):
            follow(name)

        tab.get_by_role("searchbox").fill("NEEDLE")
        follow("Search", "button")
        assert match_is_in_view()
        follow("row 43")
        assert match_is_in_view()
    assert events == []
