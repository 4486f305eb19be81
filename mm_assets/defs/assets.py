"""The assets. Each has a module of the same name in `pipeline/steps/`."""

from typing import Any

import dagster as dg

from mm_assets.defs.graph import DEPS, code_version
from mm_assets.defs.history.facts import (
    Fact,
    card_fact,
    contract_fact,
    exclusions_fact,
    manifest_fact,
)
from mm_assets.defs.partitions import SHARDS
from mm_assets.defs.report import reported_release
from mm_assets.defs.resources import BUILD
from mm_assets.defs.steps import Events, materialize_shards, materialize_whole
from mm_assets.pipeline.build import Build
from mm_assets.store.releases import find_id

GROUP = "mm_assets"


def _options(name: str, *kinds: str) -> dict[str, Any]:
    return {
        "name": name,
        "deps": DEPS[name],
        "kinds": set(kinds),
        "code_version": code_version(name),
        "group_name": GROUP,
        "required_resource_keys": {BUILD},
        "dagster_type": dg.Nothing,
    }


def _per_shard(name: str, kinds: list[str], description: str) -> dg.AssetsDefinition:
    # One run for a whole range: a run for each shard would load the model again each time.
    @dg.asset(
        description=description,
        partitions_def=SHARDS,
        backfill_policy=dg.BackfillPolicy.single_run(),
        **_options(name, *kinds),
    )
    def shards(context: dg.AssetExecutionContext) -> Events:
        yield from materialize_shards(context)

    return shards


source_shards = _per_shard(
    "source_shards",
    ["parquet"],
    "One record per partition: digest, rows, fields, layout and picture root. Nothing is copied.",
)
graph_overlay = _per_shard(
    "graph_overlay",
    ["parquet"],
    "One record per partition: the overlay that completes a Zebra-CoT shard, checked row by row.",
)
validated_rows = _per_shard(
    "validated_rows",
    ["parquet"],
    "One conversation per accepted row, with its ids and its pictures' digests; and rejects.",
)
eval_overlap = _per_shard(
    "eval_overlap",
    ["parquet"],
    "Off unless `eval_sets` is set. The rows that repeat an evaluation picture or question.",
)
tokenized_rows = _per_shard(
    "tokenized_rows",
    ["huggingface"],
    "One sample per row that fits: cap, grids, ids and labels, from image sizes alone.",
)
encoded_cache = _per_shard(
    "encoded_cache",
    ["pytorch", "gpu"],
    "One entry per distinct image of a partition: its features. No image is encoded twice.",
)
teacher_topk = _per_shard(
    "teacher_topk",
    ["pytorch", "gpu"],
    "Off unless `teacher_model` is set. One row per supervised token: a teacher's top-k.",
)
reference_logprobs = _per_shard(
    "reference_logprobs",
    ["pytorch", "gpu"],
    "Off unless `reference_model` is set. One row per taught token of both replies, for DPO.",
)


def _contract(build: Build, kind: str) -> Fact:
    build.run_contract(kind)
    return contract_fact(build.inputs.contract(kind))


@dg.asset(**_options("tokenizer_contract", "huggingface"))
def tokenizer_contract(context: dg.AssetExecutionContext) -> Events:
    """One record per store: the vocabulary, template and geometry that tokens are made with."""
    yield from materialize_whole(context, lambda build: _contract(build, "tokenizer"))


@dg.asset(**_options("encoder_contract", "huggingface"))
def encoder_contract(context: dg.AssetExecutionContext) -> Events:
    """One record per store: the tower's weights, the normalisation and the precision."""
    yield from materialize_whole(context, lambda build: _contract(build, "encoder"))


@dg.asset(**_options("split_manifest", "parquet"))
def split_manifest(context: dg.AssetExecutionContext) -> Events:
    """One row per sample, with its split. A group that a release has placed never moves."""
    yield from materialize_whole(context, lambda build: manifest_fact(build.run_manifest().receipt))


@dg.asset(**_options("cache_release", "json"))
def cache_release(context: dg.AssetExecutionContext) -> Events:
    """One immutable record naming every file of the cache by digest. `open_cache` reads it."""
    yield from materialize_whole(context, lambda build: reported_release(build, context.log))


@dg.asset(**_options("exclusions", "json"))
def exclusions(context: dg.AssetExecutionContext) -> Events:
    """The pictures and samples that `mm-assets exclude` has recorded. No release lists them."""
    yield from materialize_whole(context, lambda build: exclusions_fact(build.inputs.exclusions))


@dg.asset(**_options("dataset_card", "markdown"))
def dataset_card(context: dg.AssetExecutionContext) -> Events:
    """The current release's dataset card and Croissant metadata, with each dataset's licence."""
    yield from materialize_whole(context, _card)


def _card(build: Build) -> Fact:
    return card_fact(build.inputs.store, find_id(build.inputs.store, None))


ASSETS = [
    source_shards,
    graph_overlay,
    validated_rows,
    tokenizer_contract,
    encoder_contract,
    tokenized_rows,
    encoded_cache,
    teacher_topk,
    reference_logprobs,
    eval_overlap,
    exclusions,
    split_manifest,
    cache_release,
    dataset_card,
]
