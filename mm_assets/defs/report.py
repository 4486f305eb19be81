"""Publishes the release, and links its report from the release's metadata."""

from dataclasses import replace

import dagster as dg

from mm_assets.defs.history.facts import Fact, release_fact
from mm_assets.pipeline.build import Build


def reported_release(build: Build, log: dg.DagsterLogManager) -> Fact:
    provenance = build.run_release()
    fact = release_fact(build.inputs.store, provenance)
    try:
        # Imported late, so that loading the code location does not pay for it.
        from mm_assets.report import write_build_report

        path = write_build_report(build.inputs, build.complete_chains, provenance)
    except Exception as error:  # No fault in a report is worth a build.
        log.warning(f"Release {provenance.release} has no report: {error!r}")
        return fact
    links = {
        "report": dg.MetadataValue.url(path.as_uri()),
        "report_path": dg.MetadataValue.path(path),
    }
    return replace(fact, metadata=lambda: {**links, **fact.metadata()})
