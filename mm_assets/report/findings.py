"""The few lines at the top of a report that say whether the data looks right."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import pyarrow.compute as pc

from mm_assets.lineage.checks import REJECT_RATE_WARNING
from mm_assets.lineage.leaks import Leaks
from mm_assets.pipeline.warnings import build_warnings, release_notices, split_warnings
from mm_assets.report.census import Census
from mm_assets.report.listing import Listing
from mm_assets.report.subject import Subject
from mm_assets.report.wording import percent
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


def findings(subject: Subject, listing: Listing, leaks: Leaks | None) -> list[Finding]:
    """Warnings first. `leaks` is None if they have not been looked for."""
    census = listing.census
    found = [*_of_build(subject), _of_rejects(census), *_of_left_out(listing)]
    if census.total.rows:
        found += [*_of_splits(listing, leaks), *_of_samples(subject, census)]
    return sorted(found, key=lambda finding: _LEVELS.index(finding.level))


def _of_build(subject: Subject) -> Iterator[Finding]:
    if subject.caveat:
        yield Finding("warning", "This page may not match the source", subject.caveat)
    summary = subject.summary
    warnings = build_warnings(subject.inputs, subject.partitions, subject.skipped)
    for warning in (*warnings, *split_warnings(summary)):
        yield Finding("warning", warning.title, warning.detail)
    if subject.inputs.settings.max_source_shards:
        detail = f"max_source_shards limits it to {counted(subject.shards, 'shard')}."
        yield Finding("warning", "This is a trial build", detail, "provenance")
    untrained = subject.contracts["tokenizer"].details.get("untrained", False)
    for title, detail in release_notices(summary, untrained):
        yield Finding("warning", title, detail)


def _of_rejects(census: Census) -> Finding:
    total = census.total
    if not total.rows:
        fates = {"rejected": total.rejected, "left out": total.left_out}
        fate = " or ".join(name for name, rows in fates.items() if rows)
        cause = f"Every row was {fate}." if fate else "The shards hold no rows."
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


def _of_left_out(listing: Listing) -> Iterator[Finding]:
    census = listing.census
    if hidden := listing.hidden_samples:
        detail = 'They are counted here, and not shown. Run "mm-assets build" to leave them out.'
        yield Finding("warning", f"{counted(hidden, 'sample')} excluded since", detail)
    if rows := census.left_out.num_rows:
        reasons = ", ".join(f"{n:,} {why}" for why, n in tally(census.left_out["reason"]).items())
        yield Finding("note", f"{counted(rows, 'row')} left out", f"{reasons}.", "left-out")


def _of_splits(listing: Listing, leaks: Leaks | None) -> Iterator[Finding]:
    census, shown = listing.census, ~listing.hidden[listing.positions["samples"]]
    is_held_out = pc.not_equal(census.total.samples["split"], "train").to_numpy()
    held_out = counted(int((is_held_out & shown).sum()), "held-out row")
    if leaks is None:
        detail = f"The search compares the {held_out} with all of train, which takes a while."
        yield Finding("note", "Look for leaks", detail, "leaks")
    elif leaks.found:
        detail = "A question, or its picture or clip, is also in train."
        yield Finding("warning", f"Leaks in {len(leaks.found):,} of {held_out}", detail, "leaks")
    elif leaks.unconfirmed:
        detail = "The source is out of reach, so near-copies could not be looked for."
        yield Finding("note", f"No exact copy of the {held_out} is in train", detail, "leaks")
    else:
        detail = f"No question, picture or clip of the {held_out} is in train."
        yield Finding("fine", "No leak found", detail, "leaks")
    for split, rows in census.total.splits.items():
        without = [one.name for one in census.configs if one.rows and not one.splits[split]]
        if not rows:
            yield Finding("note", f"The {split} split is empty", "No config has a row in it.")
        elif without:
            title = f"No {split} rows in {counted(len(without), 'config')}"
            yield Finding("note", title, f"{some(without)}.", "configs")


def _of_samples(subject: Subject, census: Census) -> Iterator[Finding]:
    total = census.total
    if census.duplicates and not subject.inputs.settings.drop_duplicates:
        detail = "drop_duplicates=true leaves them out."
        yield Finding("note", counted(census.duplicates, "repeated sample"), detail)
    elif census.duplicates is not None:
        yield Finding(
            "fine", "No sample is repeated", "All differ in their text, pictures or clips."
        )
    if shrunk := pc.sum(pc.less(total.samples["selected_cap"], subject.caps[-1])).as_py():
        title = f"{counted(shrunk, 'sample')} shrunk to fit ({percent(shrunk / total.rows)})"
        detail = "Their pictures took a lower cap, to stay within max_sequence_length."
        yield Finding("note", title, detail, "shapes")
    elif not any(
        one.kind == "frames_differ"
        for one in build_warnings(subject.inputs, subject.partitions, {})
    ):
        detail = f"The longest has {total.longest:,} tokens."
        yield Finding("fine", "No sample was shrunk to fit", detail, "shapes")
