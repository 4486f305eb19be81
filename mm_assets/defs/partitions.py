"""One partition for each shard, kept in step with the source."""

from collections.abc import Collection

import dagster as dg

from mm_assets.stages.inputs import Inputs

NAME = "mm_assets_shards"
SHARDS = dg.DynamicPartitionsDefinition(name=NAME)


def sync_keys(instance: dg.DagsterInstance, inputs: Inputs) -> None:
    """Lists the source and reads none of it. A trial of the first shards removes no key."""
    known = instance.get_dynamic_partitions(NAME)
    if new := [shard.path for shard in inputs.shards if shard.path not in known]:
        instance.add_dynamic_partitions(NAME, new)
    if inputs.settings.max_source_shards is None:
        for gone in set(known) - {shard.path for shard in inputs.shards}:
            instance.delete_dynamic_partition(NAME, gone)


def range_tags(instance: dg.DagsterInstance, shards: Collection[str]) -> dict[str, str]:
    """The shortest range, in the order that keys were added, that covers these shards."""
    keys = [key for key in instance.get_dynamic_partitions(NAME) if key in shards]
    return {
        "dagster/asset_partition_range_start": keys[0],
        "dagster/asset_partition_range_end": keys[-1],
    }
