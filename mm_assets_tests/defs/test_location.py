import subprocess
import sys
from contextlib import ExitStack

import dagster as dg
import pytest
from dagster._core.definitions.reconstruct import ReconstructableRepository

from mm_assets.definitions import cache_definitions
from mm_assets.defs.history.instance import open_instance
from mm_assets.defs.partitions import add_keys
from mm_assets.pipeline.build import Build
from mm_assets.settings import Settings
from mm_assets.store.last_build import resume_settings
from mm_assets.store.releases import current_id
from mm_assets.store.store import Store
from mm_assets_tests.kit.orchestration import DEFAULT, errors, launchpad, range_tags, run, unsynced
from mm_assets_tests.kit.project import MAZE

TEAM_LOCATION = """
import dagster as dg
from mm_assets import open_cache
from mm_assets.definitions import cache_definitions

@dg.asset
def trained_model(cache_release) -> None:
    assert len(open_cache(cache_release))

defs = dg.Definitions.merge(cache_definitions(), dg.Definitions(assets=[trained_model]))
"""


def test_loading_imports_no_model_library_and_survives_bad_settings(tmp_path):
    (tmp_path / "mm-assets.toml").write_text("sorce = 'nowhere'\n")
    script = (
        "import sys, dagster; from mm_assets.definitions import defs;"
        "dagster.Definitions.validate_loadable(defs);"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )

    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )

    assert (done.stdout, done.stderr) == ("set()\n", "")


def test_the_launchpad_shows_every_setting_with_its_value_and_description(built):
    job = cache_definitions().resolve_job_def("build_cache")
    resources = job.run_config_schema.config_type.fields["resources"].config_type.fields

    shown = {
        name: field
        for key, resource in resources.items()
        if key.startswith("mm_")
        for name, field in getattr(
            resource.config_type.fields["config"].config_type, "fields", {}
        ).items()
    }

    assert shown.keys() == Settings.model_fields.keys()
    for name, field in shown.items():
        assert field.description.startswith(Settings.model_fields[name].description)
    values = [shown[name].default_value for name in ("source", "settle_seconds", "teacher_model")]
    assert values == [str(built.source), 0, ""]


def test_the_launchpad_keeps_what_it_leaves_out_and_can_unset(instance, built):
    built.build(max_long_edge=128, max_reject_fraction=0.9, system_prompt="Draw.")

    given = {"max_reject_fraction": None, "test_fraction": 0, "columns": {}, "include": ["Ch*"]}
    assert run(instance, ["tokenizer_contract"], **given).success
    assert resume_settings({}).settings.include == []
    assert run(instance, ["cache_release"], **given).success

    settings = resume_settings({}).settings
    assert (settings.max_long_edge, settings.system_prompt) == (128, "Draw.")
    assert (settings.max_reject_fraction, settings.test_fraction) == (None, 0)
    assert settings.include == ["Ch*"]


def test_schedules_follow_the_settings_and_only_the_key_sensor_runs_by_default(built):
    built.build(rebuild_cron="30 4 * * *", timezone="Europe/Paris")
    rebuild, _ = cache_definitions().schedules
    assert (rebuild.cron_schedule, rebuild.execution_timezone) == ("30 4 * * *", "Europe/Paris")

    (built.folder / "mm-assets.toml").write_text('audit_cron = "whenever"')
    _, audit = (definitions := cache_definitions()).schedules
    with (
        open_instance(Store(built.store)) as instance,
        pytest.raises(dg.Failure, match="audit_cron is not a cron line"),
    ):
        audit.evaluate_tick(dg.build_schedule_context(instance))
    automation = [*definitions.schedules, *definitions.sensors]
    assert [a.name for a in automation if a.default_status.value == "RUNNING"] == [
        "sync_shard_keys"
    ]


def merged_run(project, assets):
    """With a process for each step, as a location that names no executor runs them."""
    (project.folder / "team.py").write_text(TEAM_LOCATION)
    location = ReconstructableRepository.for_file(str(project.folder / "team.py"), "defs")
    job = location.get_reconstructable_job("__ASSET_JOB")  # which the UI's buttons launch
    (project.folder / "home").mkdir()
    with dg.DagsterInstance.local_temp(str(project.folder / "home")) as instance:
        add_keys(instance, DEFAULT, project.rows)
        with dg.execute_job(
            job,
            instance,
            run_config=launchpad(**project.settings(lock_timeout=1)),
            tags=range_tags(list(project.rows)),
            asset_selection=assets and list(map(dg.AssetKey, assets)),
        ) as result:
            assert result.success
        started = [e for e in result.all_events if e.event_type_value == "STEP_WORKER_STARTED"]
        assert len({event.pid for event in started}) == len(result.get_step_success_events())
        assert result.asset_materializations_for_node("trained_model")
        return unsynced(instance)


@pytest.mark.slow
def test_a_teams_location_with_the_default_executor_publishes_the_release(built):
    before = current_id(Store(built.store))
    (built.source / MAZE).unlink()
    del built.rows[MAZE]

    assert (
        merged_run(
            built,
            ["encoder_contract", "source_shards", "cache_release", "dataset_card", "trained_model"],
        )
        == {}
    )
    assert current_id(Store(built.store)) not in (before, None)


@pytest.mark.slow
def test_a_teams_location_with_the_default_executor_builds_an_empty_store(project):
    assert merged_run(project, None) == {}
    assert current_id(Store(project.store)) == project.build(store="other")["release"]


def test_a_run_outwaits_its_own_backfill_but_not_a_stranger(instance, built, monkeypatch):
    files, backfill = Store(built.store).files, {"dagster/backfill": "some"}
    sibling = run(instance, ["tokenizer_contract"], backfill).run_id
    with files.lock("run other", 0, print):
        refused = run(instance, ["tokenizer_contract"], backfill, lock_timeout=0)
    assert "held by run other" in errors(instance, refused)[0]

    waits, wait = [], Build._wait

    def let_go_after_one_timeout(build, holder):
        waits.append(wait(build, holder))
        if len(waits) == 2:
            held.close()

    monkeypatch.setattr(Build, "_wait", let_go_after_one_timeout)
    with ExitStack() as held:
        held.enter_context(files.lock(f"run {sibling}", 0, print))
        assert run(instance, ["tokenizer_contract"], backfill, lock_timeout=0).success
    assert len(waits) == 2
