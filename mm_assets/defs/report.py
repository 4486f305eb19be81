"""Publishes the release, and writes its report."""

from dataclasses import replace

from mm_assets.defs.history.facts import Fact, release_fact
from mm_assets.lineage.checks import require_sound
from mm_assets.pipeline.build import Build
from mm_assets.store.releases import readable_current


def reported_release(build: Build) -> Fact:
    store, provenance = build.inputs.store, build.run_release(require_sound)
    try:
        # Imported late, so that loading the code location does not pay for it.
        from mm_assets.report import write_build_report

        write_build_report(build.inputs, build.complete_chains, provenance)
    except Exception as error:  # No fault in a report is worth a build.
        build.progress.say(f"Release {provenance.release} has no report: {error!r}")
    current = readable_current(store)
    if current is None or current[0].id == provenance.release:
        return release_fact(store, provenance)
    # The asset stands for what `open_cache` gives, and a trial only lies beside that.
    fact = release_fact(store, current[1])
    return replace(
        fact, metadata=lambda: {**fact.metadata(), "trial_beside_it": provenance.release}
    )
