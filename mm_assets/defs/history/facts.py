"""What the store holds of each asset, in the terms of a Dagster event."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from mm_assets.defs.graph import CONTRACTS
from mm_assets.defs.history import metadata
from mm_assets.errors import SettingsError
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.planning.plan import Plan
from mm_assets.pipeline.steps.order import STAGES
from mm_assets.store.contract import Contract
from mm_assets.store.exclusions import Exclusions
from mm_assets.store.receipts import Receipt
from mm_assets.store.releases import Provenance, card_folder
from mm_assets.store.store import Store

_DIGITS = 16


@dataclass(frozen=True)
class Fact:
    asset: str
    partition: str | None
    version: str
    reads: Mapping[str, str]
    """The version of each upstream asset, where one version says it all."""
    metadata: Callable[[], Mapping[str, Any]]
    """Called only for a fact that becomes an event, which few do."""


def shard_fact(store: Store, shard: str, receipts: Mapping[str, Receipt], stage: str) -> Fact:
    receipt = receipts[stage]
    reads = {name: earlier.data_version for name, earlier in receipts.items()}
    if kind := STAGES[stage].contract:
        reads[f"{kind}_contract"] = receipt.spec.inputs[kind][:_DIGITS]
    return Fact(stage, shard, receipt.data_version, reads, partial(metadata.shard, store, receipt))


def contract_fact(contract: Contract) -> Fact:
    version = contract.fingerprint[:_DIGITS]
    return Fact(
        f"{contract.kind}_contract", None, version, {}, partial(metadata.contract, contract)
    )


def why_off(stage: str) -> str:
    return f"Nothing was made. Set {STAGES[stage].switch} to switch it on."


def off_fact(stage: str, shard: str | None) -> Fact:
    return Fact(stage, shard, "off", {}, lambda: {"switched_off": why_off(stage)})


def exclusions_fact(found: Exclusions) -> Fact:
    return Fact("exclusions", None, found.digest[:_DIGITS], {}, partial(metadata.exclusions, found))


def card_fact(store: Store, release: str) -> Fact:
    def written() -> dict[str, Any]:
        from mm_assets.report.card import write_card
        from mm_assets.report.card.facts import gather_facts

        folder, card = card_folder(release), gather_facts(store, release)
        with suppress(SettingsError):  # The server of pages tries again.
            write_card(store, release, store.files.local_folder / folder, card)
        licences = [[one.name, one.credit.license or "unknown"] for one in card.datasets]
        return {
            "card": metadata.link(store, f"{folder}/README.md"),
            "croissant": metadata.link(store, f"{folder}/croissant.json"),
            "licences": metadata.table(["dataset", "licence"], licences),
            "warnings": metadata.table(["warning"], [[one] for one in card.warnings]),
        }

    return Fact("dataset_card", None, release, {"cache_release": release}, written)


def manifest_fact(receipt: Receipt, exclusions: Exclusions) -> Fact:
    shown, reads = partial(metadata.manifest, receipt), {"exclusions": exclusions.digest[:_DIGITS]}
    return Fact("split_manifest", None, receipt.data_version, reads, shown)


def release_fact(store: Store, provenance: Provenance) -> Fact:
    reads = {"split_manifest": _manifest_receipt(store, provenance).data_version}
    shown = partial(metadata.release, store, provenance)
    return Fact("cache_release", None, provenance.release, reads, shown)


def partition_facts(inputs: Inputs, partitions: Iterable[PartitionState]) -> list[Fact]:
    """Every receipt of these partitions, and the contracts that they were made under."""
    facts = [
        shard_fact(inputs.store, partition.key, partition.receipts, stage)
        for partition in partitions
        for stage in partition.receipts
    ]
    kinds = {STAGES[fact.asset].contract for fact in facts}
    return [*facts, *(contract_fact(inputs.contract(k)) for k in CONTRACTS.values() if k in kinds)]


def plan_facts(inputs: Inputs, plan: Plan) -> list[Fact]:
    closing = _closing_facts(inputs.store, plan.release) if plan.release else []
    return [*partition_facts(inputs, plan.partitions), *closing]


def recorded_facts(store: Store, provenance: Provenance) -> Iterator[Fact]:
    """All that a release was made from, read from the store alone."""
    yield from (contract_fact(provenance.contracts[kind]) for kind in CONTRACTS.values())
    for shard, keys in provenance.shard_receipts.items():
        receipts = {
            stage: store.receipt(stage, key) for stage, key in keys.items() if stage in STAGES
        }
        yield from (shard_fact(store, shard, receipts, stage) for stage in receipts)
    yield from _closing_facts(store, provenance)


def _closing_facts(store: Store, provenance: Provenance) -> list[Fact]:
    return [
        exclusions_fact(exclusions := Exclusions(store)),
        manifest_fact(_manifest_receipt(store, provenance), exclusions),
        release_fact(store, provenance),
        card_fact(store, provenance.release),
    ]


def _manifest_receipt(store: Store, provenance: Provenance) -> Receipt:
    return store.receipt("split_manifest", provenance.store_receipts["split_manifest"])
