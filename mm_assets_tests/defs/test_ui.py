"""Against a real webserver and daemon. A server is slow to start, so each test asks much of one."""

import contextlib
import json
import shutil
import signal
import socket
import sys
from pathlib import Path
from urllib.parse import quote

import dagster as dg
import psutil
import pytest
from playwright.sync_api import expect

from mm_assets.defs.history.instance import open_instance
from mm_assets.store.releases import current_id
from mm_assets.store.store import Store
from mm_assets_tests.kit.browser import find_chromium, launched
from mm_assets_tests.kit.corpus import make_row
from mm_assets_tests.kit.orchestration import latest, unsynced
from mm_assets_tests.kit.project import CHESS_1, COMMAND, MAZE, run_command
from mm_assets_tests.kit.servers import HOST, free_port, graphql, serving, wait_for
from mm_assets_tests.kit.stores import file_of, flip

CHECKOUT = Path(__file__).parents[2]
LOCATION = 'repositoryLocationName: "mm_assets", repositoryName: "__repository__"'


@contextlib.contextmanager
def browser_page(chromium, port):
    with launched(chromium) as browser:
        page = browser.new_page(base_url=f"http://{HOST}:{port}")
        page.set_default_timeout(180_000)
        yield page


def finished_runs(instance, **tags):
    runs = [run for run in instance.get_runs(dg.RunsFilter(tags=tags)) if run.is_finished]
    assert all(run.is_success for run in runs)
    return runs


def every_link_opens(page, instance, project):
    shown = [
        latest(instance, "cache_release"),
        latest(instance, "dataset_card"),
        latest(instance, "validated_rows", CHESS_1),
    ]
    urls = [
        v.value
        for one in shown
        for v in one.metadata.values()
        if isinstance(v, dg.UrlMetadataValue)
    ]
    assert len(urls) == 4
    page.set_viewport_size({"width": 320, "height": 700})
    for url in urls[::-1]:
        assert page.goto(url).ok
    page.goto(shown[0].metadata["report"].value)
    assert page.evaluate(
        "[...document.querySelectorAll('nav a')].every(a => a.getBoundingClientRect().right <= 320)"
    )
    page.set_viewport_size({"width": 1400, "height": 900})


def check_states(port):
    checks = "checks { name executionForLatestMaterialization { status } }"
    fields = f"found: assetChecksOrError {{ ... on AssetChecks {{ {checks} }} }}"
    node = 'assetNodeOrError(assetKey: {path: ["cache_release"]})'
    shown = graphql(port, f"{{ node: {node} {{ ... on AssetNode {{ {fields} }} }} }}")
    return dict(one.values() for one in shown["node"]["found"]["checks"])


def a_refused_value_and_a_failed_audit_show_as_they_are(page, port, instance, project):
    def launch(job, config, selection=""):
        selector = f'selector: {{{LOCATION}, jobName: "{job}" {selection}}}'
        params = f"{{{selector}, runConfigData: {json.dumps(json.dumps(config))}}}"
        fields = "... on LaunchRunSuccess { run { id } }"
        run = graphql(port, f"mutation {{ launchRun(executionParams: {params}) {{ {fields} }} }}")
        run_id = run["launchRun"]["run"]["id"]
        wait_for(lambda: instance.get_run_by_id(run_id).is_finished)
        return run_id

    page.goto("/assets/split_manifest")
    page.get_by_role("button", name="materialization Materialize").first.click(modifiers=["Shift"])
    expect(page.get_by_role("dialog")).to_contain_text("device: cpu", timeout=120_000)
    expect(page.get_by_text("Upstream data")).to_have_count(0)

    config = {"resources": {"mm_model": {"config": {"teacher_model": "./nowhere"}}}}
    run_id = launch("__ASSET_JOB", config, 'assetSelection: [{path: ["cache_release"]}]')
    page.goto(f"/runs/{run_id}")
    expect(page.get_by_text("Setting teacher_model").first).to_be_visible(timeout=60_000)
    assert {one["status"] for one in check_states(port).values()} == {"SUCCEEDED"}

    flip(file := project.store / file_of(project, "codes").name)
    launch("audit_cache", {})
    flip(file)
    assert check_states(port)["audit"] == {"status": "FAILED"}


