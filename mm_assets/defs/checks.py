"""The asset checks: `lineage/checks.py`, as Dagster shows it."""

import re
from collections.abc import Callable, Collection, Iterator
from functools import cache
from typing import Any

import dagster as dg
from dagster._core.definitions.asset_checks.asset_check_evaluation import (
    AssetCheckEvaluationTargetMaterializationData,
)
from dagster._core.storage.asset_check_execution_record import (
    COMPLETED_ASSET_CHECK_EXECUTION_RECORD_STATUSES,
)

from mm_assets.defs.history.metadata import table
from mm_assets.defs.namespace import Namespace
from mm_assets.errors import MMAssetsError, StoreError
from mm_assets.lineage import checks
from mm_assets.lineage.audit import audit
from mm_assets.lineage.audit.verdicts import AuditVerdict
from mm_assets.lineage.checks import Offender, Published, Verdict
from mm_assets.pipeline.inputs import Inputs
from mm_assets.report.wording import code_span
from mm_assets.settings import Settings
from mm_assets.settings.advice import IN_DAGSTER
from mm_assets.store.releases import find_id, readable_current
from mm_assets.store.store import Store
from mm_assets.wording import counted

CHECKS = {
    "reject_rate": "split_manifest",
    "row_accounting": "cache_release",
    "split_integrity": "cache_release",
    "held_out_leaks": "cache_release",
    "contract_agreement": "cache_release",
    "audit": "cache_release",
    "release_freshness": "cache_release",
}
"""The asset that each function of `lineage/checks.py` judges."""
DATA_VERSION = "dagster/data_version"
_LISTED = 200
# A description is shown as Markdown, and may name a config or a file.
_MARKDOWN = re.compile(r"[\\`*\[\]<>~&@\n]|://|www\.|\b_|_\b|^\W")


def run_checks(
    instance: dg.DagsterInstance,
    namespace: Namespace,
    settings: Settings,
    names: Collection[str],
    built_by: str | None = None,
) -> Iterator[dg.AssetCheckEvaluation]:
    """With `built_by`, the run that published the release, what that run checked is not redone."""
    store = Store(settings.store)

    @cache
    def published() -> Published:
        found = Published(store, find_id(store, None))
        found.gated = found.provenance.run_info.run_id == built_by
        return found

    def judge(name: str) -> Verdict:
        if name == "reject_rate":
            if not (shown := namespace.shown(instance, "split_manifest")):
                raise StoreError("There is no manifest yet. Materialize split_manifest.")
            manifest = store.receipt("split_manifest", shown["receipt"])
            return checks.reject_rate(store, manifest, settings.max_reject_fraction)
        if name == "release_freshness":
            return _freshness(published(), namespace)
        if name == "audit" and not built_by:
            return as_verdict(audit(settings.store, drift=False).verdict())
        check: Callable[[Published], Verdict] = getattr(checks, name)
        return check(published())

    for name in filter(names.__contains__, CHECKS):
        try:
            verdict = judge(name)
        except StoreError as error:
            verdict = Verdict(str(error), [Offender(CHECKS[name], "cannot be read")])
        yield evaluation(instance, namespace, store, name, verdict)


def _freshness(published: Published, namespace: Namespace) -> Verdict:
    """Against what the automation would build."""
    try:
        settings = namespace.resolve({"store": published.store.location}).settings
        return checks.release_freshness(published, Inputs(settings, fetch=False))
    except MMAssetsError as error:
        unknown = Offender(published.release.id, "cannot be compared with its source and model")
        return Verdict(f"Freshness is unknown. {error}", [unknown], warning=True)


def as_verdict(found: AuditVerdict) -> Verdict:
    if not found.faults:
        return Verdict(f"The audit found no fault in {counted(found.files, 'file')}.")
    return Verdict(
        f"The audit found {counted(found.count, 'fault')}: {' '.join(found.faults[0])}. "
        "A build repairs what it can make again.",
        [Offender(*fault) for fault in found.faults],
    )


