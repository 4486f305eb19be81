"""An audit's verdict, as a check on `cache_release`."""

import dagster as dg
from dagster._core.definitions.asset_checks.asset_check_evaluation import (
    AssetCheckEvaluationTargetMaterializationData,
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
    """Of the latest materialization, or the asset's page would pass over it."""
    key, target = site.key("cache_release"), None
    for record in instance.fetch_materializations(key, 1).records:
        target = AssetCheckEvaluationTargetMaterializationData(
            storage_id=record.storage_id, run_id=record.run_id, timestamp=record.timestamp
        )
    return dg.AssetCheckEvaluation(
        key, check, target_materialization_data=target, **outcome(lambda: verdict)
    )
