"""The settings as four launchpad resources, and the release as an input of users' assets."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import dagster as dg

from mm_assets.defs.namespace import Namespace
from mm_assets.errors import MMAssetsError, SettingsError
from mm_assets.io.disk import explained_disk_errors
from mm_assets.settings import Settings
from mm_assets.settings.advice import IN_DAGSTER
from mm_assets.settings.resolution import GROUPS, Resolved, describe
from mm_assets.store.releases import find_id
from mm_assets.store.store import Store

# Resource keys have a prefix so that they merge into any code location.
RELEASE = "mm_release"
AUTOMATIC_TAG = "mm_assets/automatic"


class CacheRelease(dict[str, str]):
    """What an asset gets for `cache_release`. `open_cache` takes it in place of a store."""

    @property
    def store(self) -> str:
        return self["store"]

    @property
    def release(self) -> str:
        return self["release"]


class _Handover(dg.IOManager):
    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace

    def handle_output(self, context: dg.OutputContext, obj: object) -> None:
        """The store has it already."""

    def load_input(self, context: dg.InputContext) -> CacheRelease:
        """The release that Dagster records as this run's input, or else the current one."""
        if "release" in (shown := self._namespace.shown(context.instance, "cache_release")):
            return CacheRelease(store=shown["store"], release=shown["release"])
        store = Store.existing(self._namespace.resolve({}).settings.store)
        return CacheRelease(store=store.location, release=find_id(store, None))


@contextmanager
def as_failure(namespace: Namespace, run: dg.DagsterRun | None = None) -> Iterator[None]:
    try:
        with explained_disk_errors("the store"):
            yield
    except MMAssetsError as error:
        store = None
        with suppress(MMAssetsError, OSError):
            store = (run_settings(run, namespace) if run else namespace.resolve({})).settings.store
        # The UI would repeat a cause, with its traceback.
        raise dg.Failure(IN_DAGSTER.reword(str(error), store), allow_retries=False) from None


def require_crons(settings: Settings) -> None:
    """Not a rule of `Settings`, since only Dagster knows which lines it takes."""
    for name, line in settings.pick("rebuild_cron", "audit_cron").items():
        try:
            dg.ScheduleDefinition("tried", cron_schedule=line, job_name="any")
        except dg.DagsterInvalidDefinitionError:
            raise SettingsError(
                f'Setting {name} is not a cron line, such as "0 2 * * *" for two each night.'
            ) from None


def resources(namespace: Namespace, loaded: Settings) -> dict[str, Any]:
    """`loaded` are the values that the launchpad shows."""
    groups = {namespace.name(f"mm_{name}"): _launchpad(name, loaded) for name in GROUPS}
    handover = dg.IOManagerDefinition(lambda _: _Handover(namespace))
    return groups | {namespace.name(RELEASE): handover}


def launchpad_keys(namespace: Namespace) -> set[str]:
    return {namespace.name(f"mm_{name}") for name in GROUPS}


def run_settings(run: dg.DagsterRun, namespace: Namespace) -> Resolved:
    """From the run and not the resources, whose defaults are as old as the code location."""
    typed: Any = run.run_config.get("resources") or {}
    configs = ((typed.get(key) or {}).get("config") or {} for key in launchpad_keys(namespace))
    given = {name: value for one in configs for name, value in one.items()}
    return namespace.resolve(None if AUTOMATIC_TAG in run.tags and not given else given)


def _launchpad(group: str, loaded: Settings) -> dg.ResourceDefinition:
    """Its fields take any type, so that the settings judge a value."""
    fields = {}
    for name, value in loaded.pick(*GROUPS[group].model_fields).items():
        shown = "" if value in (None, {}) else value  # The launchpad would hide those.
        fields[name] = dg.Field(dg.Any, default_value=shown, description=describe(name))
    description = f"The {group} settings. One left out keeps its value; an empty one is unset."
    return dg.ResourceDefinition(
        lambda context: context.resource_config, fields, description=description
    )
