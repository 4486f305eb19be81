"""Facts as Dagster events. The store is the truth, and Dagster's history follows it."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cache, partial
from itertools import count

import dagster as dg

from mm_assets.defs.checks import DATA_VERSION, last_evaluations
from mm_assets.defs.history.facts import EXCLUSIONS, Fact
from mm_assets.defs.namespace import Namespace
from mm_assets.graph import STEPS
from mm_assets.pipeline.steps.order import STAGES

Event = dg.AssetMaterialization | dg.AssetCheckEvaluation
Place = tuple[str, str | None]
"""An asset, and its partition if it has any."""

_MATERIALIZED = dg.DagsterEventType.ASSET_MATERIALIZATION


@dataclass(frozen=True)
class _Latest:
    """An asset's or a partition's last materialization."""

    version: str | None
    event: int
    tried_since: bool = False
    """A later run meant to materialize it and did not, so the UI may show it as failed."""


class History:
    """What an instance shows of one cache. It is read once, and then follows its own events."""

    def __init__(self, instance: dg.DagsterInstance, namespace: Namespace) -> None:
        self.instance, self.namespace = instance, namespace
        self.again: set[Place] = set()
        """These get an event even if history has their fact."""
        self.abandoned: set[tuple[str, str | None, str]] = set()
        """Assets, partitions and versions of work that has led to no release."""
        self.reported: set[Place] = set()
        self._latest = cache(partial(_latest, instance, namespace))
        self._last_before = cache(partial(_last_event_before, instance, namespace))
        self._confirmed: dict[Place, int] = defaultdict(int)
        """The event that shows a fact. With no partition, the last such event of the asset."""
        self._repeated: set[str] = set()
        self._next_event = count(2**62)

    def events(self, facts: Iterable[Fact], as_of: datetime | None = None) -> Iterator[Event]:
        """One wherever history lacks a fact, or would call it failed or unsynced.

        Dagster calls an event unsynced if an upstream one is later, so facts come upstream first.
        Facts that held `as_of` some time leave later work and later failures standing.
        """
        for fact in facts:
            asset, place = fact.asset, (fact.asset, fact.partition)
            latest = self._latest(asset).get(fact.partition)
            if latest is None or place in self.again:
                due = True
            elif latest.version != fact.version:
                replaced = asset == EXCLUSIONS or (*place, latest.version) in self.abandoned
                due = replaced or not as_of or latest.event <= self._last_before(asset, as_of)
            elif latest.tried_since:
                due = not as_of
            else:
                deps = ((d, fact.partition if d in STAGES else None) for d in STEPS[asset].deps)
                due = any(self._confirmed[dep] > latest.event for dep in deps)
            if due:
                if latest and latest.version == fact.version:
                    self._repeated.add(asset)
                latest = _Latest(fact.version, next(self._next_event))
                self._latest(asset)[fact.partition] = latest
                self.again.discard(place)
                self.reported.add(place)
                yield dg.AssetMaterialization(
                    self.namespace.key(asset),
                    partition=fact.partition,
                    metadata=fact.metadata(),
                    tags={DATA_VERSION: fact.version},
                )
            if latest and latest.version == fact.version:
                for one in (place, (asset, None)):
                    self._confirmed[one] = max(self._confirmed[one], latest.event)

    def report(
        self, facts: Iterable[Fact], as_of: datetime | None = None, deadline: float = math.inf
    ) -> bool:
        """Outside any run. Returns False if `deadline`, in `time.monotonic` seconds, came first."""
        for event in self.events(facts, as_of):
            if time.monotonic() > deadline:
                return False
            self.instance.report_runless_asset_event(event)
        for event in last_evaluations(self.instance, self.namespace, self._repeated):
            self.instance.report_runless_asset_event(event)
        return True

    def newest_event(self) -> int:
        records = self.instance.get_asset_records(list(map(self.namespace.key, STEPS)))
        return max((r.asset_entry.last_materialization_storage_id or 0 for r in records), default=0)


def _latest(
    instance: dg.DagsterInstance, namespace: Namespace, asset: str
) -> dict[str | None, _Latest]:
    log, key = instance.event_log_storage, namespace.key(asset)
    if asset in STAGES:
        tags = log.get_latest_tags_by_partition(key, _MATERIALIZED, [DATA_VERSION])
        events = instance.get_latest_storage_id_by_partition(key, _MATERIALIZED)
        tried = log.get_latest_asset_partition_materialization_attempts_without_materializations(
            key
        )
        return {
            one: _Latest(
                tags.get(one, {}).get(DATA_VERSION), event, one in tried and tried[one][1] > event
            )
            for one, event in events.items()
        }
    for record in instance.fetch_materializations(key, 1).records:
        made, planned = (
            record.asset_materialization,
            instance.get_latest_planned_materialization_info(key),
        )
        version = (made.tags or {}).get(DATA_VERSION) if made else None
        tried_since = planned is not None and planned.storage_id > record.storage_id
        return {None: _Latest(version, record.storage_id, tried_since)}
    return {}


def _last_event_before(
    instance: dg.DagsterInstance, namespace: Namespace, asset: str, moment: datetime
) -> int:
    earlier = dg.AssetRecordsFilter(namespace.key(asset), before_timestamp=moment.timestamp())
    records = instance.fetch_materializations(earlier, 1).records
    return records[0].storage_id if records else 0
