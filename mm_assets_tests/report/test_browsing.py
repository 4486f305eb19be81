"""The browser of `mm-assets ui`, over a store whose rows can be counted by hand."""

import io
import json
import shlex
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from typer.testing import CliRunner

from mm_assets.cli import app
from mm_assets.errors import SettingsError
from mm_assets.io.digests import digest_file
from mm_assets.lineage.takedown.exclude import exclude
from mm_assets.lineage.takedown.purge import purge
from mm_assets.report import Choice
from mm_assets.report.marking import matches, runs
from mm_assets.sources.identity import sample_id
from mm_assets.store.pages import release_url, sample_url, shard_url
from mm_assets.store.store import Store
from mm_assets_tests.kit.chats import Chats, said
from mm_assets_tests.kit.frozen import FIRST, SECOND
from mm_assets_tests.kit.pages import Browser, Page, having, marks, pictures, text, words

SETTINGS = {
    "where": "n IS NULL OR n < 50",
    "drop_duplicates": True,
    "partition_rows": 16,
    "test_fraction": 0,
    "validation_fraction": 0,
}
LONG = f'{"Before. " * 2000}a NEEDLE\nin "hay" {"After. " * 2000}The end.'
SQUARES, MORE = "squares.jsonl", "more & more/a.json"


def id_of(row, shard=SQUARES):
    return sample_id("default" if shard == SQUARES else "more & more", shard, row)


def squares(*numbers):
    return [f"{SQUARES}, row {n}" for n in numbers]


def squared(n):
    return said(f"What is {n} squared?", f"It is {n * n}." if n % 10 else "", n=n)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """Of 60 squares, 6 have no answer and 9 fail `where`. Of 4 more, the last repeats the first."""
    chats = Chats(tmp_path_factory.mktemp("browsed")).write(SQUARES, map(squared, range(60)))
    shown = said("<image>Whose zebra is this?", "Jo's.", images=["3.png"])
    chats.write(MORE, [shown, said("Größe?", LONG), said("<b>Bold</b> {{7*7}}", "Ja."), shown])
    chats.release = chats.build(**SETTINGS, max_sequence_length=100_000)["release"]
    return chats


@pytest.fixture(scope="module")
def browser(shared):
    return Browser(shared)


@pytest.fixture
def own(shared, tmp_path):
    """A copy of the store, which still reads the shared source until it is built again."""
    shutil.copytree(shared.folder, tmp_path / "own")
    return Chats(tmp_path / "own")


def test_every_row_is_reached_by_turning_pages_from_the_index(shared, browser):
    (release,) = having(browser.get("/"), "release")
    assert words(release).startswith(f"{shared.release} current")
    overview = browser.get(release.find(".//a").get("href"))
    tabs = {words(link): link.get("href") for link in overview.findall("nav//a")[2:]}
    assert list(tabs) == ["Samples 48", "Rejected 6", "Left out 10", "Leaks 0"]
    assert "9.4% of 64 source rows" in words(overview)

    found = [browser.places(f"/current/{name}") for name in ("samples", "rejects", "left-out")]

    kept = squares(*(n for n in range(50) if n % 10))
    assert found[0] == [f"{MORE}, row {n}" for n in range(3)] + kept
    assert found[1] == squares(*range(0, 60, 10))
    assert found[2] == [f"{MORE}, row 3", *squares(*range(51, 60))]
    assert browser.places("/current/samples", page="999") == kept[22:]


