"""The jobs that the launchpad, the schedules and the sensor run."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import dagster as dg

from mm_assets.defs.checks import as_verdict, evaluation, run_checks, run_lacking_checks
from mm_assets.defs.history.instance import claim
from mm_assets.defs.history.metadata import table
from mm_assets.defs.namespace import Namespace
from mm_assets.defs.resources import as_failure, launchpad_keys, run_settings
from mm_assets.lineage.audit import audit
from mm_assets.settings.advice import IN_DAGSTER
from mm_assets.store.releases import readable_current, release_ids
from mm_assets.store.store import Store

_Events = Iterator[dg.AssetCheckEvaluation | dg.Output]


def build_job(namespace: Namespace) -> Any:
    return dg.define_asset_job(
        namespace.name("build_cache"),
        selection=dg.AssetSelection.groups(namespace.name("mm_assets")),
        executor_def=dg.in_process_executor,
        description="Builds what is stale, and publishes a release.",
    )


def check_job(namespace: Namespace) -> dg.JobDefinition:
    @dg.op(name=namespace.name("run_lacking_checks"), out={})
    def check(context: dg.OpExecutionContext) -> _Events:
        with as_failure(namespace):
            claim(context.instance, namespace, store := Store(namespace.resolve({}).settings.store))
            yield from run_lacking_checks(context.instance, namespace, store)

    @dg.job(name=namespace.name("check_release"), executor_def=dg.in_process_executor)
    def check_release() -> None:
        """Runs the checks that the current release has not had, as after a purge or a rollback."""
        check()

    return check_release


def audit_job(namespace: Namespace) -> dg.JobDefinition:
    @dg.op(
        name=namespace.name("audit_release"),
        required_resource_keys=launchpad_keys(namespace),
        out=dg.Out(dg.Nothing),
        config_schema={
            "release": dg.Field(dg.Any, "current", description="An id, its start, or a pin."),
            "deep": dg.Field(bool, False, description="Also make a sample again from the source."),
        },
    )
    def audit_release(context: dg.OpExecutionContext) -> _Events:
        """Fails with the name of every file that is not as the release says."""
        with as_failure(namespace, context.run):
            yield from _audit(context, namespace)

    @dg.job(name=namespace.name("audit_cache"), executor_def=dg.in_process_executor)
    def audit_cache() -> None:
        """Checks every file of a release against its digest, and its chain back to the source."""
        audit_release()

    return audit_cache


def _audit(context: dg.OpExecutionContext, namespace: Namespace) -> _Events:
    resolved = run_settings(context.run, namespace)
    store = Store.existing((settings := resolved.settings).store)
    claim(context.instance, namespace, store)
    wanted = _as_typed(context.op_config["release"], store)
    typed = settings.pick(*(name for name, by in resolved.origins.items() if by == "launchpad"))
    report = audit(store.location, wanted, deep=context.op_config["deep"], flags=typed)
    reword = partial(IN_DAGSTER.reword, store=store.location)
    metadata: dict[str, Any] = {
        "release": report.release or "unreadable",
        "files_checked": report.files_checked,
        "source": report.source,
        "model": report.model,
    }
    for drift in report.drift:
        context.log.warning(reword(drift))
    current, verdict = readable_current(store), as_verdict(report.verdict())
    if is_current := current is None or current[0].id == report.release:
        yield evaluation(context.instance, namespace, store, "audit", verdict)
    if report.damage:
        faults = table(["name", "fault"], [(one.name, reword(one.fault)) for one in report.damage])
        raise dg.Failure(
            reword(verdict.summary), metadata={**metadata, "faults": faults}, allow_retries=False
        )
    if is_current and report.release:
        # Right after a build a release is fresh, so here is where that check earns its keep.
        yield from run_checks(context.instance, namespace, settings, ["release_freshness"])
    if not report.passed:
        why = f"The release is whole, but the deep audit {report.faults[0].fault}."
        raise dg.Failure(reword(why), metadata=metadata, allow_retries=False)
    yield dg.Output(None, metadata=metadata)


def _as_typed(value: Any, store: Store) -> str:
    """YAML reads an id of digits as a number, and one that starts with a zero as octal."""
    if isinstance(value, int):
        forms = [str(value), *("0" * n + f"{value:{base}}" for n in range(1, 16) for base in "do")]
        known = release_ids(store)
        return next(
            (form for form in forms if any(one.startswith(form) for one in known)), forms[0]
        )
    return str(value)
