"""The few lines at the top of a report that say whether the data looks right."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import pyarrow.compute as pc

from mm_assets.lineage.checks import REJECT_RATE_WARNING
from mm_assets.pipeline.warnings import build_warnings, split_warnings
from mm_assets.report.census import Census
from mm_assets.report.subject import Subject
from mm_assets.report.wording import percent
from mm_assets.settings.fields import CAPS
from mm_assets.store.formats.tables import tally
from mm_assets.wording import counted, some

_LEVELS = ("warning", "note", "fine")


@dataclass(frozen=True)
class Finding:
    level: Literal["warning", "note", "fine"]
    title: str
    detail: str
    section: str | None = None
    """The part of the page that says more."""


def findings(subject: Subject, census: Census) -> list[Finding]:
    """Warnings first."""
    found = [*_of_build(subject), _of_rejects(census), *_of_left_out(census)]
    if census.total.rows:
        found += [_of_leaks(census), *_of_splits(census), *_of_samples(subject, census)]
    return sorted(found, key=lambda finding: _LEVELS.index(finding.level))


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
    if subject.contracts["tokenizer"].details.get("untrained"):
        detail = "Its codes are no use for training. --model swaps a real one in."
        yield Finding("warning", "The model is an untrained stand-in", detail, "provenance")
    if subject.provenance and (moved := subject.provenance.summary["groups_left_train"]):
        detail = "A setting or a file's name moved them. An earlier model may have seen them."
        yield Finding("warning", f"{counted(moved, 'group')} left train", detail)
    if subject.provenance and (joined := subject.provenance.summary.get("groups_joined_train")):
        detail = "Scores on this release and the one before cannot be compared."
        yield Finding("warning", f"{counted(joined, 'held-out group')} joined train", detail)


def _of_rejects(census: Census) -> Finding:
    total = census.total
    if not total.rows:
        cause = "Every row was rejected." if total.rejected else "The shards hold no rows."
        return Finding("warning", "There are no samples", cause, "rejects")
    if not total.rejected:
        return Finding("fine", "No row was rejected", "Every source row could be read.")
    title = f"{counted(total.rejected, 'row')} rejected ({percent(total.reject_rate)})"
    worst = sorted(census.configs, key=lambda config: -config.reject_rate)
    limit = f"{REJECT_RATE_WARNING:.0%}"
    if high := [config for config in worst if config.reject_rate > REJECT_RATE_WARNING]:
        names = some([f"{config.name} ({percent(config.reject_rate)})" for config in high])
        return Finding("warning", title, f"Losing over {limit}: {names}.", "rejects")
    return Finding("note", title, f"No config loses over {limit}.", "rejects")


def _of_left_out(census: Census) -> Iterator[Finding]:
    if rows := census.left_out.num_rows:
        reasons = ", ".join(f"{n:,} {why}" for why, n in tally(census.left_out["reason"]).items())
        yield Finding("note", f"{counted(rows, 'row')} left out", f"{reasons}.", "left-out")


def _of_leaks(census: Census) -> Finding:
    held_out = census.total.rows - census.total.splits["train"]
    if not census.leaks:
        detail = f"No question or picture of the {counted(held_out, 'held-out row')} is in train."
        return Finding("fine", "No leak found", detail, "leaks")
    where = some([f"{name} ({rows:,})" for name, rows in census.leaks_by_config.items()])
    return Finding(
        "warning",
        f"Leaks in {len(census.leaks):,} of {counted(held_out, 'held-out row')}",
        f"A question or its picture is also in train: {where}.",
        "leaks",
    )


def _of_splits(census: Census) -> Iterator[Finding]:
    for split, rows in census.total.splits.items():
        without = [c.name for c in census.configs if c.rows and not c.splits[split]]
        if not rows:
            yield Finding("note", f"The {split} split is empty", "No config has a row in it.")
        elif without:
            title = f"No {split} rows in {counted(len(without), 'config')}"
            yield Finding("note", title, f"{some(without)}.", "configs")


def _of_samples(subject: Subject, census: Census) -> Iterator[Finding]:
    samples, rows = census.samples, census.total.rows
    if repeats := census.repeats:
        detail = "Each has the same ids, labels and pictures as another."
        yield Finding("note", counted(repeats, "repeated sample"), detail)
    else:
        yield Finding("fine", "No sample is repeated", "All differ in ids, labels or pictures.")

    # The setting may be left to the model, and a receipt has what came of that.
    made = subject.partitions[0].receipts["tokenized_rows"].spec.settings
    longest = (subject.provenance.settings if subject.provenance else made)["max_sequence_length"]
    limit = f"max_sequence_length is {longest:,}"
    if shrunk := pc.sum(pc.less(samples["selected_cap"], largest_cap(subject))).as_py():
        title = f"{counted(shrunk, 'sample')} shrunk to fit ({percent(shrunk / rows)})"
        yield Finding("note", title, f"Their pictures took a lower cap, since {limit}.", "shapes")
    else:
        detail = f"The longest has {census.total.longest:,} tokens; {limit}."
        yield Finding("fine", "No sample was shrunk to fit", detail, "shapes")

    anomalies = samples["misplaced"].to_numpy()
    if count := int((anomalies > 0).sum()):
        title = f"{counted(count, 'trace')} with a problem_image column"
        yield Finding("note", title, "Role follows position, so these count as generated pictures.")


def largest_cap(subject: Subject) -> int:
    return max(cap for cap in CAPS if cap <= subject.inputs.settings.max_long_edge)
