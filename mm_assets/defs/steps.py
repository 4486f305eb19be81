"""What every asset body does around its stage: logging, events, and when to fail."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

import dagster as dg

from mm_assets.defs.automation.runs import BACKFILL_TAG, COMMAND_LINE_TAG
from mm_assets.defs.graph import ancestors
from mm_assets.defs.history.audits import last_evaluations
from mm_assets.defs.history.events import (
    event_pointers,
    materialization,
    report,
    report_planned,
    report_switched_off,
)
from mm_assets.defs.history.facts import (
    Fact,
    contract_fact,
    exclusions_fact,
    off_fact,
    partition_facts,
    recorded_facts,
    shard_fact,
    why_off,
)
from mm_assets.defs.history.ownership import claim
from mm_assets.defs.partitions import add_keys, run_keys
from mm_assets.defs.report import shown_manifest
from mm_assets.defs.resources import BUILD, RunTurn, as_failure
from mm_assets.defs.site import Site
from mm_assets.errors import MMAssetsError, SourceError
from mm_assets.pipeline.build import Build
from mm_assets.pipeline.progress import Position
from mm_assets.pipeline.steps.order import STAGES, wanted_stages
from mm_assets.sources.identity import parse_partition_key
from mm_assets.store.releases import readable_current
from mm_assets.store.store import Store

Events = Iterator[dg.AssetMaterialization | dg.AssetCheckEvaluation | dg.Output]

_LOG_SECONDS = 15.0
_OF_EVERY_PARTITION = ("split_manifest", "cache_release")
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
def _step(context: dg.AssetExecutionContext, build: Build) -> Iterator[None]:
    watcher = _LogWatcher(context.log)
    build.progress.watchers.append(watcher)
    try:
        with as_failure(build.inputs.store.location):
            try:
                yield
            except MMAssetsError as error:
                # Dagster keeps the message, which may name a purged row's picture.
                error.args = tuple(
                    map(build.inputs.store.purged.without_names, map(str, error.args))
                )
                raise
    finally:
        build.progress.watchers.remove(watcher)


def materialize_whole(
    context: dg.AssetExecutionContext, site: Site, make: Callable[[Build], Fact]
) -> Events:
    """For an asset with no partitions. History first learns of all that it was made from."""
    turn: RunTurn = getattr(context.resources, site.name(BUILD))
    if (build := turn.build) is None:
        yield from _refuse(context, site, turn)
        return
    with _step(context, build):
        if of_all := context.asset_key.path[-1] in _OF_EVERY_PARTITION:
            add_keys(
                context.instance, site, (partition.key for partition in build.inputs.partitions)
            )
            build.run_missing()
        fact = make(build)
        if of_all:
            facts = partition_facts(build.inputs, build.complete_partitions)
            facts += [
                exclusions_fact(build.inputs.exclusions),
                shown_manifest(build),
            ]
            _report_upstream(context, site, facts)
            report_switched_off(context.instance, site, build.inputs.settings)
        event = materialization(site, fact, event_pointers(context.instance, site, fact.asset))
    yield event
    yield dg.Output(None, metadata=_OWN_EVENTS_ONLY)


def materialize_shards(context: dg.AssetExecutionContext, site: Site) -> Events:
    """A bad shard fails only the run's last per-shard step, so that the others can finish."""
    name, turn = context.asset_key.path[-1], getattr(context.resources, site.name(BUILD))
    if (build := turn.build) is None:
        yield from _refuse(context, site, turn)
        return
    with _step(context, build):
        wanted = [stage.name for stage in wanted_stages(build.inputs.settings)]
        if name in wanted:
            known_failures, shards = set(build.failures), _shards(context, site, build)
            yield from _run_stage(context, site, build, shards)
            for shard in sorted(build.failures.keys() - known_failures):
                context.log.error(build.inputs.store.purged.without_names(build.failures[shard]))
            for shard in (build.failures.keys() & shards) - set(
                run_keys(context.instance, site, context.run)
            ):
                report_planned(
                    context.instance,
                    context.run,
                    context.op_execution_context.op.name,
                    context.asset_key,
                    shard,
                )
            selected = context.job_def.asset_layer.executable_asset_keys
            if not any(STAGES[s].after == name and site.key(s) in selected for s in wanted):
                build.raise_failures()
        else:
            context.log.info(why_off(name))
            # A backfill starts the manifest only after an event for each partition before it.
            pointers = event_pointers(context.instance, site, name)
            for shard in (
                run_keys(context.instance, site, context.run)
                if BACKFILL_TAG in context.run.tags
                else ()
            ):
                yield materialization(site, off_fact(name, shard), pointers)
    yield dg.Output(None, metadata=_OWN_EVENTS_ONLY)


