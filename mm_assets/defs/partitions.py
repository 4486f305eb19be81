"""Dagster's partition keys, kept in step with the source."""

from collections.abc import Collection, Iterable

import dagster as dg

from mm_assets.pipeline.inputs import Inputs
from mm_assets.sources.identity import parse_partition_key

NAME = "mm_assets_shards"
SHARDS = dg.DynamicPartitionsDefinition(name=NAME)


def add_keys(instance: dg.DagsterInstance, shards: Iterable[str]) -> None:
    known = set(instance.get_dynamic_partitions(NAME))
    if new := [shard for shard in shards if shard not in known]:
        instance.add_dynamic_partitions(NAME, new)


def sync_keys(instance: dg.DagsterInstance, inputs: Inputs, *, remove: bool = True) -> None:
    """Reads no shard through: one that has not been keeps the keys it has. A trial removes none."""
    found = {
        shard.path: inputs.source.partition_keys(shard.path, read=False) for shard in inputs.shards
    }
    add_keys(instance, (key for path, keys in found.items() for key in keys or [path]))
    if remove and inputs.settings.max_source_shards is None:
        for key in instance.get_dynamic_partitions(NAME):
            keys = found.get(parse_partition_key(key)[0], [])
            if keys is not None and key not in keys:
                instance.delete_dynamic_partition(NAME, key)


def range_tags(instance: dg.DagsterInstance, shards: Collection[str]) -> dict[str, str]:
    """The shortest range, in the order that keys were added, that covers these shards."""
    keys = [key for key in instance.get_dynamic_partitions(NAME) if key in shards]
    return {
        "dagster/asset_partition_range_start": keys[0],
        "dagster/asset_partition_range_end": keys[-1],
    }
