"""The jobs that the command line, the schedules and the sensor run."""

from collections.abc import Iterator
from typing import Any

import dagster as dg

from mm_assets.defs.assets import GROUP
from mm_assets.defs.checks import freshness, outcome
from mm_assets.defs.history.metadata import table
from mm_assets.defs.resources import SETTINGS, as_failure
from mm_assets.lineage.checks import Published
from mm_assets.store.store import Store

build_cache = dg.define_asset_job(
    "build_cache",
    selection=dg.AssetSelection.groups(GROUP),
    executor_def=dg.in_process_executor,
    description="Builds what is stale, and publishes a release.",
)


@dg.op(
    required_resource_keys={SETTINGS},
    out=dg.Out(dg.Nothing),
    config_schema={
        "release": dg.Field(str, "current", description="A release id, or its start."),
        "deep": dg.Field(bool, False, description="Also make a sample again from the source."),
    },
)
def audit_release(context: dg.OpExecutionContext) -> Iterator[dg.AssetCheckEvaluation | dg.Output]:
    """Fails with the name of every file that is not as the release says."""
    from mm_assets.lineage.audit import audit

    settings = getattr(context.resources, SETTINGS).settings
    wanted, deep = context.op_config["release"], context.op_config["deep"]
    with as_failure(settings.store):
        report = audit(settings.store, wanted, deep=deep)
    metadata: dict[str, Any] = {
        "release": report.release or "unreadable",
        "files_checked": report.files_checked,
        "source": report.source,
        "model": report.model,
    }
    for drift in report.drift:
        context.log.warning(drift)
    if not report.passed:
        faults = [(fault.name, fault.fault) for fault in report.faults]
        raise dg.Failure(
            f"The audit found {len(faults):,} faults, the first being that {' '.join(faults[0])}. "
            "A build repairs what it can make again.",
            metadata={**metadata, "faults": table(["name", "fault"], faults)},
            allow_retries=False,
        )
    if wanted == "current" and report.release:
        # Right after a build a release is fresh, so here is where that check earns its keep.
        published = Published(Store(settings.store), report.release)
        yield dg.AssetCheckEvaluation(
            dg.AssetKey("cache_release"),
            "release_freshness",
            **outcome(lambda: freshness(published, settings)),
        )
    yield dg.Output(None, metadata=metadata)


@dg.job(executor_def=dg.in_process_executor)
def audit_cache() -> None:
    """Checks every file of a release against its digest, and its chain back to the source."""
    audit_release()
