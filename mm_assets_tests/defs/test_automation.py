import os
import subprocess
import sys
import threading
from contextlib import closing

import dagster as dg
import pytest
from dagster._core.test_utils import create_run_for_test

from mm_assets.definitions import defs
from mm_assets.defs.automation import rebuild
from mm_assets.defs.history import sync
from mm_assets.defs.history.instance import open_instance
from mm_assets.errors import MMAssetsError
from mm_assets.io.digests import settled_stamp
from mm_assets.lineage.rollback import roll_back
from mm_assets.sources.shard_file import ShardFile
from mm_assets.store.last_build import resume_settings
from mm_assets.store.releases import current_id
from mm_assets.store.store import Store
from mm_assets_tests.kit.corpus import make_row
from mm_assets_tests.kit.hub import REPOSITORY, Hub
from mm_assets_tests.kit.orchestration import DEFAULT, QUIET, errors, run
from mm_assets_tests.kit.project import CHESS_1, MAZE

CLOSING = ["cache_release", "dataset_card"]


def tick(instance, **settings):
    return rebuild.decide(instance, DEFAULT, resume_settings(settings).settings)


def names(request):
    return [key.to_user_string() for key in request.asset_selection]


def launch(instance, request):
    return run(instance, names(request), request.tags)


def settle(project):
    """Waits for the file system's clock, so that the next change is the only latest one."""
    for shard in project.rows:
        settled_stamp(project.source / shard)


def record_run(instance, status, **options):
    return create_run_for_test(instance, "build_cache", status=status, **options)


def test_each_change_is_built_also_when_it_is_undone_and_redone(instance, built):
    store, shard = Store(built.store), built.source / CHESS_1
    first, original = current_id(store), shard.read_bytes()
    assert tick(instance).skip_message == f"Nothing is stale: release {first} is up to date."

    built.write(CHESS_1, [make_row(30)])
    changed, request = shard.read_bytes(), tick(instance)
    assert names(request) == CLOSING
    assert launch(instance, request).success
    second = current_id(store)
    assert second != first

    for data, release in ((original, first), (changed, second)):
        shard.write_bytes(data)
        request = tick(instance)
        assert (names(request), request.run_key) == (CLOSING, None)
        assert launch(instance, request).success
        assert current_id(store) == release
    assert "Nothing is stale" in tick(instance).skip_message


def test_a_changed_model_is_waited_for_and_then_built(instance, built):
    model = built.own_model()
    built.build(settle_seconds=0)
    config = model / "preprocessor_config.json"
    config.write_text(config.read_text().replace("0.5", "0.4"))

    assert tick(instance, settle_seconds=60).skip_message.startswith("The model changed")
    assert names(tick(instance)) == CLOSING


def test_a_file_that_is_being_copied_is_waited_for_and_not_read(instance, built):
    settle(built)
    (built.source / "Chess" / "train-2.parquet").write_bytes(b"PAR1")
    remembered = set((built.store / "scratch" / "memo").iterdir())

    reason = tick(instance, settle_seconds=60).skip_message

    assert reason.startswith("Chess/train-2.parquet changed")
    assert set((built.store / "scratch" / "memo").iterdir()) == remembered


def test_a_held_lock_or_a_waiting_run_skips_and_a_killed_run_does_not(instance, built, monkeypatch):
    built.write(MAZE, [make_row(30)])
    with Store(built.store).files.lock("somebody", 0, print):
        assert tick(instance).skip_message == "The store is held by somebody."

    starting = record_run(instance, dg.DagsterRunStatus.STARTING)
    assert starting.run_id in tick(instance).skip_message
    monkeypatch.setattr(sync, "_START_UP", 0 * sync._START_UP)
    assert names(tick(instance)) == CLOSING


def test_a_build_that_does_not_end_well_waits_for_other_inputs(instance, built):
    (built.source / MAZE).write_bytes(b"broken")
    for _ in range(3):
        record_run(instance, dg.DagsterRunStatus.FAILURE, tags=tick(instance).tags)
    with pytest.raises(MMAssetsError, match="3 failed attempts"):
        tick(instance)

    built.write(MAZE, [make_row(30)])
    record_run(instance, dg.DagsterRunStatus.CANCELED, tags=tick(instance).tags)
    assert "cancelled" in tick(instance).skip_message

    built.write(MAZE, [make_row(31)])
    assert names(tick(instance)) == CLOSING


