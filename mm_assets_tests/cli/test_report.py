import json
import os

from typer.testing import CliRunner

from mm_assets.cli import app
from mm_assets_tests.kit.pages import tokenize
from mm_assets_tests.kit.project import run_command
from mm_assets_tests.kit.stores import current_records


def test_the_command_prints_json_and_imports_neither_torch_nor_transformers(built):
    release = current_records(built)[0].id
    environment = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}

    done = run_command("report", "--store", built.store, "--json", env=environment)

    printed, page = json.loads(done.stdout), built.folder / "report.html"
    assert (printed["path"], printed["bytes"]) == (str(page), page.stat().st_size)
    assert (printed["release"], printed["rows"], printed["rejected"]) == (release, 12, 1)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"tokenizers", "torch", "transformers", "dagster"} == {"tokenizers"}


def test_the_command_repeats_warnings_and_explains_a_wrong_call(project):
    tokenize(project)

    def report(*options):
        return CliRunner().invoke(app, ["report", "--store", str(project.store), *options])

    done = report("--output", "new/page.html")
    assert "Unreleased work: 12 samples, 1 rejected." in done.stdout
    assert "Losing over 5%: Chess" in done.stdout
    assert (project.folder / "new/page.html").is_file()

    folder = report("--output", "new")
    assert folder.exit_code == 2
    assert "cannot be written: Is a directory" in folder.stderr
    unreleased = report("--release", "current")
    assert unreleased.exit_code == 1
    assert "has no release yet" in unreleased.stderr
