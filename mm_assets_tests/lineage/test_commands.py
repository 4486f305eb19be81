"""The five commands, as a user calls them."""

import json

import pytest
from typer.testing import CliRunner

from mm_assets.cli import app
from mm_assets.sources.identity import sample_id
from mm_assets_tests.kit.corpus import make_row
from mm_assets_tests.kit.project import CHESS_0, MAZE
from mm_assets_tests.kit.stores import current_records, file_of, flip


def run(project, *arguments, status=0):
    call = [*map(str, arguments), "--store", str(project.store)]
    result = CliRunner().invoke(app, call, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def test_audit_ends_in_0_or_in_1_with_the_files_name(built):
    assert "passed" in run(built, "audit")
    assert run(built, "audit", "--deep", "--samples=2", "--json")["samples_remade"] == 2
    assert (
        run(built, "audit", "--source", built.folder / "gone", "--json")["source"] == "out of reach"
    )
    name = file_of(built, "codes").name
    flip(built.store / name)
    assert f"{name} does not match its digest." in run(built, "audit", status=1)
    report = run(built, "audit", "--json", status=1)
    assert (report["passed"], report["faults"][0]["name"]) == (False, name)
    assert "device" in run(built, "audit", "--device=abacus", status=2)


def test_releases_diff_trace_and_gc_tell_one_story(built):
    old, gone = current_records(built)[0].id, sample_id("Maze & Co", MAZE, 2)
    built.write(MAZE, [make_row(4, answer="Other.")])
    new, trial = built.build()["release"], built.build(max_source_shards=1)["release"]
    assert [
        (r["release"], r["current"], r["partial"], r["rows"])
        for r in run(built, "releases", "--json")
    ] == [
        (trial, False, True, 4),
        (new, True, False, 5),
        (old, False, False, 6),
    ]
    lines = run(built, "releases").splitlines()
    assert ("partial" in lines[2], "current" in lines[3]) == (True, True)

    assert "Changed: 1 sample (1 text and tokens)" in run(built, "diff", old[:6])
    assert run(built, "diff", old, "current", "--json")["removed"][0]["sample_id"] == gone
    assert f"is not in the current release, {new}" in run(built, "trace", gone)
    assert run(built, "trace", gone, "--json")["source"]["path"] == MAZE
    assert "empty_text" in run(built, "trace", sample_id("Chess", CHESS_0, 4))

    assert "Nothing to remove" in run(built, "gc", "--apply")
    assert "A dry run: --apply would free" in run(built, "gc", "--keep", 0)
    assert run(built, "gc", "--keep", 0, "--apply", "--json")["removed_releases"] == [trial, old]
    assert "No release" in run(built, "trace", gone, status=1)


@pytest.mark.parametrize("command", ["audit", "releases", "gc", "diff current", "trace 00"])
def test_a_store_in_a_newer_format_is_refused(built, command):
    (built.store / "store.json").write_text('{"format": 99}\n')
    assert "Upgrade mm-assets" in run(built, *command.split(), status=1)
