"""Brings an instance up to date with a store, without reading a shard or opening a model."""

import math
from datetime import UTC, datetime, timedelta

import dagster as dg

from mm_assets.defs.checks import CHECKS, as_verdict, evaluation
from mm_assets.defs.history.events import History
from mm_assets.defs.history.facts import (
    EXCLUSIONS,
    exclusions_fact,
    release_facts,
    withdrawal_facts,
)
from mm_assets.defs.history.instance import claim
from mm_assets.defs.namespace import Namespace
from mm_assets.defs.partitions import add_keys, sync_keys
from mm_assets.errors import SettingsError, SourceError
from mm_assets.graph import STEPS
from mm_assets.lineage.audit.verdicts import last_verdict
from mm_assets.lineage.checks import Offender, Verdict
from mm_assets.pipeline.inputs import Inputs
from mm_assets.settings import Settings
from mm_assets.store.excluded import read_exclusions
from mm_assets.store.releases import readable_current
from mm_assets.store.rollbacks import read_hold
from mm_assets.store.store import Store
from mm_assets.store.withdrawals import read_withdrawals

_Status = dg.DagsterRunStatus
UNFINISHED = [_Status.NOT_STARTED, _Status.STARTING, _Status.STARTED, _Status.CANCELING]
# A run that has not taken the store's lock by then was killed, and Dagster may never notice.
_START_UP = timedelta(minutes=10)


def busy(instance: dg.DagsterInstance, namespace: Namespace, store: Store) -> str | None:
    """Says who holds the store's lock, or which run is about to take it."""
    if holder := store.files.lock_holder():
        return f"The store is held by {holder}."
    ours, recently = set(map(namespace.key, STEPS)), datetime.now(UTC) - _START_UP
    for record in instance.get_run_records(dg.RunsFilter(statuses=[_Status.QUEUED, *UNFINISHED])):
        run = record.dagster_run
        selected = ours.intersection(run.asset_selection or ())
        alive = run.status == _Status.QUEUED or record.update_timestamp > recently
        if alive and (selected or run.job_name == namespace.name("build_cache")):
            return f"Run {run.run_id} is already queued or starting."
    return None


def sync_shards(
    instance: dg.DagsterInstance, namespace: Namespace, settings: Settings
) -> str | None:
    """Returns why the source cannot be listed, if so. The keys are then the current release's."""
    store = Store(settings.store)
    claim(instance, namespace, store)
    # A run names its shards by a first and a last key, and fails if one of them goes.
    idle = not busy(instance, namespace, store)
    try:
        sync_keys(instance, namespace, Inputs(settings, fetch=False), remove=idle)
    except (SettingsError, SourceError) as error:
        if current := readable_current(store):
            add_keys(instance, namespace, current[1].partition_receipts)
        return str(error)
    return None


def sync_history(
    instance: dg.DagsterInstance,
    namespace: Namespace,
    store: Store,
    cursor: str | None,
    deadline: float = math.inf,
) -> str | None:
    """Reports the current release and its last audit, less what `cursor` says has been.

    Returns the next cursor.
    """
    current, history = readable_current(store), History(instance, namespace)
    if not (current or namespace.shown(instance, EXCLUSIONS)) or store.files.lock_holder():
        return cursor
    exclusions = exclusions_fact(read_exclusions(store))
    if current is None:  # A purge may have left no sample to publish.
        history.report([exclusions])
        shown = namespace.shown(instance, "cache_release").get("release")
        if shown and read_withdrawals(store, shown):
            _report_withdrawn(history, store, shown)
        return cursor
    provenance, hold, audit = current[1], read_hold(store), last_verdict(store)
    published_at = provenance.run_info.finished_at
    since = max(published_at, hold.when) if hold else published_at

    def state() -> str:
        # A run that repeats an event makes what follows look unsynced, until that is repeated too.
        known = f"{provenance.release} {since} {audit and audit.when} {exclusions.version}"
        return f"{known} {history.newest_event()}"

    if cursor == state() or not history.report(release_facts(store, provenance), since, deadline):
        return cursor
    if audit and audit.release == provenance.release and audit.when > published_at:
        # A build that repairs a file publishes nothing new, and records a check of its own.
        records = instance.fetch_materializations(namespace.key("cache_release"), 1).records
        built_since = any(one.run_id and one.timestamp > audit.when.timestamp() for one in records)
        if not built_since and str(audit.when) not in (cursor or ""):
            result = evaluation(instance, namespace, store, "audit", as_verdict(audit))
            instance.report_runless_asset_event(result)
    return state()


def _report_withdrawn(history: History, store: Store, release: str) -> None:
    """With its checks, whose last results Dagster would go on showing."""
    instance, namespace = history.instance, history.namespace
    history.report(withdrawal_facts(store, release))
    gone = Verdict("There is no release to check.", [Offender(release, "withdrawn")], warning=True)
    for name in (name for name, asset in CHECKS.items() if asset == "cache_release"):
        instance.report_runless_asset_event(evaluation(instance, namespace, store, name, gone))
