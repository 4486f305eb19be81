"""Checks' results as Dagster events."""

from collections.abc import Callable, Collection, Iterator

import dagster as dg
from dagster._core.definitions.asset_checks.asset_check_evaluation import (
    AssetCheckEvaluationTargetMaterializationData,
)
from dagster._core.storage.asset_check_execution_record import (
    COMPLETED_ASSET_CHECK_EXECUTION_RECORD_STATUSES,
)

from mm_assets.defs.history.metadata import outcome
from mm_assets.defs.namespace import Namespace
from mm_assets.lineage.audit.verdicts import AuditVerdict
from mm_assets.lineage.checks import Offender, Verdict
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


def as_verdict(audit: AuditVerdict) -> Verdict:
    if not audit.faults:
        return Verdict(f"The audit found no fault in {counted(audit.files, 'file')}.")
    return Verdict(
        f"The audit found {counted(audit.count, 'fault')}: {' '.join(audit.faults[0])}. "
        "A build repairs what it can make again.",
        [Offender(*fault) for fault in audit.faults],
    )


def evaluation(
    instance: dg.DagsterInstance, namespace: Namespace, check: str, find: Callable[[], Verdict]
) -> dg.AssetCheckEvaluation:
    key = namespace.key(CHECKS[check])
    return dg.AssetCheckEvaluation(
        key, check, target_materialization_data=_target(instance, key), **outcome(find)
    )


def last_evaluations(
    instance: dg.DagsterInstance, namespace: Namespace, assets: Collection[str]
) -> Iterator[dg.AssetCheckEvaluation]:
    """To be said again of assets that have not changed, whose checks would look failed or unrun."""
    for name in (name for name, asset in CHECKS.items() if asset in assets):
        check = dg.AssetCheckKey(namespace.key(CHECKS[name]), name)
        records = instance.event_log_storage.get_asset_check_execution_history(
            check, 1, status=COMPLETED_ASSET_CHECK_EXECUTION_RECORD_STATUSES
        )
        for last in filter(None, (record.evaluation for record in records)):
            yield dg.AssetCheckEvaluation(
                check.asset_key,
                check.name,
                last.passed,
                last.metadata,
                _target(instance, check.asset_key),
                last.severity,
                last.description,
            )


def _target(
    instance: dg.DagsterInstance, key: dg.AssetKey
) -> AssetCheckEvaluationTargetMaterializationData | None:
    """The latest materialization, or the asset's page would pass over the result."""
    for record in instance.fetch_materializations(key, 1).records:
        return AssetCheckEvaluationTargetMaterializationData(
            storage_id=record.storage_id, run_id=record.run_id, timestamp=record.timestamp
        )
    return None
