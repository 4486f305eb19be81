"""Runs the build job in this process, for the command line."""

import dagster as dg

from mm_assets.defs.assets import ASSETS
from mm_assets.defs.history import report_chains
from mm_assets.defs.instance import open_instance
from mm_assets.defs.jobs import build_cache, launch_for
from mm_assets.defs.partitions import sync_keys
from mm_assets.defs.resources import BUILD
from mm_assets.errors import MMAssetsError
from mm_assets.stages.build import Build
from mm_assets.stages.plan import Plan

_STORE_TAG = "mm_assets/command_line_store"


def run_build(build: Build, plan: Plan, until: str | None) -> bool:
    """Whether there was anything to run."""
    inputs = build.inputs
    with open_instance(inputs.store) as instance:
        _close_dead_runs(instance, inputs.store.location)
        sync_keys(instance, inputs)
        report_chains(instance, plan.chains)
        launch = launch_for(instance, plan, inputs.settings, until)
        if launch is None:
            return False
        resources = {BUILD: dg.ResourceDefinition.hardcoded_resource(build)}
        definitions = dg.Definitions(assets=ASSETS, jobs=[build_cache], resources=resources)
        try:
            definitions.resolve_job_def(build_cache.name).execute_in_process(
                run_config={"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}},
                instance=instance,
                asset_selection=launch.assets,
                run_id=build.run_id,
                tags={**launch.tags, _STORE_TAG: inputs.store.location},
            )
        except dg.DagsterExecutionInterruptedError:
            raise KeyboardInterrupt from None
        except dg.Failure as failure:
            if isinstance(failure.__cause__, MMAssetsError):
                raise failure.__cause__ from None
            raise
    return True


def _close_dead_runs(instance: dg.DagsterInstance, store: str) -> None:
    """Such a run lives only while it holds the store's lock, and this build holds that now."""
    status = dg.DagsterRunStatus
    unfinished = [status.NOT_STARTED, status.STARTING, status.STARTED, status.CANCELING]
    for run in instance.get_runs(dg.RunsFilter(statuses=unfinished, tags={_STORE_TAG: store})):
        instance.report_run_failed(run, "Its process was killed.")
