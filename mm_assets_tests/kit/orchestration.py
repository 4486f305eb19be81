"""Running the code location's assets in this process, and asking what the UI would show."""

import dagster as dg
from dagster._core.definitions.data_version import CachingStaleStatusResolver
from dagster._core.loader import LoadingContextForTest

from mm_assets.definitions import defs
from mm_assets.defs.namespace import Namespace
from mm_assets.defs.partitions import sync_keys
from mm_assets.graph import STEPS
from mm_assets.pipeline.inputs import Inputs
from mm_assets.pipeline.steps.order import STAGES
from mm_assets.settings.fields import (
    GpuSettings,
    ModelSettings,
    SourceSettings,
    StoreSettings,
)

DEFAULT = Namespace()
QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
GROUPS = {
    "mm_source": SourceSettings,
    "mm_store": StoreSettings,
    "mm_model": ModelSettings,
    "mm_gpu": GpuSettings,
}


def launchpad(**settings):
    resources = {
        key: {"config": {name: v for name, v in settings.items() if name in group.model_fields}}
        for key, group in GROUPS.items()
    }
    return {**QUIET, "resources": resources}


def range_tags(keys):
    tag = "dagster/asset_partition_range"
    return {f"{tag}_start": keys[0], f"{tag}_end": keys[-1]}


def materialize(instance, project, assets=None, shards=None, tags=None, **settings):
    """As the UI does, with the project's places typed into the launchpad."""
    sync_keys(instance, DEFAULT, Inputs(project.resolved().settings))
    keys = range_tags(shards or instance.get_dynamic_partitions(DEFAULT.partitions))
    return run(instance, assets, {**keys, **(tags or {})}, **project.settings(**settings))


def run(instance, assets=None, tags=None, **settings):
    result = defs.resolve_job_def("build_cache").execute_in_process(
        launchpad(**settings),
        instance=instance,
        asset_selection=assets and list(map(dg.AssetKey, assets)),
        tags=tags,
        raise_on_error=False,
    )
    for failure in (event.event_specific_data for event in result.get_step_failure_events()):
        assert failure.user_failure_data, failure.error.to_string()
    return result


def errors(instance, result):
    """The run's log lines of level ERROR that are ours, and its failed steps' messages."""
    logged = [
        entry.user_message
        for entry in instance.all_logs(result.run_id)
        if entry.level == 40
        and not (entry.is_dagster_event or entry.user_message.startswith("Dependencies for step"))
    ]
    steps = [event.event_specific_data for event in result.get_step_failure_events()]
    return logged + [s.user_failure_data.description for s in steps if s.user_failure_data]


def latest(instance, asset, shard=None):
    wanted = dg.AssetRecordsFilter(dg.AssetKey(asset), asset_partitions=shard and [shard])
    records = instance.fetch_materializations(wanted, 1).records
    return records[0].asset_materialization if records else None


def version(instance, asset, shard=None):
    return latest(instance, asset, shard).tags["dagster/data_version"]


def event_count(instance):
    return sum(len(instance.fetch_materializations(dg.AssetKey(a), 1000).records) for a in STEPS)


def check_states(instance):
    keys = sorted(defs.resolve_asset_graph().asset_check_keys)
    return {k.name: instance.get_latest_asset_check_evaluation_record(k).status.value for k in keys}


def partition_states(instance, asset):
    keys = instance.get_dynamic_partitions(DEFAULT.partitions)
    states = instance.get_status_by_partition(
        dg.AssetKey(asset), keys, dg.DynamicPartitionsDefinition(name=DEFAULT.partitions)
    )
    return {key: state and state.value for key, state in states.items()}


def unsynced(instance):
    """Whatever Dagster calls stale or missing."""
    resolver = CachingStaleStatusResolver(
        instance, defs.resolve_asset_graph(), LoadingContextForTest(instance)
    )
    keys = instance.get_dynamic_partitions(DEFAULT.partitions)
    return {
        (asset, shard): status
        for asset in STEPS
        for shard in (keys if asset in STAGES else [None])
        if (status := resolver.get_status(dg.AssetKey(asset), shard).value) != "FRESH"
    }
