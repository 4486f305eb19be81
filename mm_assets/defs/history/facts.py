"""What the store holds of each asset, in the terms of a Dagster event, upstream assets first."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from mm_assets.defs.history import metadata
from mm_assets.graph import STEPS
from mm_assets.pipeline.build import Build
from mm_assets.pipeline.inputs import PartitionState
from mm_assets.pipeline.steps.order import STAGES, wanted_stages
from mm_assets.store.contract import Contract
from mm_assets.store.excluded import read_exclusions
from mm_assets.store.exclusions import Exclusions
from mm_assets.store.receipts import Receipt
from mm_assets.store.releases import Provenance, readable_current
from mm_assets.store.store import Store

EXCLUSIONS = "exclusions"
_DIGITS = 16


@dataclass(frozen=True)
class Fact:
    asset: str
    partition: str | None
    version: str
    metadata: Callable[[], Mapping[str, Any]]
    """Called only for a fact that becomes an event, which few do."""


def build_facts(build: Build, keys: Iterable[str] | None = None) -> Iterator[Fact]:
    """All that a build has so far. With `keys`, only up to the stages of those partitions."""
    inputs, store = build.inputs, build.inputs.store
    off = STAGES.keys() - {stage.name for stage in wanted_stages(inputs.settings)}
    yield from _contract_facts(build.contracts)
    yield exclusions_fact(inputs.exclusions)
    for key in build.partitions if keys is None else keys:
        yield from _partition_facts(store, key, build.partitions[key].receipts, off)
    if keys is None and (made := build.release or build.manifest):
        current = readable_current(store)
        if current and inputs.settings.max_source_shards and not current[0].partial:
            # The assets stand for what `open_cache` gives, and a trial only lies beside that.
            yield from _last_facts(store, current[1], trial=build.release)
        elif isinstance(made, Provenance):
            yield from _last_facts(store, made)
        else:
            yield _manifest_fact(made.receipt)


def release_facts(
    store: Store, provenance: Provenance, partitions: Iterable[PartitionState] | None = None
) -> Iterator[Fact]:
    """All that a release was made from. Its `partitions` are read from the store if not given."""
    yield from _contract_facts(provenance.contracts)
    exclusions = read_exclusions(store)
    if is_followed := provenance.spec.inputs.get(EXCLUSIONS) in (None, exclusions.digest):
        yield exclusions_fact(exclusions)
    known = {partition.key: partition.receipts for partition in partitions or ()}
    for key, stages in provenance.partition_receipts.items():
        receipts = known.get(key) or {s: store.receipt(s, k) for s, k in stages.items()}
        yield from _partition_facts(store, key, receipts, STAGES)
    yield from _last_facts(store, provenance)
    if not is_followed:  # Last, so that Dagster calls the release unsynced.
        yield exclusions_fact(exclusions)


def withdrawal_facts(store: Store, release: str) -> list[Fact]:
    """In the place of a release that a purge has withdrawn with no successor."""
    note = "A purge withdrew this release, and left no sample to publish."
    shown = {"withdrawn": release, "store": store.location, "note": note}
    assets = ("cache_release", "dataset_card")
    return [Fact(asset, None, f"withdrawn-{release}", shown.copy) for asset in assets]


def _contract_facts(contracts: Mapping[str, Contract]) -> Iterator[Fact]:
    for kind, contract in contracts.items():
        if (asset := f"{kind}_contract") in STEPS:
            shown = partial(metadata.contract, contract)
            yield Fact(asset, None, contract.fingerprint[:_DIGITS], shown)


def exclusions_fact(exclusions: Exclusions) -> Fact:
    # A purge leaves the digest as it is.
    counts = metadata.exclusions(exclusions)
    return Fact(EXCLUSIONS, None, f"{exclusions.digest[:_DIGITS]}-{counts['purged']}", counts.copy)


def _partition_facts(
    store: Store, key: str, receipts: Mapping[str, Receipt], off: Collection[str]
) -> Iterator[Fact]:
    """A stage that is off has one too, or Dagster would wait for it, and warn of its lack."""
    for name, stage in STAGES.items():
        if receipt := receipts.get(name):
            shown = partial(metadata.stage, store, key, receipt)
            yield Fact(name, key, receipt.data_version, shown)
        elif name in off and stage.after in receipts:
            why = {"switched_off": f"Nothing was made. Set {stage.switch} to switch it on."}
            yield Fact(name, key, "off", why.copy)


def _last_facts(store: Store, shown: Provenance, trial: Provenance | None = None) -> list[Fact]:
    release = shown.release
    return [
        _manifest_fact(store.receipt("split_manifest", shown.store_receipts["split_manifest"])),
        Fact("cache_release", None, release, partial(metadata.release, store, shown, trial)),
        Fact("dataset_card", None, release, partial(metadata.card, store, release)),
    ]


def _manifest_fact(receipt: Receipt) -> Fact:
    return Fact("split_manifest", None, receipt.data_version, partial(metadata.manifest, receipt))