def evaluation(
    instance: dg.DagsterInstance, namespace: Namespace, store: Store, check: str, verdict: Verdict
) -> dg.AssetCheckEvaluation:
    key, summary = namespace.key(CHECKS[check]), IN_DAGSTER.reword(verdict.summary, store.location)
    listed = [
        (one.id, IN_DAGSTER.reword(one.why, store.location)) for one in verdict.offenders[:_LISTED]
    ]
    return dg.AssetCheckEvaluation(
        key,
        check,
        passed=not listed,
        description=code_span(summary) if _MARKDOWN.search(summary) else summary,
        severity=dg.AssetCheckSeverity.WARN if verdict.warning else dg.AssetCheckSeverity.ERROR,
        target_materialization_data=_target(instance, key),
        metadata={
            "summary": summary,
            "offending": dg.MetadataValue.int(len(verdict.offenders)),
            **({"offending_ids": table(["id", "why"], listed)} if listed else {}),
        },
    )


def last_evaluations(
    instance: dg.DagsterInstance, namespace: Namespace, assets: Collection[str]
) -> Iterator[dg.AssetCheckEvaluation]:
    """To be said again of assets that have not changed, whose checks would look failed or unrun."""
    for name in (name for name, asset in CHECKS.items() if asset in assets):
        if last := _standing(instance, namespace, name):
            target = _target(instance, key := namespace.key(CHECKS[name]))
            yield dg.AssetCheckEvaluation(
                key, name, last.passed, last.metadata, target, last.severity, last.description
            )


def lacking_checks(instance: dg.DagsterInstance, namespace: Namespace, store: Store) -> list[str]:
    """Those that the current release is shown without, as after a purge or a rollback."""
    current = readable_current(store)
    if not current or namespace.shown(instance, "cache_release").get("release") != current[0].id:
        return []
    return [name for name in CHECKS if not _standing(instance, namespace, name)]


def run_lacking_checks(
    instance: dg.DagsterInstance, namespace: Namespace, store: Store
) -> Iterator[dg.AssetCheckEvaluation]:
    """As the run that published the release would have, so with no audit of every byte."""
    if (names := lacking_checks(instance, namespace, store)) and (now := readable_current(store)):
        settings = now[1].as_settings(store.location)
        yield from run_checks(instance, namespace, settings, names, now[1].run_info.run_id)


def _standing(
    instance: dg.DagsterInstance, namespace: Namespace, name: str
) -> dg.AssetCheckEvaluation | None:
    """A check's last result, unless it judged another version of the asset than is shown.

    That of `release_freshness` also lapses when the exclusions change.
    """

    def version(asset: dg.AssetKey, **which: Any) -> str | None:
        records = instance.fetch_materializations(dg.AssetRecordsFilter(asset, **which), 1).records
        made = records[0].asset_materialization if records else None
        return (made.tags or {}).get(DATA_VERSION) if made else None

    key, exclusions = namespace.key(CHECKS[name]), namespace.key("exclusions")
    for record in instance.event_log_storage.get_asset_check_execution_history(
        dg.AssetCheckKey(key, name), 1, status=COMPLETED_ASSET_CHECK_EXECUTION_RECORD_STATUSES
    ):
        judged = (last := record.evaluation) and last.target_materialization_data
        if not judged or version(key, storage_ids=[judged.storage_id]) != version(key):
            return None
        if name != "release_freshness":
            return last
        when = record.event.timestamp if record.event else None
        if version(exclusions, before_timestamp=when) == version(exclusions):
            return last
    return None


def _target(
    instance: dg.DagsterInstance, key: dg.AssetKey
) -> AssetCheckEvaluationTargetMaterializationData | None:
    """The latest materialization, or the asset's page would pass over the result."""
    for record in instance.fetch_materializations(key, 1).records:
        return AssetCheckEvaluationTargetMaterializationData(
            storage_id=record.storage_id, run_id=record.run_id, timestamp=record.timestamp
        )
    return None
