import json

import pytest
from typer.testing import CliRunner

from mm_assets import open_cache
from mm_assets.cli import app
from mm_assets_tests.kit.corpus import zebra_row
from mm_assets_tests.kit.pages import Page, tokenize, words
from mm_assets_tests.kit.project import MAZE

TITLES = [
    "3 rows with a question picture that nothing refers to",
    "1 row with an <image_start> or <image> that is no reference",
    "1 data file skipped",
]


@pytest.fixture
def doubtful(project):
    rejected = zebra_row(23, question="<image> What?", answer="")
    project.write(MAZE, [zebra_row(20), zebra_row(21, question="<image> What?"), rejected])
    project.write("Maze & Co/test-0.parquet", [zebra_row(n, question="What?") for n in (24, 25)])
    (project.source / "Chess/more.jsonl.gz").touch()
    return project


def printed(project, *arguments):
    result = CliRunner().invoke(app, [*arguments, *project.options()], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def counts(output):
    return {warning["kind"]: warning["count"] for warning in json.loads(output)["warnings"]}


def test_a_sound_source_gives_no_warning(built):
    assert built.build()["warnings"] == []


def test_plans_builds_with_nothing_to_do_and_reports_all_warn(doubtful):
    assert counts(printed(doubtful, "plan", "--json")) == {"skipped_file": 1}
    tokenize(doubtful)
    plan = printed(doubtful, "plan")
    assert f"See Maze & Co/test-0.parquet (row 0), {MAZE} (row 1)." in plan
    for until in ["--until", "tokenized_rows"], []:
        if not until:
            doubtful.build()
        assert counts(printed(doubtful, "build", "--json", *until)) == {
            "unreferenced_picture": 3,
            "stray_marker": 1,
            "skipped_file": 1,
        }
        output, page = printed(doubtful, "build", *until), Page(doubtful)
        for title in TITLES:
            assert title in plan
            assert title in output
            assert title in words(page.root)
            assert page.findings[title].level == "warning"
    held_out = open_cache(doubtful.store, "test").manifest
    assert held_out["shard"].tolist() == ["Maze & Co/test-0.parquet"] * 2
