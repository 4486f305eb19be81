"""Several caches in one project, and status that stays true."""

import runpy
import shutil
from pathlib import Path

import dagster as dg
import pandas as pd
import pytest
import yaml
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from mm_assets import open_cache
from mm_assets.cli import app
from mm_assets.definitions import cache_definitions
from mm_assets.defs.automation.rebuild import decide
from mm_assets.defs.history.sync import sync_history
from mm_assets.defs.jobs import _as_typed
from mm_assets.lineage.audit import audit
from mm_assets.lineage.rollback import roll_back
from mm_assets.store.store import Store
from mm_assets_tests.kit.chats import Chats, said
from mm_assets_tests.kit.corpus import make_row, png
from mm_assets_tests.kit.orchestration import (
    DEFAULT,
    GROUPS,
    QUIET,
    errors,
    latest,
    partition_states,
    run,
)
from mm_assets_tests.kit.project import CHESS_0, CHESS_1, MAZE, Project, run_command
from mm_assets_tests.kit.stores import file_of, flip

EXAMPLE = Path(__file__).parents[2] / "examples/dagster_finetune.py"


def write_settings(path, project, more=""):
    path.write_text(
        f'source = "{project.source}"\nmodel = "{project.model}"\ndevice = "cpu"\n{more}'
    )


def build(definitions, instance, job):
    return definitions.resolve_job_def(job).execute_in_process(QUIET, instance)


@pytest.mark.slow
def test_two_caches_merge_and_each_keeps_its_own_history(instance, project, monkeypatch):
    write_settings(project.folder / "a.toml", project, 'include = ["Chess"]')
    write_settings(project.folder / "b.toml", project, 'include = ["Maze*"]\nstore = "mazes"')
    monkeypatch.setenv("MM_ASSETS_STORE", "neither")
    both = dg.Definitions.merge(
        cache_definitions("a.toml", "a"), cache_definitions("b.toml", "b"), cache_definitions()
    )
    dg.Definitions.validate_loadable(both)

    for prefix in "ab":
        build(both, instance, f"{prefix}_build_cache")
        build(both, instance, f"{prefix}_audit_cache")

    for prefix, store, shards in (
        ("a", ".mm-assets-a", [CHESS_0, CHESS_1]),
        ("b", "mazes", [MAZE]),
    ):
        assert instance.get_dynamic_partitions(f"{prefix}_mm_assets_shards") == shards
        shown = latest(instance, [prefix, "cache_release"]).metadata
        assert shown["release"].value == open_cache(project.folder / store).release
    assert latest(instance, "cache_release") is None
    assert {"a_rebuild_on_change", "rebuild_on_change"} < {sensor.name for sensor in both.sensors}
    monkeypatch.delenv("MM_ASSETS_STORE")
    assert "Nothing to do" in run_command("--settings", "a.toml", "plan").stdout


def test_a_launchpad_that_is_launched_as_shown_changes_nothing(instance, built):
    job = cache_definitions().resolve_job_def("build_cache")
    fields = {key: job.resource_defs[key].config_schema.config_type.fields for key in GROUPS}
    shown = {
        k: {"config": {n: f.default_value for n, f in one.items()}} for k, one in fields.items()
    }
    before = DEFAULT.resolve()
    assert job.execute_in_process(QUIET | {"resources": shown}, instance).success
    assert DEFAULT.resolve() == before


def test_a_defs_yaml_is_enough(project, monkeypatch, instance):
    (folder := project.folder / "team/defs/cache").mkdir(parents=True)
    for package in (folder.parent, folder.parent.parent):
        (package / "__init__.py").touch()
    write_settings(folder / "smol.toml", project)
    attributes = "attributes: {settings: smol.toml, prefix: smol}"
    (folder / "defs.yaml").write_text(f"type: mm_assets.definitions.CacheComponent\n{attributes}\n")
    monkeypatch.syspath_prepend(project.folder)
    from team import defs

    build(
        dg.ComponentTree.from_module(defs, project.folder).build_defs(),
        instance,
        "smol_build_cache",
    )
    assert len(open_cache(folder / ".mm-assets-smol")) == 12


@pytest.mark.slow
def test_a_second_store_leaves_a_shared_instance_alone(built, monkeypatch):
    (home := built.folder / "home").mkdir()
    monkeypatch.setenv("DAGSTER_HOME", str(home))
    first = built.build_by_command()["release"]
    other = Project(built.folder / "other", built.model)
    other.write("Go/train-0.parquet", [make_row(50)])

    assert "a prefix of its own" in run_command("build", *other.options()).stderr

    with dg.DagsterInstance.local_temp(str(home)) as instance:
        refused = run(instance, ["cache_release"], store=str(other.store))
        assert "shows the store" in errors(instance, refused)[0]
        assert instance.get_dynamic_partitions(DEFAULT.partitions) == [CHESS_0, CHESS_1, MAZE]
        assert latest(instance, "cache_release").metadata["release"].value == first
        moved = shutil.move(built.store, built.folder / "moved")
        assert run(instance, ["cache_release"], store=str(moved)).success


