"""One partition for each shard, kept in step with the source."""

from collections.abc import Collection, Iterable

import dagster as dg

from mm_assets.pipeline.inputs import Inputs

NAME = "mm_assets_shards"
SHARDS = dg.DynamicPartitionsDefinition(name=NAME)


def add_keys(instance: dg.DagsterInstance, shards: Iterable[str]) -> None:
    known = set(instance.get_dynamic_partitions(NAME))
    if new := [shard for shard in shards if shard not in known]:
        instance.add_dynamic_partitions(NAME, new)


def sync_keys(instance: dg.DagsterInstance, inputs: Inputs, *, remove: bool = True) -> None:
    """Lists the source and reads none of it. A trial of the first shards removes no key."""
    shards = [shard.path for shard in inputs.shards]
    add_keys(instance, shards)
    if remove and inputs.settings.max_source_shards is None:
        for gone in set(instance.get_dynamic_partitions(NAME)).difference(shards):
            instance.delete_dynamic_partition(NAME, gone)


def range_tags(instance: dg.DagsterInstance, shards: Collection[str]) -> dict[str, str]:
    """The shortest range, in the order that keys were added, that covers these shards."""
    keys = [key for key in instance.get_dynamic_partitions(NAME) if key in shards]
    return {
        "dagster/asset_partition_range_start": keys[0],
        "dagster/asset_partition_range_end": keys[-1],
    }
