"""The settings as four launchpad resources."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, get_args, get_origin

import dagster as dg
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from mm_assets.defs.automation.runs import AUTOMATIC_TAG
from mm_assets.defs.handover import ReleaseHandover
from mm_assets.defs.namespace import Namespace
from mm_assets.errors import MMAssetsError
from mm_assets.io.disk import explained_disk_errors
from mm_assets.settings import Settings
from mm_assets.settings.fields import GpuSettings, ModelSettings, SourceSettings, StoreSettings
from mm_assets.settings.resolution import Resolved

# Resource keys have a prefix so that they merge into any code location.
RELEASE = "mm_release"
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
        # The UI would repeat a cause, with its traceback.
        raise dg.Failure(str(error), allow_retries=False) from None


def resources(namespace: Namespace, loaded: Settings) -> dict[str, Any]:
    """`loaded` are the values that the launchpad shows."""
    groups = {namespace.name(key): _launchpad(*group, loaded) for key, group in _GROUPS.items()}
    handover = dg.IOManagerDefinition(lambda _: ReleaseHandover(namespace))
    return groups | {namespace.name(RELEASE): handover}


def launchpad_keys(namespace: Namespace) -> set[str]:
    return set(map(namespace.name, _GROUPS))


def run_settings(run: dg.DagsterRun, namespace: Namespace) -> Resolved:
    """From the run and not the resources, whose defaults are as old as the code location."""
    typed: Any = run.run_config.get("resources") or {}
    configs = ((typed.get(key) or {}).get("config") or {} for key in launchpad_keys(namespace))
    given = {name: value for one in configs for name, value in one.items()}
    return namespace.resolve(None if AUTOMATIC_TAG in run.tags and not given else given)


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