@pytest.mark.parametrize(
    ("query", "samples", "rejects", "left_out"),
    [
        ({"text": " IS  3 "}, [3, 6, 18, 19, *range(31, 40)], [30], [55, 56, 57, 58, 59]),
        ({"text": "is 50 squared"}, [], [50], []),
        ({"text": "0 squared"}, [], [0, 10, 20, 30, 40, 50], []),
        ({"text": "it is 3249"}, [], [], [57]),
        ({"text": "empty_text", "row": "20"}, [], [20], []),
        ({"text": "taught"}, [], [], []),  # A key of the stored JSON.
        ({"text": "assistant", "split": "train"}, [], [], []),  # A role.
        ({"text": "What.*squared"}, [], [], []),
        ({"text": id_of(7)[:10]}, [7], [], []),
        ({"id": f"{id_of(40)[:6].upper()}, {id_of(55)}"}, [], [40], [55]),
        ({"shard": SQUARES, "row": "3"}, [3], [], []),
        ({"dataset": "default", "row": "58"}, [], [], [58]),
        ({"split": "train", "row": "41"}, [41], [], []),
        ({"split": "test"}, [], [], []),
        ({"reason": "where", "text": "is 52"}, [], [], [52]),
        ({"where": "n BETWEEN 48 AND 52"}, [48, 49], [], [51, 52]),
        ({"where": "row BETWEEN 49 AND 51"}, [49], [50], [51]),
        ({"where": "config = 'default' AND shard LIKE 's%' AND row < 2"}, [1], [0], []),
        ({"where": "row = 10 AND sequence_length IS NULL"}, [], [], []),
    ],
)
def test_a_search_covers_rows_of_every_kind(browser, query, samples, rejects, left_out):
    for name, rows in (("samples", samples), ("rejects", rejects), ("left-out", left_out)):
        assert browser.places(f"/current/{name}", **query) == squares(*rows)


def test_a_match_deep_in_a_long_text_is_marked_and_in_view(shared, browser):
    sought, spelled = 'needle IN "hay"', 'NEEDLE\nin "hay"'
    (entry,) = having(browser.get("/current/samples", text=sought), "entry")
    assert marks(entry) == [spelled]
    assert len(text(entry)) < 600

    whole = browser.get(link := entry.find(".//a").get("href"))
    assert link.endswith("#match")
    assert text(whole.find(".//*[@id='match']")) == spelled
    assert LONG in text(whole)

    (card,) = Page(shared, choice=Choice(text=sought)).samples.values()
    assert marks(card) == [spelled, spelled]
    assert marks(browser.get("/current/rejects", text="IS 50")) == ["is 50"]
    assert marks(browser.get("/current/samples", text="GRÖßE")) == ["Größe"]


@settings(max_examples=50, derandomize=True)
@given(st.text('ab "\\\n', max_size=400), st.text('ab"\\', min_size=1, max_size=3))
def test_marking_keeps_the_text_and_an_excerpt_keeps_the_first_match(whole, sought):
    spans = matches(whole, sought)
    assert "".join(piece for piece, _ in runs(whole, spans)) == whole
    if sought in whole:
        assert (
            next(piece for piece, marked in runs(whole, spans, 80) if marked)
            == whole[slice(*spans[0])]
        )


def test_a_sample_is_whole_at_its_address_with_digests_and_its_copy_links_to_it(shared, browser):
    (entry,) = having(browser.get("/current/left-out", reason="duplicate"), "entry")
    link = having(entry, "detail")[0].find("a")
    assert words(link) == f"{MORE}, row 0"

    page = browser.get(link.get("href"))

    assert browser.url == f"/{shared.release}/rows/{id_of(0, MORE)}"
    assert len(pictures(page)) == 1
    for file in ("3.png", MORE):
        assert digest_file(shared.source / file) in words(page)
    assert digest_file(shared.source / SQUARES) in words(browser.get(id_of(41)))
    assert f"Repeats {MORE}, row 0" in words(browser.get(id_of(3, MORE)[:8]))
    assert "Fill the text in" in words(browser.get(id_of(10)))
    small = browser.client.get(f"/current/rows/{id_of(0, MORE)}/thumbnail")
    assert Image.open(io.BytesIO(small.content)).size == (160, 112)


