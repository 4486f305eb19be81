"""Gathers a report's parts, and writes the page."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mm_assets.errors import SettingsError
from mm_assets.lineage.leaks import Leaks
from mm_assets.pipeline.progress import Progress
from mm_assets.report import plots
from mm_assets.report.choice import Choice
from mm_assets.report.entries import Entry, originals, read_entries
from mm_assets.report.findings import Finding, findings
from mm_assets.report.gallery import draw_samples, make_gallery
from mm_assets.report.listing import Kind, Listing
from mm_assets.report.pairs import leak_pairs, overlap_pairs
from mm_assets.report.rendering import render
from mm_assets.report.searching import Search
from mm_assets.report.subject import Subject, find_subject
from mm_assets.store.formats.tables import tally
from mm_assets.store.releases import current_id
from mm_assets.store.store import Store

_DRAWN, _MOST_SAMPLES, _OF_A_REASON, _LISTED_ROWS = 12, 24, 3, 2000


@dataclass(frozen=True)
class Report:
    path: str
    bytes: int
    release: str | None
    """None for unreleased work."""
    rows: int
    rejected: int
    leaks: int
    findings: Sequence[Finding]
    left_out: int
    chosen: int | None
    """How many rows of any kind fit the user's choice, if there is one."""


def write_report(
    store: str,
    output: Path,
    release: str | None = None,
    progress: Progress | None = None,
    choice: Choice | None = None,
    samples: int | None = None,
) -> Report:
    """Of `release`, or else of what the last build made, released or not."""
    subject, choice = find_subject(Store.existing(store), release, progress), choice or Choice()
    subject.require_tokenized()
    choice.require_known(subject)
    search = Search(listing := Listing(subject))
    census, count, leaks = listing.census, samples or _MOST_SAMPLES, listing.leaks()
    found, shown = search.find(choice), overview(subject, listing, leaks)
    asked, overlaps, leaking = (
        found.numbers["samples"],
        found.numbers["overlaps"],
        search.leaks(found),
    )
    chosen = asked[:count] if choice else draw_samples(census, asked, samples or _DRAWN, count)
    if samples and len(chosen) > samples:  # The longest comes last, and takes another's place.
        chosen = np.delete(chosen, -2)
    kinds: tuple[Kind, ...] = ("rejects", "left-out")
    examples = {
        reason: entries
        for kind in kinds
        for reason, entries in _examples(
            listing, kind, found.numbers[kind], count if choice else _OF_A_REASON
        ).items()
    }
    absent_count = sum(len(found.numbers[kind]) for kind in kinds)
    absent = [
        row for kind in kinds for row in listing.facts(kind, found.numbers[kind][:_LISTED_ROWS])
    ]
    page = render(
        "report.html",
        **shown,
        choice=choice,
        sought=choice.text,
        gaps=found.gaps,
        asked=len(asked),
        gallery=make_gallery(subject, read_entries(listing, "samples", chosen), choice.text),
        examples=examples,
        originals=originals(listing, examples.get("duplicate", ())),
        left_out=tally(census.left_out["reason"]),
        overlaps=overlap_pairs(listing, read_entries(listing, "left-out", overlaps[:count])),
        overlap_count=len(overlaps),
        absent=sorted(absent, key=lambda row: (row["shard"], row["row"])),
        absent_count=absent_count,
        leak_pairs=leak_pairs(listing, [leaks.found[number] for number in leaking[:count]]),
        leak_count=len(leaking),
    )
    path = output.absolute()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(page)
    except OSError as error:
        raise SettingsError(
            f"{path} cannot be written: {error.strerror}. Name another file with --output."
        ) from error
    return Report(
        str(path),
        len(page),
        subject.release,
        census.total.rows,
        census.total.rejected,
        len(leaks.found),
        [*shown["findings"], *(Finding("warning", "Not searched", gap) for gap in found.gaps)],
        census.left_out.num_rows,
        len(asked) + absent_count if choice else None,
    )


def overview(subject: Subject, listing: Listing, leaks: Leaks | None) -> dict[str, Any]:
    """What the templates of counts, plots and provenance take, in a file or in the browser."""
    total = listing.census.total
    return {
        "subject": subject,
        "provenance": subject.provenance,
        "is_current": subject.release and subject.release == current_id(subject.store),
        "stages": subject.runs(),
        "census": listing.census,
        "total": total,
        "leaks": leaks,
        "findings": findings(subject, listing, leaks),
        "plots": plots.of_samples(total.samples, subject.caps) if total.rows else {},
    }


def _examples(
    listing: Listing, kind: Kind, numbers: np.ndarray, count: int
) -> dict[str, list[Entry]]:
    """The first rows of each reason. Overlaps are shown beside what they overlap."""
    coded = listing.tables[kind]["reason"].combine_chunks().dictionary_encode()
    codes = coded.indices.to_numpy()[numbers]
    return {
        reason: read_entries(listing, kind, numbers[codes == code][:count])
        for code, reason in enumerate(coded.dictionary.to_pylist())
        if reason != "eval_overlap" and code in codes
    }
