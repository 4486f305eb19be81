"""The few lines at the top of a report that say what is worth a look."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import pyarrow.compute as pc

from mm_assets.lineage.checks import REJECT_RATE_WARNING
from mm_assets.pipeline.warnings import build_warnings, release_notices, split_warnings
from mm_assets.report.census import Census
from mm_assets.report.subject import Subject
from mm_assets.report.wording import percent
from mm_assets.store.formats.tables import tally
from mm_assets.wording import counted, some


@dataclass(frozen=True)
class Finding:
    level: Literal["warning", "note"]
    title: str
    detail: str
    section: str | None = None
    """The part of the page that says more."""


def findings(subject: Subject, census: Census) -> list[Finding]:
    """Warnings first."""
    found = [*_of_build(subject), *_of_absent_rows(census)]
    found += _of_samples(subject, census) if census.total.rows else ()
    return sorted(found, key=lambda finding: finding.level != "warning")


def _of_build(subject: Subject) -> Iterator[Finding]:
    if subject.caveat:
        yield Finding("warning", "This page may not match the source", subject.caveat)
    summary = subject.provenance.summary if subject.provenance else {}
    warnings = build_warnings(subject.inputs, subject.partitions, subject.skipped)
    for warning in (*warnings, *split_warnings(summary)):
        yield Finding("warning", warning.title, warning.detail)
    if subject.inputs.settings.max_source_shards:
        detail = f"max_source_shards limits it to {counted(subject.shards, 'shard')}."
        yield Finding("warning", "This is a trial build", detail, "provenance")
    untrained = subject.contracts["tokenizer"].details.get("untrained", False)
    for title, detail in release_notices(summary, untrained):
        yield Finding("warning", title, detail)


def _of_absent_rows(census: Census) -> Iterator[Finding]:
    total = census.total
    worst = sorted(census.configs, key=lambda config: -config.reject_rate)
    if not total.rows:
        cause = "Every row was rejected." if total.rejected else "The shards hold no rows."
        yield Finding("warning", "There are no samples", cause, "rejects")
    elif high := [config for config in worst if config.reject_rate > REJECT_RATE_WARNING]:
        title = f"{counted(total.rejected, 'row')} rejected ({percent(total.reject_rate)})"
        names = some([f"{config.name} ({percent(config.reject_rate)})" for config in high])
        detail = f"Losing over {REJECT_RATE_WARNING:.0%}: {names}."
        yield Finding("warning", title, detail, "rejects")
    if rows := census.left_out.num_rows:
        reasons = ", ".join(f"{n:,} {why}" for why, n in tally(census.left_out["reason"]).items())
        yield Finding("note", f"{counted(rows, 'row')} left out", f"{reasons}.", "left-out")


def _of_samples(subject: Subject, census: Census) -> Iterator[Finding]:
    total = census.total
    if leaks := len(census.leaks.found):
        held_out = total.rows - total.splits["train"]
        title = f"Leaks in {leaks:,} of {counted(held_out, 'held-out row')}"
        yield Finding("warning", title, "A question or its picture is also in train.", "leaks")
    for split in (split for split, rows in total.splits.items() if not rows):
        yield Finding("note", f"The {split} split is empty", "No config has a row in it.")
    if census.duplicates and not subject.inputs.settings.drop_duplicates:
        detail = "drop_duplicates=true leaves them out."
        yield Finding("note", counted(census.duplicates, "repeated sample"), detail)
    if shrunk := pc.sum(pc.less(total.samples["selected_cap"], subject.caps[-1])).as_py():
        title = f"{counted(shrunk, 'sample')} shrunk to fit ({percent(shrunk / total.rows)})"
        detail = "Their pictures took a lower cap, to stay within max_sequence_length."
        yield Finding("note", title, detail, "shapes")
