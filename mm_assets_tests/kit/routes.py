"""The UI's two ways to build, through the UI's own GraphQL and the backfill daemon's own rounds.

All of it runs in the test's process, on an instance on disk.
"""

import logging
from contextlib import contextmanager

import dagster as dg
from dagster._core.remote_origin import InProcessCodeLocationOrigin
from dagster._core.types.loadable_target_origin import LoadableTargetOrigin
from dagster._core.workspace.context import WorkspaceProcessContext
from dagster._core.workspace.load_target import WorkspaceLoadTarget
from dagster._daemon.backfill import execute_backfill_iteration
from dagster_graphql.test.utils import execute_dagster_graphql

from mm_assets.definitions import defs
from mm_assets.graph import STEPS
from mm_assets_tests.kit.orchestration import DEFAULT, QUIET, launchpad

_AT_ONCE = {
    "run_coordinator": {
        "module": "dagster._core.run_coordinator",
        "class": "DefaultRunCoordinator",
    },
    "run_launcher": {
        "module": "dagster._core.launcher.sync_in_memory_run_launcher",
        "class": "SyncInMemoryRunLauncher",
    },
    "compute_logs": {
        "module": "dagster._core.storage.noop_compute_log_manager",
        "class": "NoOpComputeLogManager",
    },
    "telemetry": {"enabled": False},
}
_BACKFILL = """mutation($p: LaunchBackfillParams!) {
    done: launchPartitionBackfill(backfillParams: $p) { __typename } }"""
_RUN = "mutation($p: ExecutionParams!) { done: launchRun(executionParams: $p) { __typename } }"
_CHECKS = """{ assetNodes { assetChecksOrError { ... on AssetChecks { checks {
    name executionForLatestMaterialization { status evaluation { description } } } } } } }"""


class _Location(WorkspaceLoadTarget):
    def create_origins(self):
        target = LoadableTargetOrigin(module_name="mm_assets.definitions", attribute="defs")
        return [InProcessCodeLocationOrigin(target, location_name="mm_assets")]


@contextmanager
def open_ui(folder):
    folder.mkdir()
    with (
        dg.DagsterInstance.local_temp(str(folder), _AT_ONCE) as instance,
        WorkspaceProcessContext(instance, _Location()) as workspace,
    ):
        yield UI(instance, workspace)


class UI:
    """`backfill` and `materialize` take launchpad values, and return the failed runs' messages."""

    def __init__(self, instance, workspace):
        self.instance, self._workspace = instance, workspace

    def backfill(self, **settings):
        with self._failures() as messages:
            keys = self.instance.get_dynamic_partitions(DEFAULT.partitions)
            chosen = {"assetSelection": [{"path": [n]} for n in STEPS], "partitionNames": keys}
            self._launch(_BACKFILL, chosen, settings, "LaunchBackfillSuccess")
            while self.instance.get_backfills()[0].status.value in ("REQUESTED", "FAILING"):
                faults = execute_backfill_iteration(self._workspace, logging.getLogger("backfill"))
                assert not any(list(faults))
        return messages

    def materialize(self, **settings):
        selector = {
            "repositoryLocationName": "mm_assets",
            "repositoryName": "__repository__",
            "jobName": "__ASSET_JOB",
            "assetSelection": [{"path": ["cache_release"]}],
        }
        with self._failures() as messages:
            self._launch(_RUN, {"selector": selector}, settings, "LaunchRunSuccess")
        return messages

    def tick(self):
        """Of the sensor that is on by default. Returns how many runs it started."""
        context = dg.build_sensor_context(self.instance, repository_def=defs.get_repository_def())
        requests = defs.resolve_sensor_def("sync_shard_keys").evaluate_tick(context).run_requests
        for _ in requests:
            defs.resolve_job_def("check_release").execute_in_process(QUIET, self.instance)
        return len(requests)

    def checks(self):
        """Each one's status and description, as its asset's page shows them."""
        nodes = self._ask(_CHECKS)["assetNodes"]
        found = (one.values() for node in nodes for one in node["assetChecksOrError"]["checks"])
        return {
            name: last and (last["status"], (last["evaluation"] or {}).get("description"))
            for name, last in found
        }

    def _ask(self, query, variables=None):
        answer = execute_dagster_graphql(self._workspace.create_request_context(), query, variables)
        assert not answer.errors
        return answer.data

    def _launch(self, mutation, what, settings, success):
        config = launchpad(**settings) if settings else QUIET
        answer = self._ask(mutation, {"p": {**what, "runConfigData": config}})
        assert answer["done"]["__typename"] == success

    @contextmanager
    def _failures(self):
        before, messages = set(self.instance.get_run_ids()), []
        yield messages
        for run_id in set(self.instance.get_run_ids()) - before:
            for entry in self.instance.all_logs(run_id, dg.DagsterEventType.STEP_FAILURE):
                failure = entry.dagster_event.event_specific_data
                assert failure.user_failure_data, failure.error.to_string()
                messages.append(failure.user_failure_data.description)
