"""The build job, and which part of it a plan calls for."""

from dataclasses import dataclass

import dagster as dg

from mm_assets.defs.assets import GROUP
from mm_assets.defs.partitions import range_tags
from mm_assets.settings import Settings
from mm_assets.stages.plan import Plan, wanted_stages

build_cache = dg.define_asset_job(
    "build_cache",
    selection=dg.AssetSelection.groups(GROUP),
    executor_def=dg.in_process_executor,
    description="Builds what is stale, and publishes a release.",
)


@dataclass(frozen=True)
class Launch:
    assets: list[dg.AssetKey]
    tags: dict[str, str]


def launch_for(
    instance: dg.DagsterInstance, plan: Plan, settings: Settings, until: str | None = None
) -> Launch | None:
    """None if there is nothing to do."""
    if not plan.stale and (plan.release or until):
        return None
    stages = wanted_stages(settings, until)
    names = [f"{s.contract}_contract" for s in stages if s.contract in ("tokenizer", "encoder")]
    names += [stage.name for stage in stages if plan.stale]
    names += [] if until else ["split_manifest", "cache_release"]
    tags = range_tags(instance, set(plan.stale)) if plan.stale else {}
    return Launch([dg.AssetKey(name) for name in names], tags)
