"""The manual is run, not only read."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from statistics import fmean

import pytest
from datasets import Dataset, Image, List
from typer.main import get_command

from docs import write_tables
from mm_assets import open_cache
from mm_assets.cli import app
from mm_assets.pipeline import warnings
from mm_assets.pipeline.rejects import WAYS_OUT
from mm_assets.settings import Settings
from mm_assets.store.formats.tables import MANIFEST
from mm_assets_tests.kit.project import Project, run_command

ROOT = Path(__file__).parents[1]
README, TUTORIAL = ROOT / "README.md", ROOT / "docs/tutorial.md"
OWN_LOOP, TRAINERS = ROOT / "docs/training.md", ROOT / "docs/trainers.md"
GENERATING = ROOT / "docs/generating.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
TESTED_APART = (README, TUTORIAL, OWN_LOOP, TRAINERS, GENERATING)
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def fences(page):
    """A fence with anything after its language, such as title="not run", is left out."""
    return re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def snippets(page, language):
    return [code for written_in, code in fences(page) if written_in == language]


def run_shell(script):
    done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def first_column(page, heading):
    """The names in the first column of the tables under a heading."""
    section = (ROOT / "docs" / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    return set(re.findall(r"`(\w+)`", " ".join(cells)))


def named_in_code(call):
    """The first argument of each such call, where it is a literal."""
    code = "".join(path.read_text() for path in ROOT.glob("mm_assets/**/*.py"))
    return set(re.findall(rf'\b{call}\(\s*"(\w+)"', code))


def pages_with(language):
    pages = [p for p in PAGES if snippets(p, language) and p not in TESTED_APART]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    printed = run_command("demo", cwd=folder, env={**os.environ, "HF_HUB_OFFLINE": "1"}).stdout
    return folder, printed


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture
def folder(demo, empty_folder):
    shutil.copytree(demo[0], Path.cwd(), dirs_exist_ok=True)


@pytest.fixture(scope="module")
def shapes(tmp_path_factory, tiny):
    """The tutorial's data and cache, with a tiny model in SmolVLM2's place."""
    project = Project(tmp_path_factory.mktemp("shapes"), tiny("smolvlm"))
    with chdir(project.folder):
        exec(snippets(TUTORIAL, "python")[0], {})
        settings = {"image_splitting": False, "test_fraction": 0.25, "validation_fraction": 0}
        project.build(source="shapes", store="shapes-cache", **settings)
    return project


@pytest.fixture
def run_on_shapes(shapes, monkeypatch):
    monkeypatch.chdir(shapes.folder)

    def run(page, **names):
        namespace = {"__name__": "snippets", **names}
        for snippet in snippets(page, "python"):
            exec(
                compile(snippet.replace(SMOLVLM2, str(shapes.model)), page.name, "exec"), namespace
            )
        return namespace

    return run


@pytest.mark.slow
def test_the_demo_builds_offline_and_says_that_its_model_is_untrained(demo):
    folder, printed = demo
    cache = open_cache(folder / ".mm-assets", split=None)
    assert (len(cache), len(cache.rejects)) == (295, 5)
    assert "untrained stand-in" in printed
    contracts = "".join(path.read_text() for path in folder.glob("*/receipts/encoder_contract/*"))
    assert '"untrained":true' in contracts


@pages_with("python")
@pytest.mark.slow
def test_python_snippets_run(page, folder):
    namespace = {"__name__": "snippets"}
    for snippet in snippets(page, "python"):
        exec(compile(snippet, page.name, "exec"), namespace)


@pages_with("sh")
@pytest.mark.slow
def test_shell_snippets_run(page, folder):
    run_shell("".join(snippets(page, "sh")))


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows(empty_folder, capsys):
    """With SmolVLM2's released weights. A text block quotes the output of the block before it."""
    namespace, printed = {"__name__": "snippets"}, ""
    for language, code in fences(TUTORIAL):
        if language == "text":
            assert code in printed
        elif language == "sh":
            printed = run_shell(code)
        else:
            exec(compile(code, TUTORIAL.name, "exec"), namespace)
            printed = capsys.readouterr().out
    assert not namespace["ask"].processor.image_processor.do_image_splitting


@pytest.mark.slow
def test_the_manuals_own_loop_lowers_the_loss(run_on_shapes, capsys):
    run_on_shapes(OWN_LOOP)
    printed = capsys.readouterr().out
    first, second = (re.findall(rf"^epoch {n} loss (.*)", printed, re.MULTILINE) for n in (0, 1))
    assert fmean(map(float, second)) < fmean(map(float, first))
    assert Path("tuned-by-hand/model.safetensors").exists()


@pytest.mark.slow
def test_the_manuals_trainers_train_and_save(run_on_shapes):
    namespace = run_on_shapes(TRAINERS)
    assert Path("tuned-in-full/model.safetensors").exists()
    assert Path("tuned-by-grpo/adapter_model.safetensors").exists()
    assert "rewards/names_the_shape/mean" in namespace["trainer"].state.log_history[-1]


@pytest.mark.slow
def test_the_manuals_answers_are_generated_and_scored(run_on_shapes):
    namespace = run_on_shapes(GENERATING)
    assert [len(namespace[name]) for name in ("answers", "beams", "sampled")] == [6, 6, 48]
    scored = [log for log in namespace["trainer"].state.log_history if "eval_exact_match" in log]
    assert [log["epoch"] for log in scored] == [1, 2, 3]


@pytest.mark.slow
def test_the_readme_goes_from_a_dataset_to_answers(run_on_shapes):
    rows = [json.loads(line) for line in Path("shapes/rows.jsonl").read_text().splitlines()[:4]]
    rows = [{**row, "images": [f"shapes/{row['images'][0]}"]} for row in rows]
    namespace = run_on_shapes(
        README, dataset=Dataset.from_list(rows).cast_column("images", List(Image()))
    )
    assert namespace["trainer"].state.global_step > 0
    [reference] = namespace["answers"]["reference"]
    assert reference in {"red circle", "green square", "blue circle", "red square"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_tables_of_commands_and_settings_are_up_to_date():
    page = write_tables.PAGE.read_text()
    assert page == write_tables.filled(page), "Run: python docs/write_tables.py"
    named = re.findall(r"^\| `(\w+)[` ]", page, re.MULTILINE)
    assert {*get_command(app).commands, *Settings.model_fields} <= set(named)
    assert '| `taught_turns` | `"all"` |' in page


def test_every_reject_reason_is_explained():
    documented = first_column("rejects.md", "Rejected rows") - {"reason"}
    assert documented == named_in_code("RowRejected") == WAYS_OUT.keys()


def test_every_kind_of_warning_is_explained():
    documented = first_column("rejects.md", "Warnings") - {"kind"}
    assert documented == {*warnings._OF_ROWS, *named_in_code("BuildWarning")}


def test_every_item_key_and_manifest_column_is_explained(built):
    item = open_cache(built.store)[0]
    of_preferences = {"rejected_input_ids", "rejected_labels"}
    assert first_column("reader.md", "Items") == item.keys() | of_preferences
    assert first_column("store.md", "The manifest") == set(MANIFEST.names)


def test_the_readme_links_to_every_page():
    readme = README.read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []
