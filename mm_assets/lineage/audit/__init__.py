"""Proves that a release is whole and consistent, and says whether its inputs have moved on."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from mm_assets.errors import MMAssetsError, SettingsError, StoreError
from mm_assets.lineage.audit.accounting import check_accounting
from mm_assets.lineage.audit.alignment import check_alignment
from mm_assets.lineage.audit.drift import (
    State,
    model_drift,
    settings_today,
    source_drift,
    summed_up,
)
from mm_assets.lineage.audit.evidence import Evidence, choose_release, gather
from mm_assets.lineage.audit.faults import Fault, Faults
from mm_assets.lineage.audit.links import check_links
from mm_assets.lineage.audit.placements import check_placements
from mm_assets.lineage.audit.verdicts import AuditVerdict, leave_verdict
from mm_assets.lineage.takedown.remains import ExclusionAudit, audit_exclusions
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.steps import proof
from mm_assets.store import exclusions
from mm_assets.store.records import Damaged, WhoAndWhen
from mm_assets.store.releases import current_id, release_name
from mm_assets.store.store import REFERENCES, Store
from mm_assets.wording import counted

DEEP = "deep audit"
"""The name of the fault that says why no sample could be made again."""
DEEP_SAMPLES = 32
_FAULTS_KEPT = 200


@dataclass(frozen=True)
class AuditReport:
    release: str | None
    """None if the store is too damaged to name one."""
    faults: tuple[Fault, ...]
    files_checked: int
    source: State = "not checked"
    model: State = "not checked"
    drift: tuple[str, ...] = ()
    """What has changed in the source or the model, or why one is out of reach."""
    samples_remade: int = 0
    proof: Mapping[str, Any] | None = None
    """What was measured before the first picture was encoded. None if the release has no proof."""
    excluded: ExclusionAudit | None = None
    """What the whole store still holds of excluded content. None if nothing is excluded."""

    @property
    def passed(self) -> bool:
        return not self.faults

    @property
    def damage(self) -> tuple[Fault, ...]:
        """The faults of the store, which a deep audit that could not start is not."""
        return tuple(fault for fault in self.faults if fault.name != DEEP)

    def verdict(self) -> AuditVerdict:
        return AuditVerdict(
            **dict(WhoAndWhen.now()),
            release=self.release or "",
            files=self.files_checked,
            count=len(self.damage),
            faults=[(one.name, one.fault) for one in self.damage[:_FAULTS_KEPT]],
        )


def audit(
    store: str,
    release: str | None = None,
    *,
    deep: bool = False,
    samples: int = DEEP_SAMPLES,
    seed: int = 0,
    drift: bool = True,
    flags: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> AuditReport:
    """Damage is in the report. Raises `StoreError` only if there is no such store or release.

    `flags` are settings that say where things are now: `source`, `overlay`, `image_root`,
    `model`, `teacher_model`, `reference_model` and `device`.
    """
    if samples < 1:
        raise SettingsError(f"A deep audit needs at least 1 sample, not {samples}.")
    opened, progress = Store(store), progress or Progress()
    if not opened.damage:
        opened.require_marker()
    release_id, evidence, checked, faults = _examine(opened, release, progress)
    if release_id is None:
        return AuditReport(None, faults.sorted(), checked)
    excluded = None
    try:
        excluded = audit_exclusions(opened, release_id)
    except (StoreError, OSError) as error:
        if not faults.sorted():
            faults.add(exclusions.FOLDER, f"cannot be checked: {str(error).rstrip('.')}")
    # Damage makes a file untraceable, and has been named.
    if excluded and not faults.sorted():
        faults.add_each(
            exclusions.FOLDER,
            "lists purged content, which these files may hold",
            excluded.despite_purge,
        )
    if excluded and excluded.samples_listed:
        listed = counted(excluded.samples_listed, "excluded sample")
        faults.add(release_name(release_id), f"lists {listed}, so it does not open")
    report = AuditReport(release_id, faults.sorted(), checked, excluded=excluded)
    _leave(opened, report)
    if evidence is None:
        return replace(report, source="unknown", model="unknown")
    with suppress(KeyError, Damaged):  # Not every release has one.
        proven = evidence.receipt(proof.NAME)
        version = {"transformers": proven.spec.inputs.get("transformers")}
        report = replace(report, proof=proven.summary | version)
    today = settings_today(opened, evidence.provenance, flags or {})
    if drift:
        source, of_source = summed_up(source_drift(evidence, today))
        model, of_model = summed_up(model_drift(evidence, today))
        report = replace(report, source=source, model=model, drift=of_source + of_model)
    if deep and report.passed:
        from mm_assets.lineage.audit.deep import remake

        remade = 0
        try:
            remade = remake(evidence, today, samples, seed, faults, progress.say)
        except MMAssetsError as error:
            faults.add(DEEP, f"could not be run: {str(error).rstrip('.')}")
        report = replace(report, faults=faults.sorted(), samples_remade=remade)
        _leave(opened, report)
    return report


def _examine(
    store: Store, wanted: str | None, progress: Progress
) -> tuple[str | None, Evidence | None, int, Faults]:
    faults, references = Faults(), store.files.list(REFERENCES)
    if (release_id := choose_release(store, wanted, faults)) is None:
        return None, None, 2, faults
    evidence, checked = gather(store, release_id, faults, progress)
    if evidence:
        for check in (check_accounting, check_placements, check_links, check_alignment):
            with faults.catching(release_name(release_id)):
                check(evidence, faults)
    # An audit takes no lock, so `gc` may have moved entries and deleted their segments meanwhile.
    if faults.sorted() and not references.items() <= store.files.list(REFERENCES).items():
        return _examine(store, wanted, progress)
    return release_id, evidence, checked, faults


def _leave(store: Store, report: AuditReport) -> None:
    with suppress(StoreError):
        if not store.damage and report.release and report.release == current_id(store):
            leave_verdict(store, report.verdict())
