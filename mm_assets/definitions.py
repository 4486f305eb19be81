"""The Dagster code location."""

import dagster as dg

from mm_assets.defs.location import CacheComponent, cache_definitions

__all__ = ["CacheComponent", "cache_definitions", "defs"]

# In one process, a run's steps share one lock and one plan. Each step is parallel inside.
defs = dg.Definitions.merge(cache_definitions(), dg.Definitions(executor=dg.in_process_executor))
