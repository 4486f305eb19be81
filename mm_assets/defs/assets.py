"""The assets. Most have a module of the same name in `pipeline/steps/`."""

from collections.abc import Callable
from typing import Any

import dagster as dg

from mm_assets.defs.graph import DEPS, code_version
from mm_assets.defs.history.facts import (
    Fact,
    card_fact,
    contract_fact,
    exclusions_fact,
)
from mm_assets.defs.report import reported_release, shown_manifest
from mm_assets.defs.resources import BUILD, RELEASE
from mm_assets.defs.site import Site
from mm_assets.defs.steps import Events, materialize_shards, materialize_whole
from mm_assets.pipeline.build import Build
from mm_assets.pipeline.steps.order import STAGES
from mm_assets.store.releases import find_id

_MODEL = {"pytorch", "gpu"}
_SHOWN: dict[str, tuple[set[str], str]] = {
    "source_shards": (
        {"parquet"},
        "One record per partition: digest, rows, fields, layout and picture root.",
    ),
    "graph_overlay": (
        {"parquet"},
        "One record per partition: the overlay that completes a Zebra-CoT shard, row by row.",
    ),
    "validated_rows": (
        {"parquet"},
        "One conversation per accepted row, with its ids and its pictures' digests; and rejects.",
    ),
    "eval_overlap": (
        {"parquet"},
        "Off unless `eval_sets` is set. The rows that repeat an evaluation picture or question.",
    ),
    "tokenized_rows": (
        {"huggingface"},
        "One sample per row that fits: cap, grids, ids and labels, from image sizes alone.",
    ),
    "encoded_cache": (
        _MODEL,
        "One entry per distinct image of a partition: its features. No image is encoded twice.",
    ),
    "teacher_topk": (
        _MODEL,
        "Off unless `teacher_model` is set. One row per supervised token: a teacher's top-k.",
    ),
    "reference_logprobs": (
        _MODEL,
        "Off unless `reference_model` is set. One row per taught token of both replies, for DPO.",
    ),
    "tokenizer_contract": (
        {"huggingface"},
        "One record per store: the vocabulary, template and geometry that tokens are made with.",
    ),
    "encoder_contract": (
        {"huggingface"},
        "One record per store: the tower's weights, the normalisation and the precision.",
    ),
    "exclusions": (
        {"json"},
        "The pictures and samples that `mm-assets exclude` has recorded. No release lists them.",
    ),
    "split_manifest": (
        {"parquet"},
        "One row per sample, with its split. A group that a release has placed never moves.",
    ),
    "cache_release": (
        {"json"},
        "One immutable record naming every file of the cache by digest. `open_cache` reads it.",
    ),
    "dataset_card": (
        {"markdown"},
        "The current release's dataset card and Croissant metadata, with each dataset's licence.",
    ),
}


def _contract(build: Build, kind: str) -> Fact:
    build.run_contract(kind)
    return contract_fact(build.inputs.contract(kind))


_WHOLE: dict[str, Callable[[Build], Fact]] = {
    "tokenizer_contract": lambda build: _contract(build, "tokenizer"),
    "encoder_contract": lambda build: _contract(build, "encoder"),
    "exclusions": lambda build: exclusions_fact(build.inputs.exclusions),
    "split_manifest": shown_manifest,
    "cache_release": reported_release,
    "dataset_card": lambda build: card_fact(build.inputs.store, find_id(build.inputs.store, None)),
}


def assets(site: Site) -> list[dg.AssetsDefinition]:
    shards = dg.DynamicPartitionsDefinition(name=site.partitions)

    def define(name: str) -> dg.AssetsDefinition:
        options: dict[str, Any] = {"dagster_type": dg.Nothing}
        if name in STAGES:
            # One run for a whole range: a run for each shard would load the model again each time.
            options |= {"partitions_def": shards, "backfill_policy": dg.BackfillPolicy.single_run()}
        elif name == "cache_release":
            options = {"io_manager_key": site.name(RELEASE), "dagster_type": dg.Any}

        @dg.asset(
            key=site.key(name),
            deps=list(map(site.key, DEPS[name])),
            kinds=_SHOWN[name][0],
            description=_SHOWN[name][1],
            code_version=code_version(name),
            group_name=site.name("mm_assets"),
            required_resource_keys={site.name(BUILD)},
            output_required=False,
            **options,
        )
        def asset(context: dg.AssetExecutionContext) -> Events:
            if name in STAGES:
                yield from materialize_shards(context, site)
            else:
                yield from materialize_whole(context, site, _WHOLE[name])

        return asset

    return list(map(define, DEPS))
