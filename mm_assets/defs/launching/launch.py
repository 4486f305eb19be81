"""Runs the build job in this process, for the command line."""

import dagster as dg

from mm_assets.defs.automation.runs import COMMAND_LINE_TAG, close_dead_runs
from mm_assets.defs.automation.selection import Launch, launch_for
from mm_assets.defs.history.events import report
from mm_assets.defs.history.facts import plan_facts
from mm_assets.defs.launching.instance import open_instance
from mm_assets.defs.partitions import sync_keys
from mm_assets.errors import MMAssetsError, StoreError
from mm_assets.pipeline.build import Build
from mm_assets.pipeline.planning.plan import Plan
from mm_assets.settings.resolution import Resolved

# Without it the job's own page in the UI lists none of these runs.
_LOCATION = {".dagster/repository": "__repository__@mm_assets"}


def run_build(build: Build, plan: Plan, until: str | None) -> bool:
    """Whether there was anything to run."""
    inputs = build.inputs
    with open_instance(inputs.store) as instance:
        close_dead_runs(instance, inputs.store.location)
        sync_keys(instance, inputs)
        if not plan.stale and (plan.release or until):
            report(instance, plan_facts(inputs, plan))
            return False
        stale = set(plan.stale)
        # The run tells of the stale shards itself.
        report(instance, (f for f in plan_facts(inputs, plan) if f.partition not in stale))
        result = _execute(instance, build, launch_for(instance, stale, inputs.settings, until))
    failed = [check for check in result.get_asset_check_evaluations() if not check.passed]
    for check in failed:
        build.progress.say(f"Check {check.check_name}: {check.description}")
    if any(check.severity == dg.AssetCheckSeverity.ERROR for check in failed):
        raise StoreError('The release failed a check. Run "mm-assets audit" before training on it.')
    return True


def _execute(
    instance: dg.DagsterInstance, build: Build, launch: Launch
) -> dg.ExecuteInProcessResult:
    # Imported late, since a build with nothing to do needs no definitions.
    from mm_assets.defs.assets import ASSETS
    from mm_assets.defs.checks import CHECKS
    from mm_assets.defs.jobs import build_cache
    from mm_assets.defs.resources import BUILD, SETTINGS

    given = {BUILD: build, SETTINGS: Resolved(build.inputs.settings, {}, None)}
    definitions = dg.Definitions(
        assets=ASSETS,
        asset_checks=CHECKS,
        jobs=[build_cache],
        resources={key: dg.ResourceDefinition.hardcoded_resource(v) for key, v in given.items()},
    )
    try:
        return definitions.resolve_job_def(build_cache.name).execute_in_process(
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
