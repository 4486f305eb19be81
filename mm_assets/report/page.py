"""Puts a report's parts into its template, and writes the page."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from mm_assets.errors import SettingsError
from mm_assets.lineage.checks import REJECT_RATE_WARNING
from mm_assets.pipeline.inputs import Chain, Inputs
from mm_assets.pipeline.progress import Progress
from mm_assets.report import plots, wording
from mm_assets.report.census import Census, take_census, with_ids
from mm_assets.report.findings import Finding, findings, largest_cap
from mm_assets.report.gallery import Scope, make_gallery
from mm_assets.report.provenance import chosen_settings, links
from mm_assets.report.rejects import reject_examples
from mm_assets.report.subject import Subject, find_subject
from mm_assets.settings.fields import CAPS
from mm_assets.store.releases import Provenance, current_id, report_name
from mm_assets.wording import counted

_FULL = Scope(samples=12, most_samples=24, pictures=24, rejects_per_reason=3, first_rows=False)
_QUICK = Scope(samples=3, most_samples=3, pictures=4, rejects_per_reason=1, first_rows=True)
_TABLE_ROWS = 200
_LEAKS_SHOWN = 20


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


def write_report(
    store: str, output: Path, release: str | None = None, progress: Progress | None = None
) -> Report:
    """Of `release`, or else of what the last build made, released or not."""
    return _write(find_subject(store, release, progress), _FULL, output.absolute())


def write_build_report(inputs: Inputs, chains: Sequence[Chain], provenance: Provenance) -> Path:
    """Of a release that was just built: the same counts, and a gallery that reads few rows."""
    path = inputs.store.files.local_folder / report_name(provenance.release)
    skipped = inputs.source.skipped
    _write(Subject(inputs, chains, provenance.contracts, provenance, skipped=skipped), _QUICK, path)
    return path


def _write(subject: Subject, scope: Scope, path: Path) -> Report:
    census = take_census(subject)
    found = findings(subject, census)
    page = _render(subject, census, found, scope).encode()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(page)
    except OSError as error:
        raise SettingsError(
            f"{path} cannot be written: {error.strerror}. Name another file with --output."
        ) from error
    release, total = subject.provenance.release if subject.provenance else None, census.total
    return Report(
        str(path), len(page), release, total.rows, total.rejected, len(census.leaks), found
    )


def _render(subject: Subject, census: Census, found: Sequence[Finding], scope: Scope) -> str:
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
        gallery=make_gallery(subject, census, scope),
        quick=scope.first_rows,
        examples=reject_examples(subject, scope),
        leaks=census.leaks[:_LEAKS_SHOWN],
        leak_places=_leak_places(subject, census),
        links=links(subject),
        chosen_settings=chosen_settings(subject.inputs.settings),
        table_rows=_TABLE_ROWS,
        high_reject_rate=REJECT_RATE_WARNING,
    )


def _printable(value: Any) -> Any:
    return wording.visible(value) if type(value) is str else value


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


def _leak_places(subject: Subject, census: Census) -> dict[str, str]:
    """Where in the source the samples of the leaks that are shown lie."""
    ids = [
        i for leak in census.leaks[:_LEAKS_SHOWN] for i in (leak.sample_id, leak.train_sample_id)
    ]
    return {
        sample["sample_id"]: f"{subject.chains[sample['chain']].shard.path}, row {sample['row']}"
        for sample in with_ids(census.samples, ids).to_pylist()
    }
