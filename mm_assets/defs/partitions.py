"""Dagster's partition keys, kept in step with the source."""

from collections.abc import Iterable, Sequence

import dagster as dg

from mm_assets.defs.namespace import Namespace
from mm_assets.errors import SourceError
from mm_assets.pipeline.build import Build
from mm_assets.pipeline.inputs import Inputs
from mm_assets.sources.identity import parse_partition_key

_ONE, _FIRST, _LAST = (
    f"dagster/{name}"
    for name in ("partition", "asset_partition_range_start", "asset_partition_range_end")
)


def add_keys(instance: dg.DagsterInstance, namespace: Namespace, keys: Iterable[str]) -> None:
    known = set(instance.get_dynamic_partitions(namespace.partitions))
    if new := [key for key in keys if key not in known]:
        instance.add_dynamic_partitions(namespace.partitions, new)


def sync_keys(
    instance: dg.DagsterInstance, namespace: Namespace, inputs: Inputs, *, remove: bool = True
) -> None:
    """Reads no shard through: one that has not been keeps the keys it has. A trial removes none."""
    found = {
        shard.path: inputs.source.partition_keys(shard.path, read=False) for shard in inputs.shards
    }
    add_keys(instance, namespace, (key for path, keys in found.items() for key in keys or [path]))
    if remove and inputs.settings.max_source_shards is None:
        for key in instance.get_dynamic_partitions(namespace.partitions):
            keys = found.get(parse_partition_key(key)[0], [])
            if keys is not None and key not in keys:
                instance.delete_dynamic_partition(namespace.partitions, key)


def run_keys(instance: dg.DagsterInstance, namespace: Namespace, run: dg.DagsterRun) -> list[str]:
    """From the tags, since a run may name none, or select no asset that has partitions."""
    if _ONE in run.tags:
        return [run.tags[_ONE]]
    first, last = run.tags.get(_FIRST), run.tags.get(_LAST)
    keys = instance.get_dynamic_partitions(namespace.partitions)
    if first not in keys or last not in keys:
        return []
    return list(keys[keys.index(first) : keys.index(last) + 1])


def selected_keys(
    instance: dg.DagsterInstance,
    namespace: Namespace,
    build: Build,
    named: Sequence[str],
    whole: bool,
) -> set[str] | None:
    """The partitions of a run that `named` some, or None for all. Dagster learns of new ones."""
    known = set(instance.get_dynamic_partitions(namespace.partitions))
    add_keys(instance, namespace, build.partitions)
    if absent := [key for key in named if key not in build.partitions]:
        message = (
            f"{', '.join(absent)}: no longer in the source, or left out by include or "
            "max_source_shards."
        )
        if len(absent) == len(named) and not whole:
            raise SourceError(f"{message} Choose other partitions, or change those settings.")
        build.progress.say(message)
    # The run is the first to learn into how many partitions a new shard is cut.
    shards = {parse_partition_key(key)[0] for key in named}
    cut = (k for k, one in build.partitions.items() if k not in known and one.shard.path in shards)
    return {*named, *cut} or None
