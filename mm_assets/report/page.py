"""Gathers a report's parts, and writes the page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.errors import SettingsError
from mm_assets.lineage.checks import REJECT_RATE_WARNING
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.rejects import merged_rejects
from mm_assets.report import plots
from mm_assets.report.census import Counts, take_census
from mm_assets.report.choice import Choice
from mm_assets.report.findings import Finding, findings
from mm_assets.report.gallery import draw_samples, make_gallery
from mm_assets.report.pairs import leak_pairs, overlap_pairs
from mm_assets.report.pictures import Shown
from mm_assets.report.rejects import reject_examples
from mm_assets.report.rendering import render
from mm_assets.report.subject import Subject, find_subject
from mm_assets.store.formats.tables import tally
from mm_assets.store.releases import current_id

_DRAWN, _MOST_SAMPLES = 12, 24
_BRIEF, _FULL = Shown(media=4, frames=8), Shown(media=24, frames=64)
_TABLE_ROWS, _LISTED_ROWS = 200, 2000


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
) -> Report:
    """Of `release`, or else of what the last build made, released or not."""
    subject, choice = find_subject(store, release, progress), Choice() if choice is None else choice
    choice.require_known(subject)
    return _write(subject, output.absolute(), choice, brief=False)


def _write(subject: Subject, path: Path, choice: Choice, brief: bool = True) -> Report:
    """A `brief` report is the one that a store keeps."""
    census, count = take_census(subject), choice.count or _MOST_SAMPLES
    total, found = census.total, findings(subject, census)
    asked = choice.of_samples(subject, total.samples) if choice else total.samples
    rejects = choice.of_absent(subject, merged_rejects(subject.store, subject.partitions))
    left_out = choice.of_absent(subject, census.left_out)
    absent = pa.concat_tables([rejects, left_out])
    overlaps = left_out.filter(pc.field("reason") == "eval_overlap")
    if brief:
        chosen, pictures, per_reason, pairs = asked[:3].to_pylist(), _BRIEF, 1, 3
    elif choice:
        chosen, pictures, per_reason, pairs = asked[:count].to_pylist(), _FULL, count, count
    else:
        chosen = draw_samples(census, choice.count or _DRAWN, count)
        pictures, per_reason, pairs = _FULL, 3, count
    listed = pa.concat_tables([rejects[:_LISTED_ROWS], left_out[:_LISTED_ROWS]])
    release = subject.provenance.release if subject.provenance else None
    page = render(
        "report.html",
        subject=subject,
        provenance=subject.provenance,
        is_current=release and release == current_id(subject.store),
        stages=subject.runs(),
        census=census,
        total=total,
        findings=found,
        plots=_plots(subject, total) if total.rows else {},
        brief=brief,
        choice=choice,
        asked=asked.num_rows,
        gallery=make_gallery(subject, chosen, pictures),
        examples=reject_examples(subject, absent, per_reason, in_store=brief),
        left_out=tally(census.left_out["reason"]),
        overlaps=list(overlap_pairs(subject, overlaps[:pairs].to_pylist())),
        overlap_count=overlaps.num_rows,
        absent=listed.sort_by([("shard", "ascending"), ("row", "ascending")]).to_pylist(),
        absent_count=absent.num_rows,
        leaks=leak_pairs(subject, total.samples, census.leaks.found[:pairs]),
        table_rows=_TABLE_ROWS,
        high_reject_rate=REJECT_RATE_WARNING,
    )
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
        release,
        total.rows,
        total.rejected,
        len(census.leaks.found),
        found,
        census.left_out.num_rows,
        asked.num_rows + absent.num_rows if choice else None,
    )


def _plots(subject: Subject, total: Counts) -> Mapping[str, plots.Plot]:
    names, caps = ("sequence_length", "images"), total.samples["selected_cap"].drop_null()
    drawn = {name: plots.histogram(total.samples[name].to_numpy()) for name in names}
    if len(
        seconds := total.samples["video_seconds"].filter(pc.greater(total.samples["videos"], 0))
    ):
        drawn["video_seconds"] = plots.histogram(seconds.to_numpy().round().astype(int))
    if len(caps):
        drawn["selected_cap"] = plots.by_category(caps.to_numpy(), subject.caps)
    return drawn