def _refuse(context: dg.AssetExecutionContext, site: Site, turn: RunTurn) -> Events:
    """One step fails, and the others are skipped.

    Dagster calls an asset or a check failed if a failed run meant to make it, so the run first
    says again what the store holds.
    """
    if turn.told:
        return
    turn.told, layer = True, context.job_def.asset_layer
    selected = layer.executable_asset_keys
    with suppress(MMAssetsError, OSError):
        store = Store(site.resolve({}).settings.store)
        claim(context.instance, site, store)
        current, named = (
            readable_current(store),
            {None, *run_keys(context.instance, site, context.run)},
        )
        for fact in recorded_facts(store, current[1]) if current else ():
            if site.key(fact.asset) in selected and fact.partition in named:
                yield materialization(
                    site, fact, event_pointers(context.instance, site, fact.asset)
                )
        yield from last_evaluations(context.instance, layer.asset_graph.asset_check_keys)
    raise dg.Failure(turn.refusal, allow_retries=False)


def _shards(context: dg.AssetExecutionContext, site: Site, build: Build) -> list[str]:
    """The run's range; and every stale partition, if it has none or is to end in a release."""
    listed, keys = (
        dict.fromkeys(partition.key for partition in build.inputs.partitions),
        run_keys(context.instance, site, context.run),
    )
    selected = context.job_def.asset_layer.executable_asset_keys
    whole = not keys or COMMAND_LINE_TAG in context.run.tags
    whole = whole or any(site.key(name) in selected for name in _OF_EVERY_PARTITION)
    if absent := [key for key in keys if key not in listed]:
        message = (
            f"{', '.join(absent)}: no longer in the source, or left out by include or "
            "max_source_shards."
        )
        if len(absent) == len(keys) and not whole:
            raise SourceError(f"{message} Choose other partitions, or change those settings.")
        context.log.warning(message)
    # The run is the first to learn into how many partitions a new shard is cut.
    known = set(context.instance.get_dynamic_partitions(site.partitions))
    named = {parse_partition_key(key)[0] for key in keys}
    build.discovered |= {k for k in listed if k not in known and parse_partition_key(k)[0] in named}
    last = max((name for name in STAGES if site.key(name) in selected), key=list(STAGES).index)
    wanted = build.discovered.union(keys, build.stale(last) if whole else ())
    add_keys(context.instance, site, (key for key in listed if key in wanted))
    return [key for key in listed if key in wanted]


def _run_stage(
    context: dg.AssetExecutionContext, site: Site, build: Build, shards: list[str]
) -> Events:
    name, inputs = context.asset_key.path[-1], build.inputs
    stage = STAGES[name]
    if stage.after:
        # It runs whichever earlier stages a shard lacks, in a run that selected them or not.
        shards = build.prepare_for(name, shards)
        own = [contract_fact(inputs.contract(stage.contract))] if stage.contract else []
        facts = partition_facts(inputs, map(build.partition, shards))
        _report_upstream(context, site, [*facts, *own])
    pointers = event_pointers(context.instance, site, name)
    with closing(build.run_stage(name, shards)) as receipts:
        for shard, _ in receipts:
            partition = build.partition(shard)
            if name == "tokenized_rows":
                from mm_assets.report.preview import write_preview

                try:
                    write_preview(inputs, partition)
                except Exception as error:  # No fault in a preview is worth a build.
                    context.log.warning(f"{shard} has no preview: {error!r}")
            fact = shard_fact(inputs.store, shard, partition.receipts, name)
            yield materialization(site, fact, pointers)


def _report_upstream(context: dg.AssetExecutionContext, site: Site, facts: list[Fact]) -> None:
    upstream = ancestors(context.asset_key.path[-1])
    report(context.instance, site, (fact for fact in facts if fact.asset in upstream))