def test_a_hash_that_outlasts_the_tick_is_left_to_the_run(instance, built, monkeypatch):
    built.write(MAZE, [make_row(30)])
    tick_over, real_hash = threading.Event(), ShardFile.sha256
    monkeypatch.setattr(ShardFile, "sha256", lambda file: tick_over.wait(60) and real_hash(file))
    monkeypatch.setattr(rebuild, "TICK_SECONDS", 0.2)

    request = tick(instance)
    assert names(request) == CLOSING
    record_run(instance, dg.DagsterRunStatus.SUCCESS, tags=request.tags)
    assert "No input has changed" in tick(instance).skip_message

    tick_over.set()
    assert launch(instance, request).success
    assert built.build()["shards_built"] == 0


@pytest.mark.slow
def test_a_tick_leaves_fetching_weights_to_the_run(built):
    script = (
        "import dagster; from mm_assets.defs.automation.rebuild import decide;"
        "from mm_assets.store.last_build import resume_settings;"
        "from mm_assets.defs.namespace import Namespace;"
        f"settings = resume_settings({{'model': {REPOSITORY!r}}}).settings;"
        "print(decide(dagster.DagsterInstance.ephemeral(), Namespace(), settings).asset_selection)"
    )
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith(("HF_", "HUGGING")) and "PROXY" not in name.upper()
    }
    with closing(Hub()) as hub:
        hub.publish(built.model)
        own = {"HF_ENDPOINT": hub.url, "HF_HOME": "hub", "HF_HUB_DISABLE_TELEMETRY": "1"}
        printed = subprocess.check_output([sys.executable, "-c", script], env=inherited | own)

    assert b"cache_release" in printed
    assert "config.json" in hub.downloads
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def test_each_sensor_and_schedule_answers_dagster_with_a_request_or_a_reason(built):
    repository = defs.get_repository_def()
    with open_instance(Store(built.store)) as instance:

        def sensor(name):
            context = dg.build_sensor_context(instance, repository_def=repository)
            return defs.resolve_sensor_def(name).evaluate_tick(context)

        def schedule(name):
            context = dg.build_schedule_context(instance, repository_def=repository)
            return defs.resolve_schedule_def(name).evaluate_tick(context)

        first = sensor("sync_shard_keys")
        assert current_id(Store(built.store)) in first.cursor
        assert len(first.run_requests) == 1  # This history has no check of that release.
        defs.resolve_job_def("check_release").execute_in_process(QUIET, instance)
        assert len(schedule("audit_on_schedule").run_requests) == 1
        built.write(MAZE, [make_row(30)])
        for result in (sensor("rebuild_on_change"), schedule("rebuild_on_schedule")):
            assert list(map(names, result.run_requests)) == [CLOSING]

        built.source.rename("moved")
        assert "does not exist" in sensor("sync_shard_keys").skip_message
        with pytest.raises(dg.Failure, match="does not exist"):
            sensor("rebuild_on_change")
        (built.folder / "mm-assets.toml").write_text("sorce = 'moved'\n")
        with pytest.raises(dg.Failure, match="Did you mean 'source'"):
            schedule("rebuild_on_schedule")


def test_a_run_that_a_tick_asked_for_before_a_rollback_does_not_undo_it(instance, built):
    store = Store(built.store)
    first = current_id(store)
    built.build(system_prompt="Draw.", settle_seconds=0)
    built.write(MAZE, [make_row(30)])
    request = tick(instance)
    roll_back(store.location, first)

    result = launch(instance, request)

    assert "waits until someone builds by hand" in errors(instance, result)[0]
    assert current_id(store) == first


def test_the_audit_job_notices_a_stale_release_and_fails_on_a_flipped_byte(instance, built):
    def audit():
        job = defs.resolve_job_def("audit_cache")
        return job.execute_in_process(QUIET, instance, raise_on_error=False)

    built.write(MAZE, [make_row(30)])
    result = audit()
    assert result.success
    checks = {one.check_name: one.passed for one in result.get_asset_check_evaluations()}
    assert checks == {"audit": True, "release_freshness": False}

    file = next(built.store.glob("data/encoded_cache/*"))
    file.write_bytes(file.read_bytes()[:-1] + bytes([file.read_bytes()[-1] ^ 1]))
    result = audit()
    (failure,), (check,) = result.get_step_failure_events(), result.get_asset_check_evaluations()
    assert (check.check_name, check.passed) == ("audit", False)
    assert "found 1 fault:" in check.description
    faults = failure.event_specific_data.user_failure_data.metadata["faults"].records
    assert any(file.name in fault.data["name"] for fault in faults)


def test_a_shard_that_has_just_gone_is_waited_for_and_a_trial_is_not_followed(instance, built):
    assert "was a trial" in tick(instance, max_source_shards=1).skip_message
    settle(built)
    (built.source / MAZE).unlink()
    assert tick(instance, settle_seconds=60).skip_message.startswith(f"{MAZE} changed")
    assert names(tick(instance)) == CLOSING
