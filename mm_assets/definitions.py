"""The Dagster code location."""

import dagster as dg

from mm_assets.defs.location import CacheComponent, cache_definitions

__all__ = ["CacheComponent", "cache_definitions", "defs"]

# A run has one step, which is parallel inside, so a process of its own would only cost seconds.
defs = dg.Definitions.merge(cache_definitions(), dg.Definitions(executor=dg.in_process_executor))
