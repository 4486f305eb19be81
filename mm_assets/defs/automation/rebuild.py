"""Whether a tick should start a build."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import takewhile

import dagster as dg

from mm_assets.defs.history.events import History
from mm_assets.defs.history.facts import release_facts
from mm_assets.defs.history.instance import claim
from mm_assets.defs.history.sync import busy
from mm_assets.defs.namespace import Namespace
from mm_assets.defs.partitions import sync_keys
from mm_assets.defs.resources import AUTOMATIC_TAG
from mm_assets.errors import MMAssetsError
from mm_assets.io.digests import digest_json
from mm_assets.pipeline.inputs import Inputs
from mm_assets.pipeline.planning.plan import Plan, make_plan
from mm_assets.pipeline.progress import Position, Progress
from mm_assets.settings import Settings
from mm_assets.store.releases import CURRENT, readable_current
from mm_assets.store.rollbacks import read_hold
from mm_assets.store.store import Store

TICK_SECONDS = 35.0
"""The work that a tick may do. Dagster ends one after 60 seconds."""

_AUTOMATIC = {AUTOMATIC_TAG: "true"}
_INPUTS_TAG = "mm_assets/inputs"
_ATTEMPTS = 3


def decide(
    instance: dg.DagsterInstance, namespace: Namespace, settings: Settings
) -> dg.RunRequest | dg.SkipReason:
    """Asks the plan rather than a run key, so a change that is undone and redone is rebuilt."""
    deadline = time.monotonic() + TICK_SECONDS
    store = Store(settings.store)
    if reason := busy(instance, namespace, store):
        return dg.SkipReason(reason)
    if hold := read_hold(store):
        return dg.SkipReason(hold.holding())
    if not (settings.source or settings.datasets):
        return dg.SkipReason("No release has been published, and no settings file names a source.")
    inputs = Inputs(settings, fetch=False, store=store)
    paths = {shard.path for shard in inputs.shards}
    if current := readable_current(store):
        if settings.max_source_shards and not current[0].partial:
            return dg.SkipReason(
                "The last build was a trial (max_source_shards), so the current release is not "
                "being kept up to date. Build once without that setting."
            )
        # A shard that has just gone may be on its way back.
        paths.update(partition.key for partition in current[0].partitions)
    changes = {path: inputs.source.changed_at(path) for path in sorted(paths)}
    changes["The model"] = inputs.model.changed_at()
    changes["An evaluation set"] = inputs.eval_sets.changed_at()
    latest = max(changes, key=changes.__getitem__)
    if (still := abs(time.time() - changes[latest])) < settings.settle_seconds:
        return dg.SkipReason(
            f"{latest} changed {still:.0f} s ago and may still be being copied "
            f"(settle_seconds is {settings.settle_seconds:g})."
        )
    claim(instance, namespace, store)
    inputs.model.require_scorers()
    sync_keys(instance, namespace, inputs)
    plan = _plan_by(deadline, inputs)
    if plan and plan.release:
        facts = release_facts(store, plan.release, plan.partitions)
        History(instance, namespace).report(facts, deadline=deadline)
        return dg.SkipReason(f"Nothing is stale: release {plan.release.release} is up to date.")
    pointer = (store.read(CURRENT) or b"").hex()
    state = digest_json(
        [inputs.pinned_settings.model_dump(), changes, pointer, inputs.exclusions.digest]
    )[:16]
    if reason := _tried_enough(instance, namespace, state, planned=plan is not None):
        return dg.SkipReason(reason)
    # These build whatever is stale. A range of partitions would cost events for the fresh ones too.
    last = [namespace.key("cache_release"), namespace.key("dataset_card")]
    return dg.RunRequest(asset_selection=last, tags={**_AUTOMATIC, _INPUTS_TAG: state})


@dataclass(frozen=True)
class _Deadline:
    """Watches a plan, and ends it after the shards in hand once nobody waits for it."""

    at: float

    def show(self, position: Position) -> None:
        if time.monotonic() > self.at:
            raise TimeoutError

    def note(self, text: str) -> None:
        """A tick has nobody to tell."""


def _plan_by(deadline: float, inputs: Inputs) -> Plan | None:
    """In a thread, since one file can take longer to hash than a tick may."""
    thread = ThreadPoolExecutor(1)
    planned = thread.submit(make_plan, inputs, progress=Progress(_Deadline(deadline)))
    thread.shutdown(wait=False)
    try:
        return planned.result(max(0, deadline - time.monotonic()))
    except TimeoutError:
        return None


def _cause(instance: dg.DagsterInstance, run: dg.DagsterRun) -> str:
    failures = instance.all_logs(run.run_id, dg.DagsterEventType.STEP_FAILURE)
    errors = (entry.get_dagster_event().step_failure_data.error for entry in failures)
    return next(
        (error.message.partition(": ")[2].strip() for error in errors if error), "see its log."
    )


def _tried_enough(
    instance: dg.DagsterInstance, namespace: Namespace, state: str, *, planned: bool
) -> str | None:
    recent = instance.get_runs(
        dg.RunsFilter(job_name=namespace.name("build_cache"), tags=_AUTOMATIC), limit=_ATTEMPTS
    )
    same = list(takewhile(lambda run: run.tags.get(_INPUTS_TAG) == state, recent))
    if not same:
        return None
    last, way_out = same[0], "Change a shard, the model or a setting, or build by hand."
    if last.is_success and not planned:
        return f"No input has changed since run {last.run_id}."
    if last.status == dg.DagsterRunStatus.CANCELED:
        return f"Run {last.run_id} was cancelled, and no input has changed since. {way_out}"
    if len(same) == _ATTEMPTS and not last.is_success:
        raise MMAssetsError(
            f"Run {last.run_id} ended {_ATTEMPTS} failed attempts on these inputs: "
            f"{_cause(instance, last)} {way_out}"
        )
    return None
