"""The chain of receipts behind a report's samples, one link for each stage."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from mm_assets.pipeline.steps import cache_release, split_manifest
from mm_assets.report.subject import Subject
from mm_assets.settings import Settings
from mm_assets.store.receipts import RunInfo


@dataclass(frozen=True)
class Link:
    stage: str
    receipts: int
    bytes: int
    seconds: float
    finished_at: datetime
    runs: Sequence[str]
    devices: Sequence[str]


def links(subject: Subject) -> list[Link]:
    """In the order of the asset graph. A stage that has not run has none."""
    by_stage = {
        stage: [partition.receipts[stage] for partition in subject.partitions]
        for stage in subject.partitions[0].receipts
    }
    provenance, name = subject.provenance, split_manifest.NAME
    if provenance:
        by_stage[name] = [subject.store.receipt(name, provenance.store_receipts[name])]
    found = [
        _link(
            stage,
            [receipt.run_info for receipt in receipts],
            sum(file.size for file in {f for r in receipts for f in r.outputs.values()}),
        )
        for stage, receipts in by_stage.items()
    ]
    return [*found, _link(cache_release.NAME, [provenance.run_info], 0)] if provenance else found


def chosen_settings(settings: Settings) -> dict[str, Any]:
    """Those that are not at their defaults. The store's place is no part of what it holds."""
    return settings.model_dump(exclude={"store"}, exclude_defaults=True)


def _link(stage: str, runs: Sequence[RunInfo], size: int) -> Link:
    newest_first = sorted(runs, key=lambda run_info: run_info.finished_at, reverse=True)
    return Link(
        stage=stage,
        receipts=len(runs),
        bytes=size,
        seconds=sum(run_info.seconds for run_info in runs),
        finished_at=newest_first[0].finished_at,
        runs=list(dict.fromkeys(run_info.run_id for run_info in newest_first)),
        devices=sorted({run_info.device for run_info in runs}),
    )
