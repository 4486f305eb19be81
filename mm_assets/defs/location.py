"""Everything that mm-assets defines, gathered."""

import dagster as dg

from mm_assets.defs.assets import ASSETS
from mm_assets.defs.automation.ticks import SENSORS, schedules
from mm_assets.defs.checks import CHECKS
from mm_assets.defs.jobs import audit_cache, build_cache
from mm_assets.defs.resources import RESOURCES


def cache_definitions() -> dg.Definitions:
    """Names no executor, so that it merges into a code location that has its own."""
    return dg.Definitions(
        assets=ASSETS,
        asset_checks=CHECKS,
        jobs=[build_cache, audit_cache],
        schedules=schedules(),
        sensors=SENSORS,
        resources=RESOURCES,
    )
