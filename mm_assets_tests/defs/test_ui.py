"""Against a real webserver and daemon. A server is slow to start, so each test asks much of one."""

import contextlib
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

from mm_assets.defs.launching.instance import open_instance
from mm_assets.store.releases import current_id
from mm_assets.store.store import Store
from mm_assets_tests.kit.browser import find_chromium, launched
from mm_assets_tests.kit.corpus import make_row
from mm_assets_tests.kit.orchestration import latest, unsynced
from mm_assets_tests.kit.project import COMMAND, MAZE, run_command
from mm_assets_tests.kit.servers import HOST, free_port, graphql, serving, wait_for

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

            wait_for(lambda: finished_runs(instance) and latest(instance, "cache_release"))
            assert current_id(store) == expected
            assert unsynced(instance) == {}

            page.goto(f"/assets/tokenized_rows?view=partitions&partition={quote(MAZE)}")
            page.get_by_text("Show Markdown").click()
            thumbnail = page.get_by_role("dialog").get_by_alt_text("picture 1")
            expect(thumbnail).to_have_js_property("naturalWidth", 64, timeout=60_000)

        wait_for(lambda: all(run.is_finished for run in instance.get_runs()))
        project.write("New/train-0.parquet", [make_row(0)])
        (project.source / MAZE).unlink()
        sensor = f'sensorSelector: {{{LOCATION}, sensorName: "rebuild_on_change"}}'
        graphql(port, f"mutation {{ startSensor({sensor}) {{ __typename }} }}")
        (run,) = wait_for(lambda: finished_runs(instance, **{"mm_assets/automatic": "true"}))
        assert run.tags["dagster/asset_partition_range_start"] == "New/train-0.parquet"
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


def test_a_busy_port_a_missing_store_and_a_missing_source_each_get_one_message(project):
    with socket.create_server((HOST, 0)) as taken:
        port = taken.getsockname()[1]
        assert "--port" in run_command("ui", "--port", port, status=2).stderr
    assert "no store at" in run_command("ui", "--port", port, status=1).stderr
    assert (
        "does not exist" in run_command("ui", "--port", port, "--source=nowhere", status=1).stderr
    )
    assert not (project.folder / ".mm-assets").exists()
