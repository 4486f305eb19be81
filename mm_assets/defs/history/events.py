"""Facts as Dagster events. The store is the truth, and Dagster's history follows it."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import takewhile

import dagster as dg
from dagster._core.events import AssetMaterializationPlannedData

from mm_assets.defs.graph import DEPS, code_version
from mm_assets.defs.history.facts import Fact, off_fact
from mm_assets.defs.site import Site
from mm_assets.pipeline.steps.order import STAGES
from mm_assets.settings import Settings

_DATA_VERSION = "dagster/data_version"
_MATERIALIZED = dg.DagsterEventType.ASSET_MATERIALIZATION
_EVENTS_SEARCHED = 50
_MANY = "by partition"


def event_pointers(instance: dg.DagsterInstance, site: Site, asset: str) -> dict[str, str]:
    """Each upstream asset's latest event. Dagster calls `asset` stale for changes after these."""
    pointers = dict.fromkeys(DEPS[asset], "NULL")
    for record in instance.get_asset_records(list(map(site.key, pointers))) if pointers else ():
        if latest := record.asset_entry.last_materialization_record:
            pointers[record.asset_entry.asset_key.path[-1]] = str(latest.storage_id)
    return pointers


def materialization(site: Site, fact: Fact, pointers: Mapping[str, str]) -> dg.AssetMaterialization:
    """With the tags that Dagster puts on the events that it makes itself."""
    tags = {
        _DATA_VERSION: fact.version,
        "dagster/data_version_is_user_provided": "true",
        "dagster/code_version": code_version(fact.asset),
    }
    for dep, pointer in pointers.items():
        key = site.key(dep).to_user_string()
        tags[f"dagster/input_data_version/{key}"] = fact.reads.get(dep, _MANY)
        tags[f"dagster/input_event_pointer/{key}"] = pointer
    return dg.AssetMaterialization(
        site.key(fact.asset), partition=fact.partition, metadata=fact.metadata(), tags=tags
    )


@dataclass(frozen=True)
class _Latest:
    """An asset's or a partition's last materialization."""

    version: str | None
    event: int
    changed_by: int
    """The event that brought this version, or a later one."""
    tried_since: bool
    """A later run meant to materialize it and did not, so the UI may show it as failed."""


def report(
    instance: dg.DagsterInstance,
    site: Site,
    facts: Iterable[Fact],
    *,
    as_of: datetime | None = None,
    deadline: float = math.inf,
) -> bool:
    """Adds a runless event wherever history lacks a fact, or would call it stale or failed.

    Facts that held `as_of` some time leave all later events standing. Returns False if the
    `deadline`, in `time.monotonic` seconds, came first.
    """
    by_asset: dict[str, dict[str | None, Fact]] = defaultdict(dict)
    for fact in facts:
        by_asset[fact.asset][fact.partition] = fact
    # When each version came, by asset and partition. The partition None covers a whole asset.
    changes: dict[tuple[str, str | None], float] = defaultdict(float)
    for asset in filter(by_asset.__contains__, DEPS):
        history = _latest(instance, site.key(asset))
        newest_to_replace = (
            _last_event_before(instance, site.key(asset), as_of) if as_of else math.inf
        )
        pointers = None
        for fact in by_asset[asset].values():
            latest = history.get(fact.partition)
            upstream = [(dep, fact.partition if dep in STAGES else None) for dep in DEPS[asset]]
            inputs_changed = max((changes[key] for key in upstream), default=0)
            if latest is None:
                due = True
            elif latest.version != fact.version:
                due = latest.event <= newest_to_replace
            else:
                due = inputs_changed > latest.event or (latest.tried_since and not as_of)
            if due:
                if time.monotonic() > deadline:
                    return False
                pointers = pointers or event_pointers(instance, site, asset)
                instance.report_runless_asset_event(materialization(site, fact, pointers))
            if latest and latest.version == fact.version:
                changed: float = latest.changed_by
            else:
                changed = math.inf if due else 0
            for key in {(asset, fact.partition), (asset, None)}:
                changes[key] = max(changes[key], changed)
    return True


def report_switched_off(instance: dg.DagsterInstance, site: Site, settings: Settings) -> None:
    """One event each, without which the UI warns that the manifest lacks an input."""
    for name, stage in STAGES.items():
        is_off = stage.switch and not getattr(settings, stage.switch)
        if is_off and not instance.get_latest_materialization_event(site.key(name)):
            instance.report_runless_asset_event(materialization(site, off_fact(name, None), {}))


def report_planned(
    instance: dg.DagsterInstance, run: dg.DagsterRun, step: str, key: dg.AssetKey, shard: str
) -> None:
    """For a partition outside a run's range, which then shows as failed if the run fails."""
    planned = AssetMaterializationPlannedData(key, shard)
    event = dg.DagsterEvent.build_asset_materialization_planned_event(run.job_name, step, planned)
    instance.report_dagster_event(event, run.run_id)


def _latest(instance: dg.DagsterInstance, key: dg.AssetKey) -> dict[str | None, _Latest]:
    log = instance.event_log_storage
    if key.path[-1] in STAGES:
        tags = log.get_latest_tags_by_partition(key, _MATERIALIZED, [_DATA_VERSION])
        events = instance.get_latest_storage_id_by_partition(key, _MATERIALIZED)
        tried = log.get_latest_asset_partition_materialization_attempts_without_materializations(
            key
        )
        return {
            shard: _Latest(
                tags.get(shard, {}).get(_DATA_VERSION),
                event,
                event,
                shard in tried and tried[shard][1] > event,
            )
            for shard, event in events.items()
        }
    records = instance.fetch_materializations(key, _EVENTS_SEARCHED).records
    if not records:
        return {}
    version, event = _version(records[0]), records[0].storage_id
    *_, first = takewhile(lambda record: _version(record) == version, records)
    planned = instance.get_latest_planned_materialization_info(key)
    tried_since = planned is not None and planned.storage_id > event
    return {None: _Latest(version, event, first.storage_id, tried_since)}


def _version(record: dg.EventLogRecord) -> str | None:
    event = record.asset_materialization
    return (event.tags or {}).get(_DATA_VERSION) if event else None


def _last_event_before(instance: dg.DagsterInstance, key: dg.AssetKey, moment: datetime) -> int:
    earlier = dg.AssetRecordsFilter(key, before_timestamp=moment.timestamp())
    records = instance.fetch_materializations(earlier, 1).records
    return records[0].storage_id if records else 0
