"""Tells Dagster how a build ended, whether it ran in a Dagster run or outside."""

import signal
import time
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress

import dagster as dg
from dagster._core.events import AssetMaterializationPlannedData

from mm_assets.defs.checks import CHECKS, last_evaluations, run_checks, run_lacking_checks
from mm_assets.defs.history.connections import open_event_log
from mm_assets.defs.history.events import Event, History, Place
from mm_assets.defs.history.facts import build_facts, release_facts
from mm_assets.defs.history.instance import namespace_of, open_instance
from mm_assets.defs.history.sync import UNFINISHED
from mm_assets.defs.partitions import sync_keys
from mm_assets.defs.resources import require_crons
from mm_assets.errors import MMAssetsError, StoreError
from mm_assets.graph import needed_for
from mm_assets.pipeline.build import Build
from mm_assets.pipeline.steps.order import STAGES
from mm_assets.settings.advice import IN_DAGSTER
from mm_assets.store.releases import readable_current
from mm_assets.store.store import Store

# Without it the job's own page in the UI lists none of these runs.
_LOCATION = {".dagster/repository": "__repository__@mm_assets"}
_STORE_TAG = "mm_assets/command_line_store"
_QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
_SECONDS_AFTER_CTRL_C = 3.0


def outcome_events(
    context: dg.OpExecutionContext,
    history: History,
    build: Build,
    steps: Sequence[str],
    error: BaseException | None,
    checks: Collection[str] = (),
) -> Iterator[Event]:
    """All that a build made, then its checks and these `checks`. An `error` fails the run."""
    instance, namespace, store = history.instance, history.namespace, build.inputs.store
    if error is None:
        yield from history.events(build_facts(build))
        shown = {*steps, *(asset for asset, _ in history.reported)}
        names = {*checks, *(name for name, asset in CHECKS.items() if asset in shown)}
        built_by = build.run_id if build.release else None
        yield from run_checks(instance, namespace, build.inputs.settings, names, built_by)
        return
    is_unharmed = isinstance(error, MMAssetsError) and readable_current(store) is not None
    has_unmade = bool(build.failures) or not is_unharmed
    unmade = dict.fromkeys(_unmade(build, steps) if has_unmade else ())
    if has_unmade:
        yield from history.events(build_facts(build))
    if is_unharmed:
        # In a backfill, earlier runs have reported most of this build's work.
        history.abandoned |= {(f.asset, f.partition, f.version) for f in build_facts(build)}
        yield from restoring_events(history, store, unmade)
    else:
        yield from last_evaluations(instance, namespace, steps)
    # Dagster calls failed what a failed run meant to make, and has no other way to say so.
    for asset, key in unmade:
        planned = AssetMaterializationPlannedData(namespace.key(asset), key)
        event = dg.DagsterEvent.build_asset_materialization_planned_event(
            context.job_name, context.op.name, planned
        )
        instance.report_dagster_event(event, context.run.run_id)
    # Dagster keeps the message, which may name a purged row's picture.
    message = store.purged.without_names(str(error) or type(error).__name__)
    raise dg.Failure(IN_DAGSTER.reword(message, store.location), allow_retries=False) from None


def restoring_events(
    history: History, store: Store, failed: Collection[Place] = ()
) -> Iterator[Event]:
    """For a run that fails with the current release unharmed, which history then shows again.

    Otherwise all that the run meant to make would look failed, and its checks too.
    """
    if current := readable_current(store):
        history.again |= history.reported
        facts = (
            f for f in release_facts(store, current[1]) if (f.asset, f.partition) not in failed
        )
        yield from history.events(facts, current[1].run_info.finished_at)
    yield from last_evaluations(history.instance, history.namespace, CHECKS.values())
    yield from run_lacking_checks(history.instance, history.namespace, store)


def _unmade(build: Build, steps: Sequence[str]) -> Iterator[Place]:
    for key in build.failures:
        made = build.partitions[key].receipts
        yield from ((name, key) for name in steps if name in STAGES and name not in made)
    if "cache_release" in steps:
        yield "cache_release", None


@contextmanager
def recording(build: Build, targets: Sequence[str]) -> Iterator[None]:
    """Around a build outside Dagster. It becomes a run, unless it had nothing to do."""
    store, steps = build.inputs.store, needed_for(targets)
    require_crons(build.inputs.settings)
    # Opened first, so that a history that is out of order does not show only after hours.
    with open_instance(store, build.progress.say) as instance:
        history = History(instance, namespace_of(instance, store))
        # These runs live only while they hold the lock, which this build has.
        dead = dg.RunsFilter(statuses=UNFINISHED, tags={_STORE_TAG: store.location})
        for run in instance.get_runs(dead):
            instance.report_run_failed(run, "Its process was killed.")
        sync_keys(instance, history.namespace, build.inputs)
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            with suppress(Exception):  # The build's own error is the one to tell.
                _record_run(history, build, steps, error)
            raise
        if build.worked:
            _record_run(history, build, steps, None)
        else:
            history.report(build_facts(build))
            for event in run_lacking_checks(instance, history.namespace, store):
                instance.report_runless_asset_event(event)


def _record_run(
    history: History, build: Build, steps: Sequence[str], error: BaseException | None
) -> None:
    history.again |= {*build.built, ("split_manifest", None), ("cache_release", None)}
    started, hurried = time.monotonic(), isinstance(error, KeyboardInterrupt)

    @dg.op(name="record_build", out={})
    def record(context: dg.OpExecutionContext) -> Iterator[Event]:
        for event in outcome_events(context, history, build, steps, error):
            if hurried and time.monotonic() - started > _SECONDS_AFTER_CTRL_C:
                raise dg.Failure("Interrupted. The next build reports the rest of its work.")
            yield event

    job = dg.GraphDefinition(history.namespace.name("build_cache"), node_defs=[record]).to_job()
    tags = {**_LOCATION, _STORE_TAG: build.inputs.store.location}
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        with open_event_log(instance := history.instance), warnings.catch_warnings():
            # Under a notebook's event loop, Dagster skips the clean-up of its own, which is unused.
            warnings.filterwarnings("ignore", "coroutine 'BaseEventLoop.shutdown_asyncgens'")
            result = job.execute_in_process(_QUIET, instance, run_id=build.run_id, tags=tags)
    except dg.DagsterExecutionInterruptedError:
        raise KeyboardInterrupt from None
    finally:
        # Dagster leaves it as a second Ctrl-C, and a trainer may have meant to save on it.
        if on_sigterm is not None and signal.getsignal(signal.SIGTERM) != on_sigterm:
            signal.signal(signal.SIGTERM, on_sigterm)
    failed = [check for check in result.get_asset_check_evaluations() if not check.passed]
    for check in failed:
        build.progress.say(f"Check {check.check_name}: {check.metadata['summary'].value}")
    if any(check.severity == dg.AssetCheckSeverity.ERROR for check in failed):
        raise StoreError('The release failed a check. Run "mm-assets audit" before training on it.')
