import json

import pytest
from typer.testing import CliRunner

from mm_assets.cli import app
from mm_assets_tests.kit.chats import Chats
from mm_assets_tests.kit.corpus import make_row
from mm_assets_tests.kit.pages import Page, tokenize, words
from mm_assets_tests.kit.project import MAZE

TITLES = [
    "3 rows with a question picture that nothing refers to",
    "1 row with an <image_start> or <image> that is no reference",
    "1 shard named like held-out data",
    "1 data file skipped",
]


@pytest.fixture
def doubtful(project):
    rejected = make_row(23, question="<image> What?", answer="")
    project.write(MAZE, [make_row(20), make_row(21, question="<image> What?"), rejected])
    project.write("Maze & Co/test-0.parquet", [make_row(n, question="What?") for n in (24, 25)])
    (project.source / "Chess/more.jsonl.gz").touch()
    return project


def printed(project, *arguments):
    result = CliRunner().invoke(app, [*arguments, *project.options()], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def counts(output):
    return {warning["kind"]: warning["count"] for warning in json.loads(output)["warnings"]}


def test_a_sound_source_gives_no_warning(project):
    assert project.build()["warnings"] == []


def test_plan_warns_of_names_at_once_and_of_rows_once_they_are_validated(doubtful):
    assert counts(printed(doubtful, "plan", "--json")) == {"held_out_name": 1, "skipped_file": 1}
    tokenize(doubtful)
    output = printed(doubtful, "plan")
    assert [title for title in TITLES if title in output] == TITLES
    assert f"See Maze & Co/test-0.parquet (row 0), {MAZE} (row 1)." in output


@pytest.mark.parametrize("until", [[], ["--until", "tokenized_rows"]], ids=["release", "until"])
def test_a_build_with_nothing_to_do_and_its_report_still_warn(doubtful, until):
    tokenize(doubtful) if until else doubtful.build()
    assert counts(printed(doubtful, "build", "--json", *until)) == {
        "unreferenced_picture": 3,
        "stray_marker": 1,
        "held_out_name": 1,
        "skipped_file": 1,
    }
    output, page = printed(doubtful, "build", *until), Page(doubtful)
    for title in TITLES:
        assert title in output
        assert title in words(page.root)
        assert page.findings[title].level == "warning"


def test_a_file_that_fits_no_layout_is_not_called_zebra_cot(tmp_path):
    chats = Chats(tmp_path).write("a.jsonl", [{"score": 1}])
    output = CliRunner().invoke(app, ["plan", *chats.options()]).output
    assert "'score'" in output
    assert "Pictures are not resized" not in output
