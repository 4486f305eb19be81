"""Brings an instance up to date with a store, without reading a shard or opening a model."""

import math
from functools import partial

import dagster as dg

from mm_assets.defs.automation.runs import waiting_run
from mm_assets.defs.history.evaluations import as_verdict, evaluation
from mm_assets.defs.history.events import History
from mm_assets.defs.history.facts import release_facts
from mm_assets.defs.history.ownership import claim
from mm_assets.defs.namespace import Namespace
from mm_assets.defs.partitions import add_keys, sync_keys
from mm_assets.errors import SettingsError, SourceError
from mm_assets.lineage.audit.verdicts import last_verdict
from mm_assets.pipeline.inputs import Inputs
from mm_assets.settings import Settings
from mm_assets.store.releases import readable_current
from mm_assets.store.rollbacks import read_hold
from mm_assets.store.store import Store


def sync_shards(
    instance: dg.DagsterInstance, namespace: Namespace, settings: Settings
) -> str | None:
    """Returns why the source cannot be listed, if so. The keys are then the current release's."""
    store = Store(settings.store)
    claim(instance, namespace, store)
    # A run names its shards by a first and a last key, and fails if one of them goes.
    idle = not (store.files.lock_holder() or waiting_run(instance, namespace))
    try:
        sync_keys(instance, namespace, Inputs(settings, fetch=False), remove=idle)
    except (SettingsError, SourceError) as error:
        if current := readable_current(store):
            add_keys(instance, namespace, current[1].shard_receipts)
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
    current = readable_current(store)
    if current is None or store.files.lock_holder():
        return cursor
    provenance, hold, audit = current[1], read_hold(store), last_verdict(store)
    published_at = provenance.run_info.finished_at
    since = max(published_at, hold.when) if hold else published_at
    history = History(instance, namespace)

    def state() -> str:
        # A run that repeats an event makes what follows look unsynced, until that is repeated too.
        return f"{provenance.release} {since} {audit and audit.when} {history.newest_event()}"

    if cursor == state() or not history.report(release_facts(store, provenance), since, deadline):
        return cursor
    if audit and audit.release == provenance.release and audit.when > published_at:
        # A build that repairs a file publishes nothing new, and records a check of its own.
        records = instance.fetch_materializations(namespace.key("cache_release"), 1).records
        built_since = any(one.run_id and one.timestamp > audit.when.timestamp() for one in records)
        if not built_since and str(audit.when) not in (cursor or ""):
            verdict = partial(as_verdict, audit)
            instance.report_runless_asset_event(evaluation(instance, namespace, "audit", verdict))
    return state()