def test_the_command_on_a_samples_page_hides_it_at_once_wherever_it_was_shown(shared, own):
    browser, address = Browser(own), f"/{shared.release}/rows/{id_of(0, MORE)}"
    assert browser.places("/current/left-out", text="zebra") == [f"{MORE}, row 3"]
    command = text(browser.get(address).find(".//section[@id='exclude']//code[@class='copy']"))

    assert CliRunner().invoke(app, [*shlex.split(command)[1:], "Asked by Bloggs"]).exit_code == 0

    for path in (address, f"{address}/thumbnail", f"/current/rows/{id_of(3, MORE)}"):
        assert "is excluded" in words(browser.get(path, 410))
    for name in ("samples", "left-out"):
        assert browser.places(f"/current/{name}", text="zebra") == []
        assert browser.places(f"/last-build/{name}", where="images = 1") == []
        assert not {"zebra", "Bloggs"} & set(words(browser.get(f"/current/{name}")).split())
    assert len(browser.places("/current/samples")) == 47
    assert "1 sample excluded since" in words(browser.get("/current"))

    purge(str(own.store), apply=True)
    assert "withdrawn" in words(browser.get(address, 404))
    assert len(browser.places("/current/left-out", reason="excluded")) == 2


def test_a_rejected_row_with_an_excluded_picture_is_neither_shown_nor_found(tmp_path):
    rows = [
        said("<image>A secret?", "", images=["0.png"]),
        said("<image>Plain?", "", images=["1.png"]),
        said("Hi.", "So."),
    ]
    (chats := Chats(tmp_path).write("a.json", rows)).build(max_reject_fraction=1)
    browser = Browser(chats)
    assert browser.places("/current/rejects", text="secret") == ["a.json, row 0"]

    exclude(str(chats.store), [str(chats.source / "0.png")], [], "Asked")

    assert browser.places("/current/rejects", text="secret") == []
    page = words(browser.get("/current/rejects"))
    assert ("secret" in page, "Plain?" in page) == (False, True)


def test_two_releases_stand_side_by_side(shared, own):
    rows = [squared(n) for n in range(60) if n != 1]
    rows[3] = said("What is 4 squared?", "It is sixteen.", n=4)
    own.write(SQUARES, [*rows, said("What is new?", "This.")])
    own.build(**SETTINGS | {"where": "n IS NULL OR n < 49"}, max_sequence_length=100_000)
    browser = Browser(own)
    (link,) = (one for one in browser.get("/").iter("a") if words(one) == "what changed")

    page = browser.get(link.get("href"))

    (tabs,) = having(page, "tabs")
    assert list(map(words, tabs)) == [
        "Added 1",
        "Removed 2",
        "Changed 1",
        "Moved to another split 0",
    ]
    assert "n IS NULL OR n < 49" in words(page.find(".//section[@id='settings']"))
    ((old, new),) = having(page, "change")
    assert ("Not in the old" in words(old), "What is new?" in words(new)) == (True, True)
    ((old, new),) = having(browser.get(tabs[2].get("href")), "change")
    assert [words(side.find(".//a")) for side in (old, new)] == squares(4, 3)
    assert (marks(old), marks(new)) == (["16"], ["sixteen"])

    exclude(str(own.store), [], [id_of(3)], "Wrong")
    assert "sixteen" not in words(browser.get(tabs[2].get("href")))


def test_dagsters_links_open_before_and_after_a_release(tmp_path):
    chats = Chats(tmp_path).write(MORE, [said("Jo?", ""), said("Hi.", "So."), said("Ho.", "So.")])
    chats.run_steps("validated_rows")
    browser, store = Browser(chats), Store(chats.store)
    assert "Jo?" in words(browser.get(shard_url(store, MORE, "rejects")))
    assert "no tokenized shard" in words(browser.get(release_url(store, None), 409))

    chats.run_steps("tokenized_rows")
    assert len(browser.places(shard_url(store, MORE))) == 2
    assert "Unreleased work" in words(browser.get(release_url(store, None)))

    release = chats.build(max_reject_fraction=1)["release"]
    assert "Hi." in words(browser.get(sample_url(store, id_of(1, MORE), release)))
    assert release in browser.client.get(release_url(store, release, "README.md")).text
    assert (
        release in browser.client.get(release_url(store, release, "croissant.json")).json()["name"]
    )

    with pytest.raises(SettingsError):
        chats.build(where="lenght < 5", max_reject_fraction=1)
    page = words(browser.get(release_url(store, None)))
    assert (release in page, "lenght" in page) == (True, True)


