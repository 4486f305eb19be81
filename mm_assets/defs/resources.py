"""The settings as four launchpad resources, and the build that a run's steps share."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Literal, get_args, get_origin

import dagster as dg
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from mm_assets.defs.automation.runs import AUTOMATIC_TAG, BACKFILL_TAG
from mm_assets.errors import MMAssetsError, StoreError
from mm_assets.io.disk import explained_disk_errors
from mm_assets.pipeline.build import Build
from mm_assets.pipeline.progress import Progress
from mm_assets.settings.fields import GpuSettings, ModelSettings, SourceSettings, StoreSettings
from mm_assets.settings.resolution import Resolved
from mm_assets.store.last_build import resume_settings
from mm_assets.store.rollbacks import read_hold

# Resource keys have a prefix so that they merge into any code location.
SETTINGS = "mm_settings"
BUILD = "mm_build"
KEEP = "(last build)"
"""Stands for a value, since the launchpad hides a null, and a real one would go out of date."""


def _launchpad_field(field: FieldInfo) -> dg.Field:
    """Of any type, so that the settings judge a value and word the refusal as for a flag."""
    kind = field.annotation
    choices = f" One of {', '.join(get_args(kind))}." if get_origin(kind) is Literal else ""
    description = f"{field.description}{choices} Default: {json.dumps(field.default)}."
    return dg.Field(dg.Any, default_value=KEEP, description=description)


def _launchpad_resource(group: type[BaseModel], subject: str) -> dg.ResourceDefinition:
    return dg.ResourceDefinition(
        lambda context: context.resource_config,
        {name: _launchpad_field(field) for name, field in group.model_fields.items()},
        description=f"Settings of {subject}. One left out keeps the last build's value.",
    )


_LAUNCHPAD = {
    "mm_source": _launchpad_resource(SourceSettings, "the source and its overlay"),
    "mm_store": _launchpad_resource(StoreSettings, "the store, its splits and its schedules"),
    "mm_model": _launchpad_resource(ModelSettings, "the model, its pixels and its tokens"),
    "mm_gpu": _launchpad_resource(GpuSettings, "the devices that encode"),
}


@contextmanager
def as_failure(store: str, log: dg.DagsterLogManager | None = None) -> Iterator[None]:
    """Give `log` outside a step, where Dagster shows a failure only behind its own words."""
    try:
        with explained_disk_errors(store):
            yield
    except MMAssetsError as error:
        if log:
            log.error(str(error))
        # The UI would repeat a cause, with its traceback. The command line finds the context.
        raise dg.Failure(str(error), allow_retries=False) from None


class _LogNotes:
    def __init__(self, log: dg.DagsterLogManager) -> None:
        self.note = log.warning

    def show(self, position: object) -> None:
        """Each step logs its own progress."""


@dg.resource(
    required_resource_keys=set(_LAUNCHPAD),
    description="The last build's settings, under those of the launchpad.",
)
def _settings(context: dg.InitResourceContext) -> Resolved:
    with as_failure("the store", context.log):
        return _resume(context)


def _resume(context: dg.InitResourceContext) -> Resolved:
    groups = (getattr(context.resources, key) for key in _LAUNCHPAD)
    return resume_settings({n: v for group in groups for n, v in group.items() if v != KEEP})


@dg.resource(
    required_resource_keys={SETTINGS, *_LAUNCHPAD}, description="Holds the store's build lock."
)
def _build(context: dg.InitResourceContext) -> Iterator[Build]:
    assert context.run
    assert context.log
    resolved = getattr(context.resources, SETTINGS)
    progress = Progress(_LogNotes(context.log))
    with ExitStack() as stack:
        with as_failure(resolved.settings.store, context.log):
            build = Build(resolved, context.run.run_id, progress, partial(_resume, context))
            _enter(stack, build, context)
            # A rollback may have come between the tick and its run.
            if AUTOMATIC_TAG in context.run.tags and (hold := read_hold(build.inputs.store)):
                raise StoreError(hold.holding())
        progress.watchers.clear()
        yield build


def _enter(stack: ExitStack, build: Build, context: dg.InitResourceContext) -> Build:
    """Steps of one run, and runs of one backfill, take turns however long each of them needs."""
    assert context.run
    assert context.instance
    while True:
        try:
            return stack.enter_context(build)
        except StoreError as held:
            siblings = [build.run_id]
            if backfill := context.run.tags.get(BACKFILL_TAG):
                siblings = list(context.instance.get_run_ids(dg.RunsFilter.for_backfill(backfill)))
            if not any(f"run {run_id}" in str(held) for run_id in siblings):
                raise


RESOURCES = {**_LAUNCHPAD, SETTINGS: _settings, BUILD: _build}
