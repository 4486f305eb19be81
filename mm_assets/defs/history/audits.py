"""Checks' results that come from elsewhere than their own step."""

from collections.abc import Iterable, Iterator

import dagster as dg
from dagster._core.definitions.asset_checks.asset_check_evaluation import (
    AssetCheckEvaluationTargetMaterializationData,
)
from dagster._core.storage.asset_check_execution_record import (
    COMPLETED_ASSET_CHECK_EXECUTION_RECORD_STATUSES,
)

from mm_assets.defs.history.metadata import outcome
from mm_assets.defs.site import Site
from mm_assets.lineage.audit.verdicts import AuditVerdict
from mm_assets.lineage.checks import Offender, Verdict
from mm_assets.wording import counted


def as_verdict(audit: AuditVerdict) -> Verdict:
    if not audit.faults:
        return Verdict(f"The audit found no fault in {counted(audit.files, 'file')}.")
    return Verdict(
        f"The audit found {counted(audit.count, 'fault')}: {' '.join(audit.faults[0])}. "
        "A build repairs what it can make again.",
        [Offender(*fault) for fault in audit.faults],
    )


def evaluation(
    instance: dg.DagsterInstance, site: Site, check: str, verdict: Verdict
) -> dg.AssetCheckEvaluation:
    key = site.key("cache_release")
    return dg.AssetCheckEvaluation(
        key, check, target_materialization_data=_target(instance, key), **outcome(lambda: verdict)
    )


def last_evaluations(
    instance: dg.DagsterInstance, checks: Iterable[dg.AssetCheckKey]
) -> Iterator[dg.AssetCheckEvaluation]:
    """To be said again by a run that changed nothing."""
    for check in sorted(checks):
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
