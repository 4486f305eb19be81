"""Which part of the graph a plan calls for."""

from collections.abc import Collection
from dataclasses import dataclass

import dagster as dg

from mm_assets.defs.graph import CONTRACTS
from mm_assets.defs.partitions import range_tags
from mm_assets.defs.site import Site
from mm_assets.pipeline.steps.order import wanted_stages
from mm_assets.settings import Settings


@dataclass(frozen=True)
class Launch:
    assets: list[dg.AssetKey]
    tags: dict[str, str]


def launch_for(
    instance: dg.DagsterInstance,
    site: Site,
    stale: Collection[str],
    settings: Settings,
    until: str | None = None,
) -> Launch:
    """With no stale shard, that is the manifest and the release alone."""
    stages = wanted_stages(settings, until) if stale else []
    kinds = {stage.contract for stage in stages}
    names = [asset for asset, kind in CONTRACTS.items() if kind in kinds]
    names += [stage.name for stage in stages]
    names += [] if until else ["exclusions", "split_manifest", "cache_release", "dataset_card"]
    tags = range_tags(instance, site, stale) if stale else {}
    return Launch(list(map(site.key, names)), tags)
