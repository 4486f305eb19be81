"""The asset checks: `lineage/checks.py`, as Dagster shows it. They take no lock."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import dagster as dg

from mm_assets.defs.history.metadata import table
from mm_assets.defs.resources import SETTINGS
from mm_assets.errors import MMAssetsError, StoreError
from mm_assets.lineage import checks
from mm_assets.lineage.checks import Offender, Published, Verdict
from mm_assets.pipeline.inputs import Inputs
from mm_assets.settings import Settings
from mm_assets.store.releases import find_id
from mm_assets.store.store import Store

_LISTED = 200
_OF_RELEASE: list[Callable[[Published], Verdict]] = [
    checks.row_accounting,
    checks.split_integrity,
    checks.held_out_leaks,
    checks.contract_agreement,
]


def _spec(check: Callable[..., Verdict], asset: str) -> dg.AssetCheckSpec:
    return dg.AssetCheckSpec(check.__name__, asset=asset, description=check.__doc__)


@dg.multi_asset_check(
    specs=[_spec(checks.reject_rate, "split_manifest")], required_resource_keys={SETTINGS}
)
def manifest_checks(context: dg.AssetCheckExecutionContext) -> Iterator[dg.AssetCheckResult]:
    settings = _settings(context)

    def find() -> Verdict:
        key = _last_metadata(context.instance, "split_manifest", "receipt")
        if key is None:
            raise StoreError("There is no manifest yet. Materialize split_manifest.")
        store = Store(settings.store)
        manifest = store.receipt("split_manifest", key)
        return checks.reject_rate(store, manifest, settings.max_reject_fraction)

    yield dg.AssetCheckResult(check_name="reject_rate", **outcome(find))


# One step for all, since they share the manifest and a step costs more than most of them do.
@dg.multi_asset_check(
    specs=[
        *(_spec(check, "cache_release") for check in _OF_RELEASE),
        _spec(checks.release_freshness, "cache_release"),
    ],
    required_resource_keys={SETTINGS},
    can_subset=True,
)
def release_checks(context: dg.AssetCheckExecutionContext) -> Iterator[dg.AssetCheckResult]:
    settings = _settings(context)

    @cache
    def published() -> Published:
        # A trial's release lies beside the current one.
        made = _last_metadata(context.instance, "cache_release", "release")
        store = Store(settings.store)
        return Published(store, find_id(store, made))

    finders = {check.__name__: lambda check=check: check(published()) for check in _OF_RELEASE}
    for key in sorted(context.selected_asset_check_keys):
        if key.name in finders:
            found = outcome(finders[key.name])
        else:
            found = outcome(lambda: freshness(published(), settings))
        yield dg.AssetCheckResult(check_name=key.name, **found)


def freshness(published: Published, settings: Settings) -> Verdict:
    try:
        return checks.release_freshness(published, Inputs(settings, fetch=False))
    except MMAssetsError as error:
        unknown = Offender(published.release.id, "cannot be compared with its source and model")
        return Verdict(f"Freshness is unknown. {error}", [unknown], warning=True)


def outcome(find: Callable[[], Verdict]) -> dict[str, Any]:
    """The fields that a check's result and its evaluation share."""
    try:
        verdict = find()
    except StoreError as error:
        return {"passed": False, "description": str(error), "metadata": {}}
    listed = [(offender.id, offender.why) for offender in verdict.offenders[:_LISTED]]
    return {
        "passed": not verdict.offenders,
        "description": verdict.summary,
        "severity": dg.AssetCheckSeverity.WARN if verdict.warning else dg.AssetCheckSeverity.ERROR,
        "metadata": {
            "offending": dg.MetadataValue.int(len(verdict.offenders)),
            **({"offending_ids": table(["id", "why"], listed)} if listed else {}),
        },
    }


def _settings(context: dg.AssetCheckExecutionContext) -> Settings:
    return getattr(context.resources, SETTINGS).settings


def _last_metadata(instance: dg.DagsterInstance, asset: str, name: str) -> str | None:
    event = instance.get_latest_materialization_event(dg.AssetKey(asset))
    made = event and event.asset_materialization
    return str(made.metadata[name].value) if made and name in made.metadata else None


CHECKS = [manifest_checks, release_checks]
