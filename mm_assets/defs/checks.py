"""The asset checks: `lineage/checks.py`, as Dagster shows it. They take no lock."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import dagster as dg

from mm_assets.defs.history.audits import as_verdict
from mm_assets.defs.history.metadata import outcome
from mm_assets.defs.resources import SETTINGS, as_failure
from mm_assets.defs.site import Site
from mm_assets.errors import MMAssetsError, StoreError
from mm_assets.lineage import checks
from mm_assets.lineage.checks import Offender, Published, Verdict
from mm_assets.pipeline.inputs import Inputs
from mm_assets.settings import Settings
from mm_assets.store.releases import find_id
from mm_assets.store.store import Store

_OF_RELEASE: list[Callable[[Published], Verdict]] = [
    checks.row_accounting,
    checks.split_integrity,
    checks.held_out_leaks,
    checks.contract_agreement,
    checks.audit,
]
_Results = Iterator[dg.AssetCheckResult]


def asset_checks(site: Site) -> list[dg.AssetChecksDefinition]:
    def specs(asset: str, *found: Callable[..., Verdict]) -> list[dg.AssetCheckSpec]:
        key = site.key(asset)
        return [
            dg.AssetCheckSpec(one.__name__, asset=key, description=one.__doc__) for one in found
        ]

    def settings_of(context: dg.AssetCheckExecutionContext) -> Settings:
        with as_failure("the store"):
            return getattr(context.resources, site.name(SETTINGS)).settings

    @dg.multi_asset_check(
        name=site.name("manifest_checks"),
        specs=specs("split_manifest", checks.reject_rate),
        required_resource_keys={site.name(SETTINGS)},
    )
    def manifest_checks(context: dg.AssetCheckExecutionContext) -> _Results:
        find = partial(_reject_rate, context.instance, site, settings_of(context))
        yield dg.AssetCheckResult(check_name="reject_rate", **outcome(find))

    # One step for all, since they share the manifest and a step costs more than most of them do.
    @dg.multi_asset_check(
        name=site.name("release_checks"),
        specs=specs("cache_release", *_OF_RELEASE, checks.release_freshness),
        required_resource_keys={site.name(SETTINGS)},
        can_subset=True,
    )
    def release_checks(context: dg.AssetCheckExecutionContext) -> _Results:
        settings = settings_of(context)
        building = site.key("cache_release") in context.job_def.asset_layer.executable_asset_keys

        @cache
        def published() -> Published:
            store = Store(settings.store)
            found = Published(store, find_id(store, None))
            found.gated = building and found.provenance.run_info.run_id == context.run.run_id
            return found

        finders: dict[str, Callable[..., Verdict]] = {
            one.__name__: lambda one=one: one(published()) for one in _OF_RELEASE
        }
        finders["release_freshness"] = lambda: freshness(published(), site)
        if not building:
            finders["audit"] = partial(_audit, settings.store)
        for key in sorted(context.selected_asset_check_keys):
            yield dg.AssetCheckResult(check_name=key.name, **outcome(finders[key.name]))

    return [manifest_checks, release_checks]


def freshness(published: Published, site: Site) -> Verdict:
    """Against what the automation would build."""
    try:
        settings = site.resolve({"store": published.store.location}).settings
        return checks.release_freshness(published, Inputs(settings, fetch=False))
    except MMAssetsError as error:
        unknown = Offender(published.release.id, "cannot be compared with its source and model")
        return Verdict(f"Freshness is unknown. {error}", [unknown], warning=True)


def _audit(store: str) -> Verdict:
    from mm_assets.lineage.audit import audit

    return as_verdict(audit(store, drift=False).verdict())


def _reject_rate(instance: dg.DagsterInstance, site: Site, settings: Settings) -> Verdict:
    event = instance.get_latest_materialization_event(site.key("split_manifest"))
    if not (made := event and event.asset_materialization):
        raise StoreError("There is no manifest yet. Materialize split_manifest.")
    store = Store(settings.store)
    manifest = store.receipt("split_manifest", str(made.metadata["receipt"].value))
    return checks.reject_rate(store, manifest, settings.max_reject_fraction)
