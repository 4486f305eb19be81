"""Publishes the release, and writes its report."""

from dataclasses import replace

from mm_assets.defs.history.facts import Fact, manifest_fact, release_fact
from mm_assets.lineage.checks import require_sound
from mm_assets.pipeline.build import Build
from mm_assets.store.releases import readable_current


def shown_manifest(build: Build) -> Fact:
    """A trial's lies beside a full release's, as its release does."""
    inputs, receipt = build.inputs, build.run_manifest().receipt
    current = readable_current(inputs.store) if inputs.settings.max_source_shards else None
    if current and not current[0].partial:
        receipt = inputs.store.receipt(
            "split_manifest", current[1].store_receipts["split_manifest"]
        )
    return manifest_fact(receipt, inputs.exclusions)


def reported_release(build: Build) -> Fact:
    store, provenance = build.inputs.store, build.run_release(require_sound)
    try:
        # Imported late, so that loading the code location does not pay for it.
        from mm_assets.report import write_build_report

        write_build_report(build.inputs, build.complete_partitions, provenance)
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