def test_a_file_of_which_only_some_partitions_are_built_is_shown_rightly(tmp_path):
    chats = Chats(tmp_path).write(SQUARES, map(squared, range(60)))
    chats.run_steps("tokenized_rows", [SQUARES], partition_rows=16)
    browser = Browser(chats)
    assert "File's SHA-256" not in words(browser.get(f"/last-build/rows/{id_of(1)}"))

    *_, last = chats.run_steps("validated_rows", partition_rows=16).partitions
    chats.run_steps("tokenized_rows", [last], partition_rows=16)

    assert browser.places("/last-build/rejects") == squares(*range(0, 60, 10))
    assert browser.places("/last-build/samples", text="59 squared") == squares(59)


def test_a_comparison_follows_a_release_that_is_published_again(shared, own):
    settings = SETTINGS | {"max_sequence_length": 100_000, "drop_duplicates": False}
    release, browser = own.build(**settings)["release"], Browser(own)
    assert "max_reject_fraction" not in words(browser.get("/diff", old=shared.release))

    assert own.build(**settings, max_reject_fraction=0.3)["release"] == release

    assert "max_reject_fraction" in words(browser.get("/diff", old=shared.release))


def test_it_only_reads_and_answers_only_for_its_own_pages(own, monkeypatch):
    def files():
        return {path: path.stat().st_mtime_ns for path in own.folder.rglob("*")}

    monkeypatch.chdir(own.folder)
    shutil.rmtree(own.store / "scratch")
    (secret := own.folder / "private.csv").write_text("word\nxylophone\n")
    before, browser = files(), Browser(own)
    for path in ("", "current", "last-build", "current/rejects?text=5", "current/leaks"):
        assert browser.get(f"/{path}") is not None
    browser.get("/diff", old="current")
    assert "<b>Bold</b> {{7*7}}" in words(browser.get(f"/current/rows/{id_of(2, MORE)}"))

    for condition in (
        f"error((SELECT content FROM read_text('{secret}')))",
        f"error((SELECT word FROM '{secret}'))",
        f"error((SELECT file FROM glob('{own.folder}/*.csv')))",
        f"true); COPY (SELECT 1) TO '{own.folder}/out.csv'; SELECT (true",
        f"EXISTS (FROM enable_logging(storage = 'file', storage_path = '{own.folder}/log'))",
        f"EXISTS (FROM enable_profiling(save_location = '{own.folder}/profile.json'))",
        "lenght < 5",
        "n",
    ):
        page = browser.get("/current/samples", 400, where=condition)
        assert "xylophone" not in words(page)
        assert page.find(".//input[@name='where']").get("value") == condition
    for query in ({"row": "x"}, {"page": "-1"}, {"split": "tran"}, {"text": "x" * 1001}):
        assert having(browser.get("/current/samples", 400, **query), "notice")
    for path in ("store.json", "current/store.json", "..%2fprivate.csv", "current/rows/..%2f.."):
        browser.get(f"/{path}", 404)
    assert browser.client.get("/", headers={"Host": "localhost:8000"}).status_code == 200
    assert browser.client.get("/", headers={"Host": "example.com"}).status_code == 400
    assert browser.client.post("/").status_code == 405
    assert files() == before


@pytest.mark.parametrize("seconds", [1e-9, 0.1], ids=["before the query starts", "while it runs"])
def test_a_condition_that_never_ends_is_stopped(browser, monkeypatch, seconds):
    monkeypatch.setattr("mm_assets.report.searching._CONDITION_SECONDS", seconds)
    endless = "(SELECT sum(hash(range)) FROM range(10000000000000)) > 0"
    assert "too long" in words(browser.get("/current/samples", 400, where=endless))


def test_a_search_says_which_rows_it_could_not_look_at(tmp_path):
    chats = Chats(tmp_path).write("a.json", [said("Lost?", ""), said("Hi.", "So.")])
    chats.build(max_reject_fraction=1)
    shutil.rmtree(chats.source)
    browser = Browser(chats)

    assert "1 rejected row was not searched" in words(browser.get("/current/samples", text="lost"))
    for condition, is_said in (("images = 0", True), ("dataset = 'default'", False)):
        page = words(browser.get("/current/rejects", where=condition))
        assert ("not tested on 1 rejected row" in page) == is_said
        assert ("1 rejected row fits" in page) != is_said


