"""Receipts as Dagster events. The store is the truth, and Dagster's history follows it."""

from collections.abc import Mapping, Sequence
from typing import Any

import dagster as dg

from mm_assets.defs.metadata import receipt_metadata
from mm_assets.stages.inputs import Chain
from mm_assets.stages.plan import STAGES

DATA_VERSION = "dagster/data_version"


def materialization(
    chain: Chain, stage: str, more_metadata: Mapping[str, Any] | None = None
) -> dg.AssetMaterialization:
    """One shard's own event, with the tags that Dagster puts on the events that it makes."""
    receipt, definition = chain.receipts[stage], STAGES[stage]
    read = {}
    if definition.after:
        read[definition.after] = chain.receipts[definition.after].data_version
    if definition.contract in ("tokenizer", "encoder"):
        read[f"{definition.contract}_contract"] = receipt.work.inputs[definition.contract][:16]
    if stage == "validated_rows":
        read["source_shards"] = chain.receipts["source_shards"].data_version
    return dg.AssetMaterialization(
        stage,
        partition=chain.shard.path,
        metadata={**receipt_metadata(receipt), **(more_metadata or {})},
        tags={
            DATA_VERSION: receipt.data_version,
            "dagster/data_version_is_user_provided": "true",
            "dagster/code_version": str(receipt.work.version),
            **{f"dagster/input_data_version/{asset}": version for asset, version in read.items()},
        },
    )


def report_chains(instance: dg.DagsterInstance, chains: Sequence[Chain]) -> None:
    """Adds a runless event for each receipt that is not its partition's latest."""
    for stage in STAGES:
        latest = instance.event_log_storage.get_latest_tags_by_partition(
            dg.AssetKey(stage), dg.DagsterEventType.ASSET_MATERIALIZATION, [DATA_VERSION]
        )
        for chain in chains:
            receipt = chain.receipts.get(stage)
            known = latest.get(chain.shard.path, {}).get(DATA_VERSION)
            if receipt and known != receipt.data_version:
                instance.report_runless_asset_event(materialization(chain, stage))
