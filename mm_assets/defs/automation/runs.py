"""What Dagster's list of runs says about a store."""

from datetime import UTC, datetime, timedelta

import dagster as dg

from mm_assets.defs.namespace import Namespace
from mm_assets.graph import STEPS

BACKFILL_TAG = "dagster/backfill"
AUTOMATIC_TAG = "mm_assets/automatic"
COMMAND_LINE_TAG = "mm_assets/command_line_store"

_Status = dg.DagsterRunStatus
_UNFINISHED = [_Status.NOT_STARTED, _Status.STARTING, _Status.STARTED, _Status.CANCELING]
# A run that has not taken the store's lock by then was killed, and Dagster may never notice.
_START_UP = timedelta(minutes=10)


def close_dead_runs(instance: dg.DagsterInstance, store: str) -> None:
    """The command line's runs live only while they hold the lock, which the caller must hold."""
    for run in instance.get_runs(
        dg.RunsFilter(statuses=_UNFINISHED, tags={COMMAND_LINE_TAG: store})
    ):
        instance.report_run_failed(run, "Its process was killed.")


def waiting_run(instance: dg.DagsterInstance, namespace: Namespace) -> str | None:
    """The id of a run of these assets that is about to take the store's lock."""
    ours = set(map(namespace.key, STEPS))
    recently = datetime.now(UTC) - _START_UP
    for record in instance.get_run_records(dg.RunsFilter(statuses=[_Status.QUEUED, *_UNFINISHED])):
        run = record.dagster_run
        builds = run.job_name == namespace.name("build_cache") or ours & (
            run.asset_selection or set()
        )
        alive = run.status == _Status.QUEUED or record.update_timestamp > recently
        if builds and alive and COMMAND_LINE_TAG not in run.tags:
            return run.run_id
    return None
