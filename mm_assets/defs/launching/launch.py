"""Runs the build job in this process, for the command line."""

import dagster as dg

from mm_assets.defs.automation.runs import COMMAND_LINE_TAG, close_dead_runs
from mm_assets.defs.automation.selection import Launch, launch_for
from mm_assets.defs.history.events import report, report_switched_off
from mm_assets.defs.history.facts import plan_facts
from mm_assets.defs.history.ownership import site_of
from mm_assets.defs.launching.instance import open_instance
from mm_assets.defs.partitions import sync_keys
from mm_assets.defs.site import Site
from mm_assets.errors import MMAssetsError, StoreError
from mm_assets.pipeline.build import Build
from mm_assets.pipeline.planning.plan import Plan
from mm_assets.wording import counted

# Without it the job's own page in the UI lists none of these runs.
_LOCATION = {".dagster/repository": "__repository__@mm_assets"}


def run_build(build: Build, plan: Plan, until: str | None) -> bool:
    """Whether there was anything to run."""
    inputs = build.inputs
    with open_instance(inputs.store, build.progress.say) as instance:
        site = site_of(instance, inputs.store)
        close_dead_runs(instance, inputs.store.location)
        sync_keys(instance, site, inputs)
        report_switched_off(instance, site, inputs.settings)
        if not plan.stale and (plan.release or until):
            report(instance, site, plan_facts(inputs, plan))
            return False
        stale = set(plan.stale)
        # The run tells of the stale shards itself.
        report(instance, site, (f for f in plan_facts(inputs, plan) if f.partition not in stale))
        build.progress.say(f"Starting a Dagster run for {counted(len(stale), 'stale partition')}.")
        result = _execute(
            instance, site, build, launch_for(instance, site, stale, inputs.settings, until)
        )
    failed = [check for check in result.get_asset_check_evaluations() if not check.passed]
    for check in failed:
        build.progress.say(f"Check {check.check_name}: {check.metadata['summary'].value}")
    if any(check.severity == dg.AssetCheckSeverity.ERROR for check in failed):
        raise StoreError('The release failed a check. Run "mm-assets audit" before training on it.')
    return True


def _execute(
    instance: dg.DagsterInstance, site: Site, build: Build, launch: Launch
) -> dg.ExecuteInProcessResult:
    # Imported late, since a build with nothing to do needs no definitions.
    from mm_assets.defs.assets import assets
    from mm_assets.defs.checks import asset_checks
    from mm_assets.defs.handover import ReleaseHandover
    from mm_assets.defs.jobs import build_job
    from mm_assets.defs.resources import BUILD, RELEASE, SETTINGS, RunTurn

    given = {BUILD: RunTurn(build), SETTINGS: build.inputs, RELEASE: ReleaseHandover(site)}
    definitions = dg.Definitions(
        assets=assets(site),
        asset_checks=asset_checks(site),
        jobs=[job := build_job(site)],
        resources={site.name(key): value for key, value in given.items()},
    )
    try:
        return definitions.resolve_job_def(job.name).execute_in_process(
            run_config={"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}},
            instance=instance,
            asset_selection=launch.assets,
            run_id=build.run_id,
            tags={**launch.tags, **_LOCATION, COMMAND_LINE_TAG: build.inputs.store.location},
        )
    except dg.DagsterExecutionInterruptedError:
        raise KeyboardInterrupt from None
    except dg.Failure as failure:
        if isinstance(failure.__context__, MMAssetsError):
            raise failure.__context__ from None
        raise
