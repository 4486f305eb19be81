"""The asset checks: `lineage/checks.py`, as Dagster shows it."""

from collections.abc import Callable, Collection, Iterator
from functools import cache, partial

import dagster as dg

from mm_assets.defs.history.evaluations import CHECKS, as_verdict, evaluation
from mm_assets.defs.namespace import Namespace
from mm_assets.errors import MMAssetsError, StoreError
from mm_assets.lineage import checks
from mm_assets.lineage.checks import Offender, Published, Verdict
from mm_assets.pipeline.inputs import Inputs
from mm_assets.settings import Settings
from mm_assets.store.releases import find_id
from mm_assets.store.store import Store


def check_specs(namespace: Namespace) -> list[dg.AssetCheckSpec]:
    return [
        dg.AssetCheckSpec(
            name, asset=namespace.key(asset), description=getattr(checks, name).__doc__
        )
        for name, asset in CHECKS.items()
    ]


def run_checks(
    instance: dg.DagsterInstance,
    namespace: Namespace,
    settings: Settings,
    names: Collection[str],
    built_by: str | None = None,
) -> Iterator[dg.AssetCheckEvaluation]:
    """`built_by` is the run that has just built the release, and so need not audit all of it."""
    store = Store(settings.store)

    @cache
    def published() -> Published:
        found = Published(store, find_id(store, None))
        found.gated = found.provenance.run_info.run_id == built_by
        return found

    def verdict(name: str) -> Verdict:
        if name == "reject_rate":
            return _reject_rate(instance, namespace, store, settings)
        if name == "release_freshness":
            return freshness(published(), namespace)
        if name == "audit" and not built_by:
            from mm_assets.lineage.audit import audit

            return as_verdict(audit(settings.store, drift=False).verdict())
        check: Callable[[Published], Verdict] = getattr(checks, name)
        return check(published())

    for name in filter(names.__contains__, CHECKS):
        yield evaluation(instance, namespace, name, partial(verdict, name))


def freshness(published: Published, namespace: Namespace) -> Verdict:
    """Against what the automation would build."""
    try:
        settings = namespace.resolve({"store": published.store.location}).settings
        return checks.release_freshness(published, Inputs(settings, fetch=False))
    except MMAssetsError as error:
        unknown = Offender(published.release.id, "cannot be compared with its source and model")
        return Verdict(f"Freshness is unknown. {error}", [unknown], warning=True)


def _reject_rate(
    instance: dg.DagsterInstance, namespace: Namespace, store: Store, settings: Settings
) -> Verdict:
    event = instance.get_latest_materialization_event(namespace.key("split_manifest"))
    if not (made := event and event.asset_materialization):
        raise StoreError("There is no manifest yet. Materialize split_manifest.")
    manifest = store.receipt("split_manifest", str(made.metadata["receipt"].value))
    return checks.reject_rate(store, manifest, settings.max_reject_fraction)
