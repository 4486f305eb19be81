"""Brings an instance up to date with a store, without reading a shard or opening a model."""

import math

import dagster as dg

from mm_assets.defs.automation.runs import waiting_run
from mm_assets.defs.history.audits import as_verdict, evaluation
from mm_assets.defs.history.events import report, report_switched_off
from mm_assets.defs.history.facts import recorded_facts
from mm_assets.defs.history.ownership import claim
from mm_assets.defs.partitions import add_keys, sync_keys
from mm_assets.defs.site import Site
from mm_assets.errors import SettingsError, SourceError
from mm_assets.lineage.audit.verdicts import last_verdict
from mm_assets.pipeline.inputs import Inputs
from mm_assets.settings import Settings
from mm_assets.store.releases import readable_current
from mm_assets.store.rollbacks import read_hold
from mm_assets.store.store import Store


def sync_shards(instance: dg.DagsterInstance, site: Site, settings: Settings) -> str | None:
    """Returns why the source cannot be listed, if so. The keys are then the current release's."""
    store = Store(settings.store)
    claim(instance, site, store)
    # A run names its shards by a first and a last key, and fails if one of them goes.
    idle = not (store.files.lock_holder() or waiting_run(instance, site))
    try:
        sync_keys(instance, site, Inputs(settings, fetch=False), remove=idle)
    except (SettingsError, SourceError) as error:
        if current := readable_current(store):
            add_keys(instance, site, current[1].shard_receipts)
        return str(error)
    return None


def sync_history(
    instance: dg.DagsterInstance,
    site: Site,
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
    reached = f"{provenance.release} {since.isoformat()}"
    if not (cursor or "").startswith(reached):
        report_switched_off(instance, site, provenance.as_settings(store.location))
        facts = recorded_facts(store, provenance)
        if not report(instance, site, facts, as_of=since, deadline=deadline):
            return cursor
    if audit and audit.release == provenance.release and audit.when > published_at:
        reached += f" {audit.when.isoformat()}"
        # A build that repairs a file publishes nothing new, and records a check of its own.
        records = instance.fetch_materializations(site.key("cache_release"), 1).records
        built_since = any(one.run_id and one.timestamp > audit.when.timestamp() for one in records)
        if cursor != reached and not built_since:
            instance.report_runless_asset_event(
                evaluation(instance, site, "audit", as_verdict(audit))
            )
    return reached
