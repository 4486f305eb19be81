"""The settings as four launchpad resources, and the build that a run's steps share."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, get_args, get_origin

import dagster as dg
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from mm_assets.defs.automation.crons import require_crons
from mm_assets.defs.automation.runs import AUTOMATIC_TAG, BACKFILL_TAG
from mm_assets.defs.handover import ReleaseHandover
from mm_assets.defs.history.ownership import claim
from mm_assets.defs.partitions import add_keys, lend_partition
from mm_assets.defs.site import Site
from mm_assets.errors import MMAssetsError, StoreError
from mm_assets.io.disk import explained_disk_errors
from mm_assets.pipeline.build import Build
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.steps.order import MODEL_STAGES, STAGES
from mm_assets.settings import Settings
from mm_assets.settings.fields import GpuSettings, ModelSettings, SourceSettings, StoreSettings
from mm_assets.settings.resolution import Resolved
from mm_assets.store.rollbacks import read_hold

# Resource keys have a prefix so that they merge into any code location.
SETTINGS, BUILD, RELEASE = "mm_settings", "mm_build", "mm_release"
_GROUPS: dict[str, tuple[type[BaseModel], str]] = {
    "mm_source": (SourceSettings, "the data"),
    "mm_store": (StoreSettings, "the store, its splits and its schedules"),
    "mm_model": (ModelSettings, "the model, its pixels and its tokens"),
    "mm_gpu": (GpuSettings, "the devices that encode"),
}


@contextmanager
def as_failure(store: str) -> Iterator[None]:
    try:
        with explained_disk_errors(store):
            yield
    except MMAssetsError as error:
        # The UI would repeat a cause, with its traceback. The command line finds the context.
        raise dg.Failure(str(error), allow_retries=False) from None


@dataclass
class RunSettings:
    """Read within a step, where a refusal is shown as itself and not as a resource's crash."""

    site: Site
    launchpad: dict[str, Any] | None

    @cached_property
    def settings(self) -> Settings:
        return self.site.resolve(self.launchpad).settings


@dataclass
class RunTurn:
    """A run's turn at the store: its build, or why it has none."""

    build: Build | None
    refusal: str | None = None
    told: bool = False
    """Whether a step has failed with the refusal."""


def resources(site: Site, loaded: Settings) -> dict[str, Any]:
    """`loaded` are the values that the launchpad shows."""
    groups = {site.name(key): _launchpad(*group, loaded) for key, group in _GROUPS.items()}

    @dg.resource(required_resource_keys=set(groups), description="The settings of a run.")
    def settings(context: dg.InitResourceContext) -> RunSettings:
        assert context.run
        # From the run and not the resources, whose defaults are as old as the code location.
        typed: Any = context.run.run_config.get("resources") or {}
        configs = ((typed.get(key) or {}).get("config") or {} for key in groups)
        given = {name: value for one in configs for name, value in one.items()}
        return RunSettings(site, None if AUTOMATIC_TAG in context.run.tags and not given else given)

    @dg.resource(
        required_resource_keys={site.name(SETTINGS)}, description="Holds the store's lock."
    )
    def build(context: dg.InitResourceContext) -> Iterator[RunTurn]:
        resolve = partial(site.resolve, getattr(context.resources, site.name(SETTINGS)).launchpad)
        with ExitStack() as stack:
            try:
                with explained_disk_errors("the store"):
                    turn = RunTurn(_start(stack, site, resolve, context))
            except MMAssetsError as error:
                stack.close()
                turn = RunTurn(None, str(error))
            _require_partition(site, context, turn)
            yield turn

    handover = dg.IOManagerDefinition(lambda _: ReleaseHandover(site))
    own = {SETTINGS: settings, BUILD: build, RELEASE: handover}
    return groups | {site.name(key): resource for key, resource in own.items()}


def _require_partition(site: Site, context: dg.InitResourceContext, turn: RunTurn) -> None:
    assert context.run and context.instance  # noqa: PT018
    selected = context.run.asset_selection
    if not selected or selected & set(map(site.key, STAGES)):
        with suppress(MMAssetsError):
            if turn.build and not context.instance.get_dynamic_partitions(site.partitions):
                add_keys(context.instance, site, (one.key for one in turn.build.inputs.partitions))
        for key in context.instance.get_dynamic_partitions(site.partitions)[:1]:
            lend_partition(context.run, key)


def _launchpad(group: type[BaseModel], subject: str, loaded: Settings) -> dg.ResourceDefinition:
    return dg.ResourceDefinition(
        lambda context: context.resource_config,
        {name: _field(field, getattr(loaded, name)) for name, field in group.model_fields.items()},
        description=f"Settings of {subject}. One left out keeps its value; an empty one is unset.",
    )


def _field(field: FieldInfo, value: Any) -> dg.Field:
    """Of any type, so that the settings judge a value. The launchpad would hide null and {}."""
    kind = field.annotation
    choices = f" One of {', '.join(get_args(kind))}." if get_origin(kind) is Literal else ""
    description = f"{field.description}{choices} Default: {json.dumps(field.default)}."
    return dg.Field(
        dg.Any, default_value="" if value in (None, {}) else value, description=description
    )


class _LogNotes:
    def __init__(self, log: dg.DagsterLogManager) -> None:
        self.note = log.warning

    def show(self, position: object) -> None:
        """Each step logs its own progress."""


def _start(stack: ExitStack, site: Site, resolve: Any, context: dg.InitResourceContext) -> Build:
    run, instance, log = context.run, context.instance, context.log
    assert run and instance and log  # noqa: PT018
    resolved: Resolved = resolve()
    require_crons(resolved.settings)
    build = Build(resolved, run.run_id, Progress(_LogNotes(log)), resolve)
    encoding = ("split_manifest", "cache_release", *(stage.name for stage in MODEL_STAGES))
    if not run.asset_selection or run.asset_selection & set(map(site.key, encoding)):
        build.require_device()
    claim(instance, site, build.inputs.store)
    _enter(stack, build, instance, run)
    # A rollback may have come between a tick and its run.
    if AUTOMATIC_TAG in run.tags and (hold := read_hold(build.inputs.store)):
        raise StoreError(hold.holding())
    if changed := [name for name, origin in resolved.origins.items() if origin == "launchpad"]:
        log.info(
            f"The launchpad changes {', '.join(changed)}, which stays if this run moves current."
        )
    build.progress.watchers.clear()
    return build


def _enter(
    stack: ExitStack, build: Build, instance: dg.DagsterInstance, run: dg.DagsterRun
) -> Build:
    """Steps of one run, and runs of one backfill, take turns however long each of them needs."""
    while True:
        try:
            return stack.enter_context(build)
        except StoreError as held:
            siblings = [build.run_id]
            if backfill := run.tags.get(BACKFILL_TAG):
                siblings = list(instance.get_run_ids(dg.RunsFilter.for_backfill(backfill)))
            if not any(f"run {run_id}" in str(held) for run_id in siblings):
                raise
