"""What every asset body does around its stage: logging, events, and when to fail."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import dagster as dg

from mm_assets.defs.history import materialization
from mm_assets.defs.metadata import receipt_metadata
from mm_assets.defs.resources import BUILD, as_failure
from mm_assets.stages.build import Build
from mm_assets.stages.plan import STAGES, wanted_stages
from mm_assets.stages.progress import Position

_LOG_SECONDS = 15.0
# An output stands for a run's whole range: Dagster would give every shard in it one data version,
# and call failed shards materialized. This key makes it record only the events that we yield.
_OWN_EVENTS_ONLY = {"__source_asset_observation__": True}


class _LogWatcher:
    def __init__(self, log: dg.DagsterLogManager) -> None:
        self._log = log
        self._logged = 0.0

    def show(self, position: Position) -> None:
        if position.done == position.total or abs(position.seconds - self._logged) >= _LOG_SECONDS:
            self._logged = position.seconds
            self._log.info(f"{position.stage}: {position.done} of {position.total} {position.unit}")

    def note(self, text: str) -> None:
        self._log.warning(text)


@contextmanager
def step(context: dg.AssetExecutionContext) -> Iterator[Build]:
    build: Build = getattr(context.resources, BUILD)
    watcher = _LogWatcher(context.log)
    build.progress.watchers.append(watcher)
    try:
        with as_failure(build.inputs.store.location):
            yield build
    finally:
        build.progress.watchers.remove(watcher)


def materialize_shards(
    context: dg.AssetExecutionContext,
) -> Iterator[dg.AssetMaterialization | dg.Output]:
    """A bad shard fails only the run's last per-shard step, so that the others can finish."""
    name = context.asset_key.to_user_string()
    with step(context) as build:
        wanted = [stage.name for stage in wanted_stages(build.inputs.settings)]
        if name not in wanted:
            yield dg.Output(None, metadata={"switched_off": "Set teacher_model to switch it on."})
            return
        known_failures = set(build.failures)
        with closing(build.run_stage(name, context.partition_keys)) as receipts:
            for shard, _ in receipts:
                yield materialization(build.chain(shard), name)
        for shard in build.failures.keys() - known_failures:
            context.log.error(build.failures[shard])
        selected = {
            key.to_user_string() for key in context.job_def.asset_layer.executable_asset_keys
        }
        if not any(STAGES[later].after == name for later in selected.intersection(wanted)):
            build.raise_failures()
    yield dg.Output(None, metadata=_OWN_EVENTS_ONLY)


def materialize_contract(context: dg.AssetExecutionContext, kind: str) -> dg.MaterializeResult:
    with step(context) as build:
        receipt, contract = build.run_contract(kind), build.inputs.contract(kind)
    return dg.MaterializeResult(
        metadata={
            **receipt_metadata(receipt.model_copy(update={"summary": contract.details})),
            "fingerprint": contract.fingerprint,
            "identity": dg.MetadataValue.json(contract.identity),
        },
        data_version=dg.DataVersion(contract.fingerprint[:16]),
    )
