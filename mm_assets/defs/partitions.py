"""Dagster's partition keys, kept in step with the source."""

from collections.abc import Collection, Iterable
from itertools import groupby

import dagster as dg

from mm_assets.defs.site import Site
from mm_assets.pipeline.inputs import Inputs
from mm_assets.sources.identity import parse_partition_key

_ONE, _FIRST, _LAST = (
    f"dagster/{name}"
    for name in ("partition", "asset_partition_range_start", "asset_partition_range_end")
)
_LENT = "mm_assets/lent_partition"


def add_keys(instance: dg.DagsterInstance, site: Site, shards: Iterable[str]) -> None:
    known = set(instance.get_dynamic_partitions(site.partitions))
    if new := [shard for shard in shards if shard not in known]:
        instance.add_dynamic_partitions(site.partitions, new)


def sync_keys(
    instance: dg.DagsterInstance, site: Site, inputs: Inputs, *, remove: bool = True
) -> None:
    """Reads no shard through: one that has not been keeps the keys it has. A trial removes none."""
    found = {
        shard.path: inputs.source.partition_keys(shard.path, read=False) for shard in inputs.shards
    }
    add_keys(instance, site, (key for path, keys in found.items() for key in keys or [path]))
    if remove and inputs.settings.max_source_shards is None:
        for key in instance.get_dynamic_partitions(site.partitions):
            keys = found.get(parse_partition_key(key)[0], [])
            if keys is not None and key not in keys:
                instance.delete_dynamic_partition(site.partitions, key)


def range_tags(instance: dg.DagsterInstance, site: Site, shards: Collection[str]) -> dict[str, str]:
    """The longest unbroken range of these shards.

    Every partition of a range costs events, stale or not, and the run finds the other stale ones.
    """
    runs = groupby(instance.get_dynamic_partitions(site.partitions), set(shards).__contains__)
    keys = max((list(some) for wanted, some in runs if wanted), key=len)
    return {_FIRST: keys[0], _LAST: keys[-1]}


def lend_partition(run: dg.DagsterRun, key: str) -> None:
    """For a run that names none, in which Dagster would fail each partitioned step's inputs."""
    if not run.tags.keys() & {_ONE, _FIRST}:
        run.tags.update({_ONE: key, _LENT: "true"})  # type: ignore[attr-defined]


def run_keys(instance: dg.DagsterInstance, site: Site, run: dg.DagsterRun) -> list[str]:
    """From the tags, since a step with no partitions of its own is not told."""
    if _ONE in run.tags:
        return [] if _LENT in run.tags else [run.tags[_ONE]]
    first, last = run.tags.get(_FIRST), run.tags.get(_LAST)
    keys = instance.get_dynamic_partitions(site.partitions)
    if first not in keys or last not in keys:
        return []
    return list(keys[keys.index(first) : keys.index(last) + 1])
