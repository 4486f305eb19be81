"""Sensors and schedules. Only the one that builds nothing runs by default."""

import time
from collections.abc import Callable
from typing import Any

import dagster as dg

from mm_assets.defs.automation.rebuild import TICK_SECONDS, decide
from mm_assets.defs.history.sync import sync_history, sync_shards
from mm_assets.defs.jobs import audit_cache, build_cache
from mm_assets.errors import MMAssetsError
from mm_assets.io.disk import explained_disk_errors
from mm_assets.settings import Settings
from mm_assets.store.last_build import resume_settings
from mm_assets.store.releases import release_ids
from mm_assets.store.store import Store

_Tick = dg.RunRequest | dg.SkipReason
_INTERVAL_SECONDS = 60


def _tick(evaluate: Callable[[Settings], _Tick]) -> _Tick:
    """Settings are read at each tick. What a user can mend is a reason, not a traceback."""
    try:
        with explained_disk_errors("the store"):
            return evaluate(resume_settings({}).settings)
    except MMAssetsError as error:
        return dg.SkipReason(str(error))


@dg.sensor(
    minimum_interval_seconds=_INTERVAL_SECONDS, default_status=dg.DefaultSensorStatus.RUNNING
)
def sync_shard_keys(context: dg.SensorEvaluationContext) -> _Tick:
    """Lists the source, and reports what the store has and history lacks. Starts no run."""

    def evaluate(settings: Settings) -> _Tick:
        deadline = time.monotonic() + TICK_SECONDS
        problem = sync_shards(context.instance, settings)
        store = Store(settings.store)
        context.update_cursor(sync_history(context.instance, store, context.cursor, deadline))
        return dg.SkipReason(problem or "The partitions are the source's shards.")

    return _tick(evaluate)


@dg.sensor(job=build_cache, minimum_interval_seconds=_INTERVAL_SECONDS)
def rebuild_on_change(context: dg.SensorEvaluationContext) -> _Tick:
    """Builds what is stale once a shard, the model or a setting has changed and is still."""
    return _tick(lambda settings: decide(context.instance, settings))


def _audit(instance: dg.DagsterInstance, settings: Settings) -> _Tick:
    store = Store.existing(settings.store)
    # A store whose `current` is lost has releases, and is just what an audit is for.
    return dg.RunRequest() if release_ids(store) else dg.SkipReason("There is no release to audit.")


def schedules() -> list[dg.ScheduleDefinition]:
    """Their times are those of the settings when the code location loads, which must not fail."""
    try:
        settings = resume_settings({}).settings
    except (MMAssetsError, OSError):
        settings = Settings()
    return [
        _schedule("rebuild_on_schedule", build_cache, "rebuild_cron", settings, decide),
        _schedule("audit_on_schedule", audit_cache, "audit_cron", settings, _audit),
    ]


def _schedule(
    name: str,
    job: Any,
    setting: str,
    settings: Settings,
    evaluate: Callable[[dg.DagsterInstance, Settings], _Tick],
) -> dg.ScheduleDefinition:
    def define(cron: str, description: str, tick: Callable[..., _Tick]) -> dg.ScheduleDefinition:
        return dg.ScheduleDefinition(
            name=name,
            job=job,
            cron_schedule=cron,
            execution_timezone=settings.timezone,
            description=description,
            execution_fn=tick,
        )

    try:
        return define(
            getattr(settings, setting),
            f"Ticks at `{setting}` in `timezone`. Reload the code location after changing them.",
            lambda context: _tick(lambda now: evaluate(context.instance, now)),
        )
    except dg.DagsterInvalidDefinitionError:
        problem = f"Setting {setting} is not a cron line. Mend it, and reload the code location."
        return define(getattr(Settings(), setting), problem, lambda context: dg.SkipReason(problem))


SENSORS = [sync_shard_keys, rebuild_on_change]
