"""The settings as four launchpad resources, and the build that a run's steps share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, get_origin

import dagster as dg
from pydantic import BaseModel, Field, create_model

from mm_assets.errors import MMAssetsError
from mm_assets.settings.fields import GpuSettings, ModelSettings, SourceSettings, StoreSettings
from mm_assets.stages.build import Build, explained_disk_errors
from mm_assets.stages.progress import Progress
from mm_assets.store.last_build import resume_settings

BUILD = "mm_build"
"""Resource keys have a prefix so that they merge into any code location."""


def _launchpad_resource(name: str, group: type[BaseModel]) -> dg.ConfigurableResource:
    """Every field is optional: one that is left out keeps the value of the last build."""
    fields: dict[str, Any] = {}
    for setting, field in group.model_fields.items():
        kind: Any = str if get_origin(field.annotation) is Literal else field.annotation
        description = f"{field.description} Default: {field.default!r}."
        fields[setting] = (kind | None, Field(None, description=description))
    return create_model(name, __base__=dg.ConfigurableResource, __module__=__name__, **fields)()


_SETTINGS = {
    "mm_source": _launchpad_resource("SourceResource", SourceSettings),
    "mm_store": _launchpad_resource("StoreResource", StoreSettings),
    "mm_model": _launchpad_resource("ModelResource", ModelSettings),
    "mm_gpu": _launchpad_resource("GpuResource", GpuSettings),
}


@contextmanager
def as_failure(store: str) -> Iterator[None]:
    try:
        with explained_disk_errors(store):
            yield
    except MMAssetsError as error:
        raise dg.Failure(str(error), allow_retries=False) from error


class _LogNotes:
    def __init__(self, log: dg.DagsterLogManager) -> None:
        self.note = log.warning

    def show(self, position: object) -> None:
        """Each step logs its own progress."""


@dg.resource(
    required_resource_keys=set(_SETTINGS),
    description="Holds the store's build lock for the run, under the settings of the others.",
)
def _build(context: dg.InitResourceContext) -> Iterator[Build]:
    assert context.run
    assert context.log
    launchpad = {
        name: value
        for key in _SETTINGS
        for name, value in getattr(context.resources, key).model_dump(exclude_none=True).items()
    }
    progress = Progress(_LogNotes(context.log))
    with (
        as_failure("the store"),
        Build(resume_settings(launchpad), context.run.run_id, progress) as build,
    ):
        progress.watchers.clear()
        yield build


RESOURCES = {**_SETTINGS, BUILD: _build}