@pytest.mark.slow
def test_the_ui_builds_an_empty_store_as_the_command_does_and_its_sensor_rebuilds(project):
    chromium = find_chromium()
    port, store = free_port(), Store(project.store)
    command = [*COMMAND, "ui", "--port", port, *project.options(settle_seconds=0)]
    with serving(command, port) as ui, open_instance(store) as instance:
        with browser_page(chromium, port) as page:
            page.goto("/asset-groups")
            page.get_by_role("button", name="Materialize all").click()
            dialog = page.get_by_role("dialog")
            dialog.get_by_role("button", name="All", exact=True).click()
            dialog.get_by_role("button", name="Launch backfill").click()
            wait_for(instance.get_backfills)
            page.goto("about:blank")
            expected = project.build_by_command(store="by-command")["release"]

            wait_for(lambda: finished_runs(instance) and latest(instance, "dataset_card"))
            assert current_id(store) == expected
            assert unsynced(instance) == {}

            page.goto(f"/assets/tokenized_rows?view=partitions&partition={quote(MAZE)}")
            page.goto(page.locator("a[href*='/samples?']").first.get_attribute("href"))
            expect(page.locator(".entry")).to_have_count(4)
            wait_for(lambda: not instance.get_backfills()[0].status.value.startswith("REQUESTED"))
            every_link_opens(page, instance, project)
            a_refused_value_and_a_failed_audit_show_as_they_are(page, port, instance, project)

        wait_for(lambda: all(run.is_finished for run in instance.get_runs()))
        project.write("New/train-0.parquet", [make_row(0)])
        (project.source / MAZE).unlink()
        sensor = f'sensorSelector: {{{LOCATION}, sensorName: "rebuild_on_change"}}'
        graphql(port, f"mutation {{ startSensor({sensor}) {{ __typename }} }}")
        (run,) = wait_for(lambda: finished_runs(instance, **{"mm_assets/automatic": "true"}))
        assert latest(instance, "cache_release").metadata["made_by_run"].value == run.run_id
        assert current_id(store) != expected
        node = 'assetNodeOrError(assetKey: {path: ["encoded_cache"]})'
        fields = "partitionKeys partitionStats { numMaterialized numPartitions }"
        shown = graphql(port, f"{{ node: {node} {{ ... on AssetNode {{ {fields} }} }} }}")["node"]
        assert MAZE not in shown["partitionKeys"]
        assert shown["partitionStats"] == {"numMaterialized": 3, "numPartitions": 3}

        servers = psutil.Process(ui.pid).children(recursive=True)
        sockets = [each for server in servers for each in listening(server)]
        assert {address.ip for address in sockets} == {HOST}
        ui.send_signal(signal.SIGTERM)
        assert ui.wait(60) == 0
        assert not [server for server in servers if alive(server)]


def listening(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        yield from (c.laddr for c in process.net_connections() if c.status == psutil.CONN_LISTEN)


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_dagster_dev_shows_the_default_stores_runs_and_its_schedules_tick(project):
    for name in ("dagster.yaml", "workspace.yaml"):
        shutil.copy(CHECKOUT / name, project.folder)
    project.store = project.folder / ".mm-assets"
    every_minute = dict.fromkeys(("rebuild_cron", "audit_cron"), "* * * * *")
    built = project.build_by_command(settle_seconds=0, **every_minute)
    project.write(MAZE, [make_row(8)])
    port, store = free_port(), Store(project.store)
    command = [sys.executable, "-m", "dagster", "dev", "--host", HOST, "--port", port]
    with serving(command, port), open_instance(store) as instance:
        runs = graphql(port, "{ runsOrError { ... on Runs { results { id status } } } }")
        assert runs["runsOrError"]["results"] == [{"id": built["run_id"], "status": "SUCCESS"}]

        names = ("rebuild_on_schedule", "audit_on_schedule")
        for name in names:
            schedule = f'scheduleSelector: {{{LOCATION}, scheduleName: "{name}"}}'
            graphql(port, f"mutation {{ startSchedule({schedule}) {{ __typename }} }}")
        wait_for(
            lambda: all(finished_runs(instance, **{"dagster/schedule_name": n}) for n in names)
        )
        assert current_id(store) != built["release"]


@pytest.mark.slow
def test_a_busy_port_a_missing_store_and_a_missing_source_each_get_one_message(project):
    with socket.create_server((HOST, port := free_port())):
        assert "--port" in run_command("ui", "--port", port, status=2).stderr
    assert "no store at" in run_command("ui", "--port", port, status=1).stderr
    assert (
        "does not exist" in run_command("ui", "--port", port, "--source=nowhere", status=1).stderr
    )
    assert not (project.folder / ".mm-assets").exists()
