"""The Dagster code location: everything that mm-assets defines for one cache."""

import os
from pathlib import Path

import dagster as dg

from mm_assets.defs.assets import assets
from mm_assets.defs.automation.ticks import schedules, sensors
from mm_assets.defs.jobs import audit_job, build_job, check_job
from mm_assets.defs.namespace import Namespace
from mm_assets.defs.resources import resources
from mm_assets.errors import MMAssetsError
from mm_assets.settings import Settings

__all__ = ["CacheComponent", "cache_definitions", "defs"]


def cache_definitions(
    settings: str | os.PathLike[str] | None = None, prefix: str | None = None
) -> dg.Definitions:
    """One cache, from a settings file, with `prefix` before each of its names.

    It names no executor, so that it merges into a code location that has its own.
    """
    namespace = Namespace(
        prefix, None if settings is None else Path(settings).expanduser().absolute()
    )
    try:
        loaded = namespace.resolve({}).settings
    except (MMAssetsError, OSError):  # Each run and tick says what is wrong.
        loaded = Settings()
    build, check, audit = build_job(namespace), check_job(namespace), audit_job(namespace)
    return dg.Definitions(
        assets=[assets(namespace)],
        jobs=[build, check, audit],
        schedules=schedules(namespace, loaded, build, audit),
        sensors=sensors(namespace, build, check),
        resources=resources(namespace, loaded),
    )


class CacheComponent(dg.Component, dg.Model, dg.Resolvable):
    """A training cache. `settings` counts from the folder of the `defs.yaml`."""

    settings: str | None = None
    prefix: str | None = None

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        file = None if self.settings is None else context.path / self.settings
        return cache_definitions(file, self.prefix)


# A run has one step, which is parallel inside, so a process of its own would only cost seconds.
defs = dg.Definitions.merge(cache_definitions(), dg.Definitions(executor=dg.in_process_executor))
