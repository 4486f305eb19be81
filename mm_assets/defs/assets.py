"""The asset graph. Each asset has a module of the same name in `stages/`."""

from collections.abc import Iterator
from typing import Any

import dagster as dg

from mm_assets.defs.history import report_chains
from mm_assets.defs.metadata import receipt_metadata
from mm_assets.defs.partitions import SHARDS
from mm_assets.defs.resources import BUILD
from mm_assets.defs.steps import materialize_contract, materialize_shards, step
from mm_assets.stages.plan import STAGES

GROUP = "mm_assets"
_EVERY: dict[str, Any] = {"group_name": GROUP, "required_resource_keys": {BUILD}}


def _per_shard(
    name: str, deps: list[str], kinds: set[str], description: str
) -> dg.AssetsDefinition:
    # One run for a whole range: a run for each shard would load the model again each time.
    @dg.asset(
        name=name,
        deps=deps,
        kinds=kinds,
        description=description,
        partitions_def=SHARDS,
        backfill_policy=dg.BackfillPolicy.single_run(),
        code_version=str(STAGES[name].version),
        dagster_type=dg.Nothing,  # type: ignore[arg-type]
        **_EVERY,
    )
    def shards(context: dg.AssetExecutionContext) -> Iterator[Any]:
        yield from materialize_shards(context)

    return shards


source_shards = _per_shard(
    "source_shards",
    [],
    {"parquet"},
    "One record per shard: its SHA-256, size, rows and schema. The shard is not copied.",
)
graph_overlay = _per_shard(
    "graph_overlay",
    ["source_shards"],
    {"parquet"},
    "One record per shard: the overlay file that completes it, checked row by row, if any.",
)
validated_rows = _per_shard(
    "validated_rows",
    ["source_shards", "graph_overlay"],
    {"parquet"},
    "One row per accepted source row, with its identity and its images' digests; and rejects.",
)
tokenized_rows = _per_shard(
    "tokenized_rows",
    ["validated_rows", "tokenizer_contract"],
    {"huggingface"},
    "One sample per row that fits: cap, grids, ids and labels, from image sizes alone.",
)
encoded_cache = _per_shard(
    "encoded_cache",
    ["tokenized_rows", "encoder_contract"],
    {"pytorch", "gpu"},
    "One entry per distinct image of a shard: its codes. No image is encoded twice.",
)
teacher_topk = _per_shard(
    "teacher_topk",
    ["tokenized_rows"],
    {"pytorch", "gpu"},
    "One row per supervised token: a teacher's top-k. Optional: `teacher_model` switches it on.",
)


@dg.asset(kinds={"huggingface"}, code_version="1", **_EVERY)
def tokenizer_contract(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
    """One record per store: the vocabulary, template and geometry that tokens are made with."""
    return materialize_contract(context, "tokenizer")


@dg.asset(kinds={"huggingface"}, code_version="1", **_EVERY)
def encoder_contract(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
    """One record per store: the tower's weights, the normalisation and the precision."""
    return materialize_contract(context, "encoder")


@dg.asset(deps=[encoded_cache], kinds={"parquet"}, code_version="1", **_EVERY)
def split_manifest(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
    """One row per sample, with its split. A group that a release has placed never moves."""
    with step(context) as build:
        receipt = build.run_manifest().receipt
        report_chains(context.instance, build.complete_chains)
    version = dg.DataVersion(receipt.data_version)
    return dg.MaterializeResult(metadata=receipt_metadata(receipt), data_version=version)


@dg.asset(deps=[split_manifest, teacher_topk], kinds={"json"}, code_version="1", **_EVERY)
def cache_release(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
    """One immutable record naming every file of the cache by digest. `open_cache` reads it."""
    with step(context) as build:
        provenance = build.run_release()
    metadata = {"release": provenance.release, **provenance.summary}
    return dg.MaterializeResult(metadata=metadata, data_version=dg.DataVersion(provenance.release))


ASSETS = [
    source_shards,
    graph_overlay,
    validated_rows,
    tokenizer_contract,
    encoder_contract,
    tokenized_rows,
    encoded_cache,
    teacher_topk,
    split_manifest,
    cache_release,
]
