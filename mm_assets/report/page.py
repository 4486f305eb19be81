"""Puts a report's parts into its template, and writes the page."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2
import pyarrow as pa
import pyarrow.compute as pc
from markupsafe import Markup

from mm_assets.errors import SettingsError
from mm_assets.lineage.checks import REJECT_RATE_WARNING
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.rejects import merged_rejects
from mm_assets.report import plots, wording
from mm_assets.report.census import Census, take_census
from mm_assets.report.choice import Choice
from mm_assets.report.findings import Finding, findings, largest_cap
from mm_assets.report.gallery import Scope, make_gallery
from mm_assets.report.pairs import leak_pairs, overlap_pairs
from mm_assets.report.provenance import chosen_settings, links
from mm_assets.report.rejects import reject_examples
from mm_assets.report.subject import Subject, find_subject
from mm_assets.settings.fields import CAPS
from mm_assets.store.formats.tables import tally
from mm_assets.store.releases import Provenance, current_id, report_name
from mm_assets.store.store import Store
from mm_assets.wording import counted, plain

_FULL = Scope(samples=12, most_samples=24, pictures=24, rejects_per_reason=3, first_rows=False)
_QUICK = Scope(samples=3, most_samples=3, pictures=4, rejects_per_reason=1, first_rows=True)
_TABLE_ROWS = 200
_LISTED_ROWS = 2000
_PAIRS, _QUICK_PAIRS = 20, 3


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
    subject, scope = find_subject(store, release, progress), _FULL
    choice = Choice() if choice is None else choice
    choice.require_known(subject)
    if choice or choice.count:
        count = choice.count or _FULL.most_samples
        scope = replace(scope, samples=count, most_samples=count)
        scope = replace(scope, rejects_per_reason=count) if choice else scope
    return _write(subject, scope, output.absolute(), choice)


def write_build_report(
    inputs: Inputs, partitions: Sequence[PartitionState], provenance: Provenance
) -> Path:
    """Of a release that was just built: the same counts, and a gallery that reads few rows."""
    path = inputs.store.files.local_folder / report_name(provenance.release)
    skipped = inputs.source.skipped
    _write(
        Subject(inputs, partitions, provenance.contracts, provenance, skipped=skipped),
        _QUICK,
        path,
        Choice(),
    )
    return path


def write_release_report(store: Store, release_id: str) -> None:
    subject = find_subject(store.location, release_id, None)
    _write(subject, _QUICK, store.files.local_folder / report_name(release_id), Choice())


def _write(subject: Subject, scope: Scope, path: Path, choice: Choice) -> Report:
    census = take_census(subject)
    found = findings(subject, census)
    asked = choice.of_samples(subject, census.samples) if choice else None
    rejects = choice.of_absent(subject, merged_rejects(subject.store, subject.partitions))
    left_out = choice.of_absent(subject, census.left_out)
    fitting = None if asked is None else asked.num_rows + rejects.num_rows + left_out.num_rows
    rows = _rows(subject, census, scope, asked, rejects, left_out)
    page = _render(subject, census, found, rows | {"choice": choice, "fitting": fitting}).encode()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(page)
    except OSError as error:
        raise SettingsError(
            f"{path} cannot be written: {error.strerror}. Name another file with --output."
        ) from error
    release, total = subject.provenance.release if subject.provenance else None, census.total
    return Report(
        str(path),
        len(page),
        release,
        total.rows,
        total.rejected,
        len(census.leaks),
        found,
        census.left_out.num_rows,
        fitting,
    )


def _rows(
    subject: Subject,
    census: Census,
    scope: Scope,
    asked: pa.Table | None,
    rejects: pa.Table,
    left_out: pa.Table,
) -> dict[str, Any]:
    """The parts of the page that show rows."""
    pairs = _QUICK_PAIRS if scope.first_rows else max(_PAIRS, scope.samples)
    overlaps = left_out.filter(pc.field("reason") == "eval_overlap")
    absent = pa.concat_tables([rejects[:_LISTED_ROWS], left_out[:_LISTED_ROWS]])
    absent = absent.sort_by([("shard", "ascending"), ("row", "ascending")])
    return {
        "gallery": make_gallery(subject, census, scope, asked),
        "asked": None if asked is None else asked.num_rows,
        "quick": scope.first_rows,
        "examples": reject_examples(subject, pa.concat_tables([rejects, left_out]), scope),
        "left_out": tally(census.left_out["reason"]),
        "overlaps": list(overlap_pairs(subject, overlaps[:pairs].to_pylist())),
        "overlap_count": overlaps.num_rows,
        "absent": absent[:_LISTED_ROWS].to_pylist(),
        "absent_count": rejects.num_rows + left_out.num_rows,
        "leaks": leak_pairs(subject, census, census.leaks[:pairs]),
    }


def _render(
    subject: Subject, census: Census, found: Sequence[Finding], rows: Mapping[str, Any]
) -> str:
    templates = jinja2.PackageLoader(__package__)
    environment = jinja2.Environment(
        loader=templates,
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        clipped=wording.clipped,
        compact=wording.compact,
        counted=counted,
        percent=wording.percent,
        grouped="{:,}".format,
        place="{:.2%}".format,
    )
    style, *_ = templates.get_source(environment, "page.css")
    provenance = subject.provenance
    return environment.get_template("page.html").render(
        style=Markup(style),
        style_sha256=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        subject=subject,
        provenance=provenance,
        is_current=provenance is not None and provenance.release == current_id(subject.store),
        settings=subject.inputs.settings,
        census=census,
        total=census.total,
        findings=found,
        plots=_plots(subject, census),
        **rows,
        links=links(subject),
        chosen_settings=chosen_settings(subject.inputs.settings),
        table_rows=_TABLE_ROWS,
        high_reject_rate=REJECT_RATE_WARNING,
    )


def _printable(value: Any) -> Any:
    return plain(value) if type(value) is str else value


def _plots(subject: Subject, census: Census) -> Mapping[str, plots.Plot]:
    if not census.total.rows:
        return {}
    samples = census.samples
    drawn = {
        name: plots.histogram(samples[name].to_numpy()) for name in ("sequence_length", "images")
    }
    if len(caps := samples["selected_cap"].drop_null()):
        tried = [cap for cap in reversed(CAPS) if cap <= largest_cap(subject)]
        drawn["selected_cap"] = plots.by_category(caps.to_numpy(), tried)
    return drawn