def test_the_overview_rules_out_no_leak_that_it_could_not_look_for(tmp_path):
    chats = Chats(tmp_path).write("train.json", [said("<image>Who?", "Jo.", images=["3.png"])])
    chats.write("test.json", [said("<image>What?", "That.", images=["copy.jpg"])])
    chats.picture("3.png").convert("RGB").save(chats.source / "copy.jpg", quality=95)
    chats.build(split_unit="group")
    assert "Leaks in 1 of 1 held-out row" in words(Browser(chats).get("/current"))

    shutil.rmtree(chats.source)
    shutil.rmtree(chats.store / "scratch")

    page = words(Browser(chats).get("/current"))
    assert ("No leak found" in page, "near-copies could not be looked for" in page) == (False, True)


def test_a_search_finds_tool_calls_and_metadata(tmp_path):
    call = {"type": "function", "function": {"name": "forecast", "arguments": {"in": ["Oslo"]}}}
    calling = said("Rain?", "")
    calling["messages"][1]["tool_calls"] = [call]
    rows = [calling, said("Hi.", "So.", title="coco_033471", subtype="Chart")]
    (chats := Chats(tmp_path).write("a.json", rows)).build(max_reject_fraction=1)
    browser = Browser(chats)

    for row, sought in ((0, "forecast"), (0, "Oslo"), (1, "033471"), (1, "Chart")):
        # This model's template cannot write a call.
        name = "samples" if row else "rejects"
        (entry,) = having(browser.get(f"/current/{name}", text=sought), "entry")
        assert (words(entry.find(".//a")), marks(entry)) == (f"a.json, row {row}", [sought])
        assert marks(browser.get(entry.find(".//a").get("href"))) == [sought]
    for sought in ("function", "arguments", "text"):
        assert browser.places("/current/rejects", text=sought) == []


def test_a_search_finds_a_row_by_its_own_id_whatever_became_of_it(tmp_path):
    rows = [
        said("<image>Kept?", "So.", images=["0.png"], ref=583471, type="Chart"),
        said("Rejected?", "", ref=583472, type="Table"),
        said("Left out?", "So.", ref=583473, type="Map"),
    ]
    chats = Chats(tmp_path).write("a.json", rows)
    chats.build(max_reject_fraction=1, where="row < 2")
    browser = Browser(chats)

    for row, (name, *sought) in enumerate(
        [("samples", "583471", "Chart"), ("rejects", "583472", "Table"), ("left-out", "473", "Map")]
    ):
        for one in sought:
            (entry,) = having(browser.get(f"/current/{name}", text=one), "entry")
            assert (words(entry.find(".//a")), marks(entry)) == (f"a.json, row {row}", [one])
            assert marks(browser.get(entry.find(".//a").get("href"))) == [one]
    for one in ("0", "image"):  # The stored conversation has these as its image's index and type.
        assert browser.places("/current/samples", text=one) == []


@pytest.mark.parametrize("frozen", [FIRST, SECOND])
def test_a_store_of_an_older_format_is_searched(tmp_path, frozen):
    shutil.copytree(frozen / "stores/idefics3", (chats := Chats(tmp_path)).store)
    browser = Browser(chats)
    items = json.loads((frozen / "seen/idefics3.json").read_text())[-1]["items"]

    assert len(browser.places("/current/samples", where="sequence_length > 0")) == len(items)
    assert browser.get(f"/current/rows/{items[0]['sample_id']}").find(".//mark") is not None
    assert {*marks(browser.get("/current/samples", text="FIGURE 0?"))} == {"figure 0?"}
    # Format 1 did not count repeats.
    assert ("No sample is repeated" in words(browser.get("/current"))) == (frozen == SECOND)


def test_a_report_shows_as_many_samples_as_are_asked_for_or_all(tmp_path):
    chats = Chats(tmp_path)
    for name, numbers in (("a.json", range(1, 6)), ("b.json", range(11, 16))):
        chats.write(name, list(map(squared, numbers)))
    chats.build()

    assert [len(Page(chats, samples=n).samples) for n in (1, 2, 3, 100)] == [1, 2, 3, 10]
