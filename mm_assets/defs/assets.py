"""An asset for each step in `graph.py`, and their checks. One op runs whichever are selected."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial

import dagster as dg

from mm_assets.defs.checks import CHECKS, run_checks
from mm_assets.defs.history.events import Event, History
from mm_assets.defs.history.facts import build_facts
from mm_assets.defs.history.instance import claim
from mm_assets.defs.history.recording import outcome_events, restoring_events
from mm_assets.defs.history.sync import sync_history
from mm_assets.defs.namespace import Namespace
from mm_assets.defs.partitions import run_keys, selected_keys
from mm_assets.defs.resources import (
    AUTOMATIC_TAG,
    RELEASE,
    as_failure,
    launchpad_keys,
    require_crons,
    run_settings,
)
from mm_assets.errors import MMAssetsError, StoreError
from mm_assets.graph import STEPS, needed_for, run_steps
from mm_assets.io.disk import explained_disk_errors
from mm_assets.lineage import checks
from mm_assets.pipeline.build import Build
from mm_assets.pipeline.progress import Lines, Progress
from mm_assets.pipeline.steps.order import MODEL_STAGES, STAGES
from mm_assets.settings.advice import IN_DAGSTER
from mm_assets.store.rollbacks import read_hold
from mm_assets.store.store import Store

_DESCRIPTIONS = {
    "tokenizer_contract": "One record per store: the vocabulary, template and geometry of tokens.",
    "encoder_contract": "One record per store: the tower's weights, normalisation and precision.",
    "exclusions": "The pictures, clips and samples that `mm-assets exclude` keeps out of releases.",
    "source_shards": "One record per partition: digest, rows, fields, layout and picture root.",
    "graph_overlay": "One record per partition: the overlay that completes a Zebra-CoT shard.",
    "validated_rows": "One conversation per accepted row, with its media's digests; and rejects.",
    "eval_overlap": "One row per row that repeats an evaluation picture, clip or question.",
    "tokenized_rows": "One sample per row that fits: ids and labels, from its media's sizes.",
    "encoded_cache": "One entry per distinct image or clip: its features. None is encoded twice.",
    "teacher_topk": "One row per taught token: a teacher's top-k.",
    "reference_logprobs": "One row per taught token of both replies, for DPO.",
    "split_manifest": "One row per sample, with its split. A group that is placed never moves.",
    "cache_release": "One immutable record naming every file by digest. `open_cache` reads it.",
    "dataset_card": "The current release's card and Croissant metadata, with each licence.",
}
# Without an output, Dagster skips the users' own assets that follow. But it would record one as a
# materialization of the run's whole range, under one data version. This key keeps it from that.
_OWN_EVENTS_ONLY = {"__source_asset_observation__": True}


def assets(namespace: Namespace) -> dg.AssetsDefinition:
    @dg.multi_asset(
        name=namespace.name("build"),
        specs=[_spec(namespace, name) for name in STEPS],
        check_specs=[
            dg.AssetCheckSpec(
                name, asset=namespace.key(asset), description=getattr(checks, name).__doc__
            )
            for name, asset in CHECKS.items()
        ],
        can_subset=True,
        # One run for a whole range: a run for each partition would load the model again each time.
        backfill_policy=dg.BackfillPolicy.single_run(),
        required_resource_keys=launchpad_keys(namespace),
    )
    def build(context: dg.AssetExecutionContext) -> Iterator[Event | dg.Output]:
        names = {key.name for key in context.selected_asset_check_keys}
        with as_failure(namespace, context.run):
            if context.selected_asset_keys:
                yield from _build(context, namespace, names)
            else:  # Checks alone take no lock.
                store = Store((settings := run_settings(context.run, namespace).settings).store)
                claim(context.instance, namespace, store)
                # A purge or a rollback may have replaced the release that the results go beside.
                sync_history(context.instance, namespace, store, None)
                yield from run_checks(context.instance, namespace, settings, names)
        for key in filter(context.selected_asset_keys.__contains__, map(namespace.key, STEPS)):
            name = context.assets_def.get_output_name_for_asset_key(key)
            yield dg.Output(None, name, metadata=_OWN_EVENTS_ONLY)

    return build


def _spec(namespace: Namespace, name: str) -> dg.AssetSpec:
    stage = STAGES.get(name)
    off = f"Off unless `{stage.switch}` is set. " if stage and stage.switch else ""
    spec = dg.AssetSpec(
        namespace.key(name),
        deps=list(map(namespace.key, STEPS[name].deps)),
        kinds={"pytorch", "gpu"} if stage in MODEL_STAGES else {"parquet"} if stage else None,
        description=off + _DESCRIPTIONS[name],
        group_name=namespace.name("mm_assets"),
        partitions_def=dg.DynamicPartitionsDefinition(name=namespace.partitions) if stage else None,
    )
    return spec.with_io_manager_key(namespace.name(RELEASE)) if name == "cache_release" else spec


def _build(
    context: dg.AssetExecutionContext, namespace: Namespace, check_names: set[str]
) -> Iterator[Event]:
    instance, run = context.instance, context.run
    steps = needed_for(targets := [key.path[-1] for key in context.selected_asset_keys])
    named, history = run_keys(instance, namespace, run), History(instance, namespace)
    # Dagster waits for an event of all that the run names, changed or not.
    history.again.update((t, key) for t in targets for key in (named if t in STAGES else [None]))
    with ExitStack() as stack:
        try:
            with explained_disk_errors("the store"):
                build = _start(stack, context, namespace, steps)
                keys = selected_keys(instance, namespace, build, named, "split_manifest" in steps)
        except MMAssetsError:
            with suppress(MMAssetsError, OSError):
                claim(instance, namespace, store := Store(namespace.resolve({}).settings.store))
                yield from restoring_events(history, store)
            raise
        error = None
        try:
            with (
                explained_disk_errors(build.inputs.store.location),
                closing(run_steps(build, targets, keys)) as receipts,
            ):
                for stage, key in receipts:
                    history.again.add((stage, key))
                    yield from history.events(build_facts(build, [key]))
        except MMAssetsError as raised:
            error = raised
        yield from outcome_events(
            context.op_execution_context, history, build, steps, error, check_names
        )


def _start(
    stack: ExitStack, context: dg.AssetExecutionContext, namespace: Namespace, steps: list[str]
) -> Build:
    """Refuses bad settings before anything is written, and takes the store's lock."""
    run, resolve = context.run, partial(run_settings, context.run, namespace)
    require_crons((resolved := resolve()).settings)
    reword = partial(IN_DAGSTER.reword, store=resolved.settings.store)
    progress = Progress(Lines(context.log.info, lambda text: context.log.warning(reword(text))))
    build = Build(resolved, run.run_id, progress, resolve)
    if any(stage.name in steps for stage in MODEL_STAGES):
        build.require_device()
    claim(context.instance, namespace, build.inputs.store)
    while True:
        try:
            stack.enter_context(build)
            break
        except StoreError as held:
            # The runs of one backfill take turns, however long each of them needs.
            backfill = run.tags.get("dagster/backfill")
            runs = backfill and context.instance.get_run_ids(dg.RunsFilter.for_backfill(backfill))
            if not any(f"run {run_id}" in str(held) for run_id in runs or [run.run_id]):
                raise
    # A rollback may have come between a tick and its run.
    if AUTOMATIC_TAG in run.tags and (hold := read_hold(build.inputs.store)):
        raise StoreError(hold.holding())
    if changed := [name for name, origin in resolved.origins.items() if origin == "launchpad"]:
        context.log.info(
            f"The launchpad changes {', '.join(changed)}, which stays if this run moves current."
        )
    return build
