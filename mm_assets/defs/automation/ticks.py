"""Sensors and schedules. Only the one that builds nothing runs by default."""

import time
from collections.abc import Callable
from typing import Any

import dagster as dg

from mm_assets.defs.automation.rebuild import TICK_SECONDS, decide
from mm_assets.defs.checks import lacking_checks
from mm_assets.defs.history.events import History
from mm_assets.defs.history.sync import busy, sync_history, sync_shards
from mm_assets.defs.namespace import Namespace
from mm_assets.defs.resources import as_failure, require_crons
from mm_assets.errors import SettingsError
from mm_assets.settings import Settings
from mm_assets.settings.advice import IN_DAGSTER
from mm_assets.store.releases import release_ids
from mm_assets.store.store import Store

_Tick = dg.RunRequest | dg.SkipReason
_Evaluate = Callable[[dg.DagsterInstance, Namespace, Settings], _Tick]
_INTERVAL_SECONDS = 60


def _tick(instance: dg.DagsterInstance, namespace: Namespace, evaluate: _Evaluate) -> _Tick:
    """Settings are read at each tick. One that cannot do its work fails, with the cause."""
    with as_failure(namespace):
        require_crons(settings := namespace.resolve().settings)
        return evaluate(instance, namespace, settings)


def sensors(namespace: Namespace, build_job: Any, check_job: Any) -> list[dg.SensorDefinition]:
    @dg.sensor(
        name=namespace.name("sync_shard_keys"),
        job=check_job,
        minimum_interval_seconds=_INTERVAL_SECONDS,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def sync_shard_keys(context: dg.SensorEvaluationContext) -> _Tick:
        """Lists the source, and reports what the store has and history lacks. Builds nothing."""
        instance, deadline = context.instance, time.monotonic() + TICK_SECONDS
        with as_failure(namespace):
            settings = namespace.resolve({}).settings
            problem, store = sync_shards(instance, namespace, settings), Store(settings.store)
            context.update_cursor(
                sync_history(instance, namespace, store, context.cursor, deadline)
            )
            # In a run, since they can take longer than a tick may. One attempt is enough.
            if lacking_checks(instance, namespace, store) and not busy(instance, namespace, store):
                return dg.RunRequest(run_key=str(History(instance, namespace).newest_event()))
        reason = problem or "The partitions are the source's shards."
        return dg.SkipReason(IN_DAGSTER.reword(reason, store.location))

    @dg.sensor(
        name=namespace.name("rebuild_on_change"),
        job=build_job,
        minimum_interval_seconds=_INTERVAL_SECONDS,
    )
    def rebuild_on_change(context: dg.SensorEvaluationContext) -> _Tick:
        """Builds what is stale once a shard, the model or a setting has changed and is still."""
        return _tick(context.instance, namespace, decide)

    return [sync_shard_keys, rebuild_on_change]


def schedules(
    namespace: Namespace, loaded: Settings, build_job: Any, audit_job: Any
) -> list[dg.ScheduleDefinition]:
    """Their times are those of the settings when the code location loads, which must not fail."""
    try:
        require_crons(loaded)
    except SettingsError:  # Each tick says what is wrong.
        loaded = Settings()

    def schedule(name: str, job: Any, setting: str, evaluate: _Evaluate) -> dg.ScheduleDefinition:
        return dg.ScheduleDefinition(
            name=namespace.name(name),
            job=job,
            cron_schedule=getattr(loaded, setting),
            execution_timezone=loaded.timezone,
            description=f"Ticks at `{setting}` in `timezone`, as they were when this was loaded.",
            execution_fn=lambda context: _tick(context.instance, namespace, evaluate),
        )

    return [
        schedule("rebuild_on_schedule", build_job, "rebuild_cron", decide),
        schedule("audit_on_schedule", audit_job, "audit_cron", _audit),
    ]


def _audit(instance: dg.DagsterInstance, namespace: Namespace, settings: Settings) -> _Tick:
    store = Store(settings.store)
    # A store whose `current` is lost has releases, and is just what an audit is for.
    if release_ids(store):
        return dg.RunRequest()
    if namespace.shown(instance, "cache_release"):
        Store.existing(settings.store)
    return dg.SkipReason("There is no release to audit.")
