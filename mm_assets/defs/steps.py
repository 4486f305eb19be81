"""What every asset body does around its stage: logging, events, and when to fail."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import dagster as dg

from mm_assets.defs.automation.runs import BACKFILL_TAG
from mm_assets.defs.graph import ancestors
from mm_assets.defs.history.events import event_pointers, materialization, report
from mm_assets.defs.history.facts import (
    Fact,
    chain_facts,
    contract_fact,
    exclusions_fact,
    manifest_fact,
    shard_fact,
)
from mm_assets.defs.partitions import NAME, add_keys
from mm_assets.defs.resources import BUILD, as_failure
from mm_assets.errors import SettingsError, SourceError
from mm_assets.pipeline.build import Build
from mm_assets.pipeline.progress import Position
from mm_assets.pipeline.steps.order import STAGES, wanted_stages
from mm_assets.sources.identity import parse_partition_key

Events = Iterator[dg.AssetMaterialization | dg.Output]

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
def _step(context: dg.AssetExecutionContext) -> Iterator[Build]:
    build: Build = getattr(context.resources, BUILD)
    watcher = _LogWatcher(context.log)
    build.progress.watchers.append(watcher)
    try:
        with as_failure(build.inputs.store.location):
            yield build
    finally:
        build.progress.watchers.remove(watcher)


def materialize_whole(context: dg.AssetExecutionContext, make: Callable[[Build], Fact]) -> Events:
    """For an asset with no partitions. History first learns of all that it was made from."""
    with _step(context) as build:
        fact = make(build)
        if fact.asset in ("split_manifest", "cache_release"):
            facts = chain_facts(build.inputs, build.complete_chains)
            facts.append(exclusions_fact(build.inputs.exclusions))
            _report_upstream(context, [*facts, manifest_fact(build.run_manifest().receipt)])
        event = materialization(fact, event_pointers(context.instance, fact.asset))
    yield event
    yield dg.Output(None, metadata=_OWN_EVENTS_ONLY)


def materialize_shards(context: dg.AssetExecutionContext) -> Events:
    """A bad shard fails only the run's last per-shard step, so that the others can finish."""
    name = context.asset_key.to_user_string()
    with _step(context) as build:
        wanted = [stage.name for stage in wanted_stages(build.inputs.settings)]
        if name in wanted:
            known_failures = set(build.failures)
            yield from _run_stage(context, build, _present_shards(context, build))
            for shard in sorted(build.failures.keys() - known_failures):
                context.log.error(build.failures[shard])
            selected = context.job_def.asset_layer.executable_asset_keys
            if not any(STAGES[s].after == name and dg.AssetKey(s) in selected for s in wanted):
                build.raise_failures()
        else:
            why = f"Nothing was made. Set {STAGES[name].switch} to switch it on."
            context.log.info(why)
            # A backfill starts the manifest only after an event for each partition before it.
            if BACKFILL_TAG in context.run.tags:
                pointers = event_pointers(context.instance, name)
                for shard in context.partition_keys:
                    off = Fact(name, shard, "off", {}, lambda: {"switched_off": why})
                    yield materialization(off, pointers)
    yield dg.Output(None, metadata=_OWN_EVENTS_ONLY)


def _present_shards(context: dg.AssetExecutionContext, build: Build) -> list[str]:
    listed = dict.fromkeys(chain.key for chain in build.inputs.partitions)
    if not (context.has_partition_key or context.has_partition_key_range):
        # The launchpad lets the partition stay empty, as it must be before a source is known.
        add_keys(context.instance, listed)
        raise SettingsError(
            "This run names no partition. Its settings are saved, and the source's shards are "
            'now partitions: press "Materialize all" and choose "All".'
        )
    keys = context.partition_keys
    if absent := [key for key in keys if key not in listed]:
        message = (
            f"{', '.join(absent)}: no longer in the source, or left out by include or "
            "max_source_shards."
        )
        if len(absent) == len(keys):
            raise SourceError(f"{message} Choose other partitions, or change those settings.")
        context.log.warning(message)
    # The run is the first to learn into how many partitions a new shard is cut.
    known = set(context.instance.get_dynamic_partitions(NAME))
    named = {parse_partition_key(key)[0] for key in keys}
    build.discovered |= {k for k in listed if k not in known and parse_partition_key(k)[0] in named}
    wanted = build.discovered.union(keys)
    add_keys(context.instance, (key for key in listed if key in wanted))
    return [key for key in listed if key in wanted]


def _run_stage(context: dg.AssetExecutionContext, build: Build, shards: list[str]) -> Events:
    name, inputs = context.asset_key.to_user_string(), build.inputs
    stage = STAGES[name]
    if stage.after:
        # It runs whichever earlier stages a shard lacks, in a run that selected them or not.
        shards = build.prepare_for(name, shards)
        own = [contract_fact(inputs.contract(stage.contract))] if stage.contract else []
        facts = chain_facts(inputs, map(build.chain, shards))
        _report_upstream(context, [*facts, *own])
    pointers = event_pointers(context.instance, name)
    with closing(build.run_stage(name, shards)) as receipts:
        for shard, _ in receipts:
            chain = build.chain(shard)
            if name == "tokenized_rows":
                from mm_assets.report.preview import write_preview

                try:
                    write_preview(inputs, chain)
                except Exception as error:  # No fault in a preview is worth a build.
                    context.log.warning(f"{shard} has no preview: {error!r}")
            yield materialization(shard_fact(inputs.store, shard, chain.receipts, name), pointers)


def _report_upstream(context: dg.AssetExecutionContext, facts: list[Fact]) -> None:
    upstream = ancestors(context.asset_key.to_user_string())
    report(context.instance, (fact for fact in facts if fact.asset in upstream))
