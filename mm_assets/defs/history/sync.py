"""Brings an instance up to date with a store, without reading a shard or opening a model."""

import math

import dagster as dg

from mm_assets.defs.automation.runs import waiting_run
from mm_assets.defs.history.events import report
from mm_assets.defs.history.facts import recorded_facts
from mm_assets.defs.partitions import add_keys, sync_keys
from mm_assets.errors import SettingsError, SourceError
from mm_assets.pipeline.inputs import Inputs
from mm_assets.settings import Settings
from mm_assets.store.releases import readable_current
from mm_assets.store.store import Store


def sync_shards(instance: dg.DagsterInstance, settings: Settings) -> str | None:
    """Returns why the source cannot be listed, if so. The keys are then the current release's."""
    store = Store(settings.store)
    # A run names its shards by a first and a last key, and fails if one of them goes.
    idle = not (store.files.lock_holder() or waiting_run(instance))
    try:
        sync_keys(instance, Inputs(settings, fetch=False), remove=idle)
    except (SettingsError, SourceError) as error:
        if current := readable_current(store):
            add_keys(instance, current[1].shard_receipts)
        return str(error)
    return None


def sync_history(
    instance: dg.DagsterInstance, store: Store, cursor: str | None, deadline: float = math.inf
) -> str | None:
    """Reports the current release, unless `cursor` says that was done. Returns the next cursor."""
    current = readable_current(store)
    if current is None or store.files.lock_holder():
        return cursor
    provenance = current[1]
    published_at = provenance.maker.finished_at
    reached = f"{provenance.release} {published_at.isoformat()}"
    if cursor == reached:
        return cursor
    facts = recorded_facts(store, provenance)
    return reached if report(instance, facts, as_of=published_at, deadline=deadline) else cursor
