"""Everything that mm-assets defines, gathered."""

import dagster as dg

from mm_assets.defs.assets import ASSETS
from mm_assets.defs.jobs import build_cache
from mm_assets.defs.resources import RESOURCES


def cache_definitions() -> dg.Definitions:
    """Names no executor, so that it merges into a code location that has its own."""
    return dg.Definitions(assets=ASSETS, jobs=[build_cache], resources=RESOURCES)
