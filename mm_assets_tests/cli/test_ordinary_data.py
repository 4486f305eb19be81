"""What the commands print of ordinary data, and how they end when it cannot be built."""

import json
from importlib.metadata import version
from unittest.mock import Mock

import dagster as dg
import pytest
from typer.testing import CliRunner

from mm_assets import open_cache
from mm_assets.cli import app
from mm_assets.errors import SourceError
from mm_assets.lineage.takedown.exclude import exclude
from mm_assets.lineage.takedown.purge import purge
from mm_assets.sources.identity import sample_id
from mm_assets.sources.pictures import decoding
from mm_assets_tests.kit.chats import Chats, said
from mm_assets_tests.kit.pages import Page, words


def run(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == status, result.output
    return result


@pytest.fixture
def chats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [said("<image>Who [red]?", "Kane.", "Sure?", "Yes.", image="2.png"), said("Hi", "")]
    pair = {"prompt": "Which?", "chosen": "This.", "rejected": "That."}
    return Chats(tmp_path).write("data/a.json", rows).write("val.jsonl", [pair])


def test_version():
    assert run("--version").stdout == f"mm-assets {version('mm-assets')}\n"


def test_plan_fails_on_a_shard_whose_fault_it_meets_while_estimating(chats):
    chats.write("quiz.jsonl", [{"question": "Which?", "options": ["x", "y"], "answer": 2}])
    planned = json.loads(run("plan", "--json", *chats.options(), status=1).stdout)
    assert planned["failing"] == ["quiz.jsonl"]
    assert "its answer is 2" in run("plan", *chats.options(), status=1).stdout


def test_plan_gives_no_size_where_no_row_that_it_tried_makes_a_sample(chats):
    printed = run("plan", *chats.options(max_text_characters=1)).stdout
    assert "None of the rows that were tried makes a sample" in printed
    assert "0 bytes" not in printed


def test_plan_names_each_files_layout_and_picture_root(chats):
    (chats.source / "notes.json").write_text('{"demo": {"file_name": "a.json"}}')
    lines = [" ".join(line.split()) for line in run("plan", *chats.options()).stdout.splitlines()]
    assert "data/a.json messages . 2 1" in lines
    assert "val.jsonl preference none needed 1 1 validation" in lines
    assert any(line.startswith("1 data file skipped. notes.json has") for line in lines)
    files = json.loads(run("plan", "--json", *chats.options()).stdout)["files"]
    assert [(file["layout"], file["picture_root"]) for file in files] == [
        ("messages", "."),
        ("preference", None),
    ]


def test_show_and_the_report_mark_the_taught_tokens_of_whole_conversations(chats):
    chats.build()
    cache = open_cache(chats.store)
    talk, pair = (
        run("show", item["sample_id"][:8], "--store", chats.store).stdout for item in cache
    )
    assert (
        "<|im_start|>user\n<|vision_start|><|image_pad|>*4<|vision_end|>Who [red]?<|im_end|>\n"
        "<|im_start|>assistant\n⟦Kane.<|im_end|>⟧\n<|im_start|>user\nSure?<|im_end|>\n"
        "<|im_start|>assistant\n⟦Yes.<|im_end|>⟧\n"
    ) in talk
    assert "⟦This.<|im_end|>⟧" in pair
    assert "Rejected reply:\n\n⟦That.<|im_end|>⟧" in pair
    failed = run("show", cache.rejects["sample_id"][0], "--store", chats.store, status=1)
    assert "data/a.json, row 1 was rejected as empty_text" in failed.stderr

    marked = [words(mark) for mark in Page(chats).root.iter("mark") if mark.get("class") == "text"]
    assert sorted(marked) == ["Kane.", "That.", "This.", "Yes."]


def test_a_source_of_rejects_alone_ends_in_failure_every_time(chats, history):
    chats.write("data/a.json", [said("Hi", "")]).write("val.jsonl", [])
    for more in (["--until", "tokenized_rows"], [], ["--until", "tokenized_rows"]):
        printed = run("build", "--json", *chats.options(), *more, status=1).stdout
        assert json.loads(printed)["error"].startswith("empty_text rejects 1 of 1 row. Fill")


@pytest.mark.parametrize(
    "arguments",
    [
        ["build", "--source", "a", "--source", "b"],
        ["plan", "--model=a", "--model=b"],
        ["build", "--set", "source=a", "--set", "source=b"],
        ["build", "--source", "a", "--set", "source=b"],
        ["audit", "--store", "a", "--store", "b"],
    ],
)
def test_two_values_for_one_option_are_refused(chats, arguments):
    error = json.loads(run(*arguments, "--json", status=2).stdout)["error"]
    assert "one value" in error or "two values" in error


def test_a_crash_names_its_shard_and_row_and_json_still_has_it(chats, history, monkeypatch):
    for error in (MemoryError(), ZeroDivisionError("a bug")):
        monkeypatch.setattr(decoding, "decode_image", Mock(side_effect=error))
        printed = run("build", "--json", *chats.options(), status=1).stdout
        assert "data/a.json, row 0" in json.loads(printed)["error"]
    assert [one.status.value for one in history.get_runs()] == ["FAILURE"] * 2


def test_rows_that_are_left_out_count_as_read_wherever_a_reject_rate_is_shown(
    tmp_path, monkeypatch, history
):
    """4 rejects are 4% of the source, but would be 17% beside the 20 samples alone."""
    monkeypatch.chdir(tmp_path)
    rows = [said(f"Is it {n}?", "Yes." * (n < 96), n=n) for n in range(100)]
    options = Chats(tmp_path).write("a.jsonl", rows).options(where="n < 20")
    for until in (["--until=tokenized_rows"], []):
        built = run("build", *options, *until)
        assert "Left out: 76 where." in built.stdout
        assert "reject_rate" not in built.output
        page = Page(Chats(tmp_path))
        assert page.findings["4 rows rejected (4%)"].level == "note"
        assert "4% of 100 source rows" in words(page.root)

    key = dg.AssetCheckKey(dg.AssetKey("split_manifest"), "reject_rate")
    check = history.get_latest_asset_check_evaluation_record(key).evaluation
    assert (check.passed, check.description) == (
        True,
        "The highest reject rate of a config is 4.0%.",
    )
    run("card", "--store", tmp_path / "store")
    assert "| 100 | 4 | 76 |" in (tmp_path / "card/README.md").read_text()


def test_a_build_that_rejects_every_row_says_why_also_after_a_purge(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chats = Chats(tmp_path).write("a.jsonl", [said(f"Is it {n}?", "Yes.") for n in range(3)])
    chats.build()
    exclude(str(chats.store), [], [sample_id("default", "a.jsonl", 0)], "Asked.")
    purge(str(chats.store), apply=True)

    with pytest.raises(SourceError) as raised:
        chats.build(max_sequence_length=2)

    lines = str(raised.value).splitlines()
    assert lines[0].startswith("context_overflow rejects 2 of 3 rows. Raise max_sequence_length")
    assert lines[2] == "Excluded and purged: 1 of 3 rows."
    assert len(open_cache(chats.store, "all")) == 2
