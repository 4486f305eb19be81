import json
import os
import shutil

import pytest
import torch
from typer.testing import CliRunner

from mm_assets import open_cache
from mm_assets.cli import app
from mm_assets.defs.history import recording
from mm_assets.pipeline.progress import Lines
from mm_assets.settings import Settings
from mm_assets.settings.resolution import resolve
from mm_assets_tests.kit.corpus import GRAPH, write_graph_shard, zebra_row
from mm_assets_tests.kit.orchestration import latest
from mm_assets_tests.kit.project import CHESS_1, run_command


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def heavy_imports(*arguments):
    done = run_command(*arguments, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    return imported & {"torch", "transformers"}


@pytest.mark.slow
def test_build_prints_a_table_and_losing_dagsters_history_costs_nothing(project):
    printed = invoke("build", *project.options())
    table = [line.split() for line in printed.stdout.splitlines()]
    assert ["Chess", "8", "1", "6", "1", "1"] in table
    assert "untrained stand-in" in printed.stdout
    assert "encoded_cache: 24/24 images" in printed.stderr

    shutil.rmtree(project.store / "dagster")
    again = json.loads(invoke("build", "--json", *project.options()).stdout)
    wanted = {"rows": 12, "rejected": 1, "shards_built": 0, "shards_reused": 3}
    wanted |= {"images_encoded": 0, "images_reused": 24, "warnings": []}
    assert {key: again[key] for key in wanted} == wanted
    assert again["release"] in printed.stdout


def test_commands_that_encode_nothing_import_neither_torch_nor_transformers(built):
    assert not heavy_imports("plan", *built.options(answer_format="{answer}"))
    assert not heavy_imports("build", *built.options())


def test_until_tokenized_rows_needs_no_weights_and_its_work_is_reused(project, standin, history):
    for weights in project.own_model().rglob("*.safetensors"):
        weights.unlink()
    stopped = json.loads(
        invoke("build", "--until", "tokenized_rows", "--json", *project.options()).stdout
    )
    assert (stopped["release"], stopped["rows"], stopped["images_encoded"]) == (None, 12, 0)
    receipts = {path: path.read_bytes() for path in project.store.glob("receipts/*/*")}
    project.build(model=standin)
    assert sorted(project.store.glob("receipts/tokenized_rows/*")) == sorted(
        path for path in receipts if path.parent.name == "tokenized_rows"
    )


def lfs_pointer(project):
    (project.source / CHESS_1).write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:0"
    )


def no_overlay(project):
    write_graph_shard(project.source, project.folder / "overlay", [zebra_row(1)])


def other_overlay(project):
    write_graph_shard(project.folder / "other", project.folder / "overlay", [zebra_row(2)])
    write_graph_shard(project.source, project.folder / "unused", [zebra_row(1)])


@pytest.mark.parametrize(
    ("spoil", "settings", "status", "words"),
    [
        (None, {"source": ""}, 2, ["--source"]),
        (None, {"source": "nowhere"}, 1, ["nowhere", "does not exist"]),
        (None, {"model": "./nowhere"}, 1, ["nowhere"]),
        (None, {"precison": "float32"}, 2, ["Did you mean 'precision'"]),
        (None, {"store": f"source/{CHESS_1}"}, 1, ["A store is a folder"]),
        (None, {"store": "source"}, 2, ["a folder of its own"]),
        (None, {"store": "s" * 300}, 1, ["too long"]),
        (None, {"system_prompt": "\udcff"}, 2, ["system_prompt", "UTF-8"]),
        (lfs_pointer, {}, 1, [CHESS_1, "git lfs pull", "1 of 3 shards failed"]),
        (no_overlay, {}, 1, [GRAPH, "--overlay"]),
        (other_overlay, {"overlay": "overlay"}, 1, [GRAPH, "row 0", "Question"]),
        pytest.param(
            *(None, {"device": "cuda"}, 1, ["CUDA"]),
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA is present"),
        ),
    ],
)
def test_bad_input_gets_one_message_and_no_release(
    project, request, spoil, settings, status, words
):
    if spoil:
        spoil(project)
    history = request.getfixturevalue("history") if spoil else None
    result = invoke("build", "--json", *project.options(**settings))
    assert result.exit_code == status
    message = json.loads(result.stdout)["error"]
    assert all(word in message for word in words), message
    assert result.stderr.count(message) == 1
    assert not (project.store / "current").exists()
    if history:
        assert [run.status.value for run in history.get_runs()] == ["FAILURE"]


def test_ctrl_c_leaves_a_failed_run_with_the_work_that_was_done(project, history, monkeypatch):
    def show(lines, position):
        if position.stage == "encoded_cache":
            raise KeyboardInterrupt

    monkeypatch.setattr(Lines, "show", show)
    monkeypatch.setattr(recording, "_SECONDS_AFTER_CTRL_C", float("inf"))
    result = invoke("build", *project.options())
    assert (result.exit_code, "Finished work is kept" in result.stderr) == (130, True)
    assert [run.status.value for run in history.get_runs()] == ["FAILURE"]
    assert latest(history, "source_shards", CHESS_1)
    assert latest(history, "encoded_cache") is None


def test_a_mistyped_source_is_not_what_the_schedule_inherits(built):
    saved = (built.store / "last-build.toml").read_text()
    assert invoke("build", *built.options(source="typo")).exit_code == 1
    assert (built.store / "last-build.toml").read_text() == saved


def test_the_demo_refuses_to_take_over_a_store_of_other_data(built):
    release = built.build()["release"]
    (built.store / "demo").mkdir()
    assert "a store of its own" in invoke("demo", "--store", built.store).stderr
    assert open_cache(built.store).release == release


def test_the_demo_refuses_a_store_whose_sources_are_named_datasets(built):
    datasets = {"mine": {"source": str(built.source)}}
    release = built.build(source=None, datasets=datasets)["release"]
    (built.store / "demo").mkdir()
    assert "a store of its own" in invoke("demo", "--store", built.store).stderr
    assert open_cache(built.store).release == release


def test_init_writes_files_that_build_uses_and_overwrites_none(project):
    invoke("init", "--source", "source", "--model", project.model, "--set", "include=Chess")
    file = project.folder / "mm-assets.toml"
    assert json.loads(invoke("plan", "--json").stdout)["new"] == sorted(project.rows)[:2]
    assert json.loads(invoke("init", "--json").stdout)["written"] == []

    # Every setting has a line, which gives its default if it has one.
    lines = [line.removeprefix("# ") for line in file.read_text().splitlines()]
    every = {name: line for line in lines if (name := line.split(" =")[0]) in Settings.model_fields}
    assert every.keys() == Settings.model_fields.keys()
    file.write_text("\n".join(line for line in every.values() if not line.endswith(" =")))
    settings = resolve({}).settings
    for name, field in Settings.model_fields.items():
        if name not in ("source", "model", "include", "store"):
            assert getattr(settings, name) == field.default, name