@pytest.mark.slow
def test_the_examples_model_is_trained_and_scored_again_only_when_the_release_moves(
    instance, tiny, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    chats = Chats(tmp_path, tiny("qwen2_5_vl"))
    for n in range(7):
        (chats.source / f"{n}.png").write_bytes(png(n, (56, 56)))
    rows = [said("Hi.", reply, images=[f"{n}.png"]) for n, reply in enumerate("AAAAAAB")]
    chats.write("train.json", rows[:4])
    chats.write("test.json", rows[4:])
    write_settings(tmp_path / "smol.toml", chats)
    example, cursor = runpy.run_path(str(EXAMPLE)), None

    def requested():
        nonlocal cursor
        found = dg.evaluate_automation_conditions(example["defs"], instance, cursor=cursor)
        cursor = found.cursor
        return [
            name
            for name in ("tuned_model", "test_score")
            if found.get_num_requested(dg.AssetKey(name))
        ]

    def after_a_build():
        build(example["defs"], instance, "smol_build_cache")
        return requested()

    def materialize(name, **config):
        """In a run of its own, so that its input comes from storage."""
        assets = list(example["defs"].resolve_asset_graph().assets_defs)
        config = QUIET | {"ops": {name: {"config": config}}}
        dg.materialize(assets, config, instance, selection=[name])
        return {key: one.value for key, one in latest(instance, name).metadata.items()}

    assert requested() == []
    assert after_a_build() == ["tuned_model", "test_score"]
    release = open_cache(".mm-assets-smol").release
    tuned = materialize("tuned_model", model=str(chats.model), epochs=30, learning_rate=0.01)
    assert tuned["release"] == release
    assert "tuned_model" not in after_a_build()
    chats.write("test.json", [*rows[4:], said("More?", "Yes.")])
    assert "tuned_model" in after_a_build()

    score = materialize("test_score", max_new_tokens=4)
    assert (score["release"], score["samples"]) == (release, 3)
    assert score["exact_match"] == pytest.approx(2 / 3)
    assert list(pd.read_json(score["answers"], lines=True)["generated"]) == ["A"] * 3


@pytest.mark.slow
def test_the_automation_follows_no_build_that_failed_or_stopped(instance, built):
    def tick():
        return decide(instance, DEFAULT, DEFAULT.resolve().settings)

    run_command("build", "--until=tokenized_rows", *built.options(system_prompt="Draw."))
    assert "Nothing is stale" in tick().skip_message
    run_command("build", *built.options(max_reject_fraction=0.01, max_long_edge=64), status=1)
    assert "Nothing is stale" in tick().skip_message
    refused = run_command("build", *built.options(rebuild_cron="every night"), status=2)
    assert "rebuild_cron is not a cron line" in refused.stderr


@pytest.mark.slow
def test_a_run_costs_events_only_for_the_shards_that_changed(instance, built):
    assert run(instance).success
    built.write(CHESS_0, [make_row(30)])
    (built.source / MAZE).write_bytes(b"PAR1 and no more")

    def rebuild():
        request = decide(instance, DEFAULT, DEFAULT.resolve().settings)
        return run(instance, [key.path[-1] for key in request.asset_selection], request.tags)

    assert not rebuild().success
    states = {CHESS_0: "MATERIALIZED", CHESS_1: "MATERIALIZED", MAZE: "FAILED"}
    assert partition_states(instance, "encoded_cache") == states
    built.write(CHESS_0, [make_row(31)])
    built.write(MAZE, [make_row(32)])
    events = rebuild().get_asset_materialization_events()
    assert {event.partition for event in events} == {CHESS_0, MAZE, None}
    assert set(partition_states(instance, "encoded_cache").values()) == {"MATERIALIZED"}


def test_the_sensor_shows_a_rollback_and_an_audit_from_the_command_line(instance, built):
    store, first = Store(built.store), open_cache(built.store).release
    built.build(system_prompt="Draw.")
    cursor = sync_history(instance, DEFAULT, store, None)
    roll_back(store.location, first)
    cursor = sync_history(instance, DEFAULT, store, cursor)
    assert latest(instance, "cache_release").metadata["release"].value == first

    flip(built.store / file_of(built, "codes").name)
    audit(store.location)
    sync_history(instance, DEFAULT, store, cursor)
    key = dg.AssetCheckKey(dg.AssetKey("cache_release"), "audit")
    assert instance.get_latest_asset_check_evaluation_record(key).status.value == "FAILED"


def test_a_deep_audit_that_cannot_start_is_no_damage(instance, built):
    shutil.rmtree(built.source)
    config = QUIET | {"ops": {"audit_release": {"config": {"deep": True}}}}
    job = cache_definitions().resolve_job_def("audit_cache")
    result = job.execute_in_process(config, instance, raise_on_error=False)
    assert errors(instance, result)[0].startswith("The release is whole, but the deep audit could")
    assert result.get_asset_check_evaluations()[0].passed
    printed = CliRunner().invoke(app, ["audit", "--deep"])
    assert printed.exit_code == 1
    said = printed.stdout
    assert "is whole" in said
    assert "fault" not in said


@pytest.mark.parametrize("typed", ["1234567890123456", "0123", "0089"])
def test_an_id_of_digits_alone_survives_yaml(tmp_path, typed):
    Store(tmp_path).mark()
    (tmp_path / "releases").mkdir()
    (tmp_path / f"releases/{typed.ljust(16, 'a')}.json").touch()
    assert _as_typed(yaml.safe_load(typed), Store(tmp_path)) == typed


def test_a_configs_name_stays_text_in_a_checks_description(instance, project):
    name = "Html <i>x *y* `z` www.example.com"
    project.write(f"{name}/0.parquet", [make_row(50), make_row(51, answer="")])
    checks = run(instance, ["split_manifest"], **project.settings()).get_asset_check_evaluations()
    (description,) = (one.description for one in checks if one.check_name == "reject_rate")
    (only,) = MarkdownIt().parseInline(description)[0].children
    assert name in only.content
