"""Publishes an immutable record of every file of the cache, and moves `current` to it."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from mm_assets.errors import SourceError
from mm_assets.io.digests import digest_json
from mm_assets.pipeline.authorship import maker
from mm_assets.pipeline.inputs import Chain, Inputs
from mm_assets.pipeline.splits import SPLIT_SETTINGS
from mm_assets.pipeline.steps import split_manifest
from mm_assets.pipeline.steps.contracts import contract_work, record_contract
from mm_assets.pipeline.steps.split_manifest import Manifest
from mm_assets.store import releases
from mm_assets.store.formats.tables import read_table
from mm_assets.store.receipts import Work
from mm_assets.store.records import Damaged, FileRef
from mm_assets.store.releases import Partition, Provenance, Release
from mm_assets.store.store import Store

NAME = "cache_release"
LOCATIONS = ("source", "overlay", "model", "revision", "teacher_model", "teacher_revision")


def release_work(inputs: Inputs, chains: Sequence[Chain]) -> Work:
    """Every key comes from one `Inputs`, so shards made under other settings cannot get in."""
    shards = {
        chain.shard.path: {s: [r.work.key, r.data_version] for s, r in chain.receipts.items()}
        for chain in chains
    }
    contracts = {kind: inputs.contract(kind).fingerprint for kind in inputs.contract_kinds}
    return Work(
        stage=NAME,
        version=split_manifest.VERSION,
        settings=inputs.settings.pick(*SPLIT_SETTINGS, "max_reject_fraction", "max_source_shards"),
        inputs={"shards": digest_json(shards), **contracts},
    )


def published(inputs: Inputs, chains: Sequence[Chain]) -> Provenance | None:
    """The release of these complete chains, if it is in place and whole."""
    store, key = inputs.store, release_work(inputs, chains).key
    current = releases.readable_current(store)
    if current is None:
        return None
    beside_a_full_release = inputs.settings.max_source_shards and not current[0].partial
    candidates = releases.readable_provenances(store) if beside_a_full_release else [current[1]]
    for provenance in candidates:
        if provenance.work.key == key and _whole(inputs, provenance):
            return provenance
    return None


def _whole(inputs: Inputs, provenance: Provenance) -> bool:
    store = inputs.store
    contracts = {kind: inputs.contract(kind) for kind in inputs.contract_kinds}
    locations = inputs.pinned_settings.pick(*LOCATIONS)
    try:
        release = releases.read_release(store, provenance.release)
        store.receipt(split_manifest.NAME, provenance.store_receipts[split_manifest.NAME])
    except Damaged:
        return False
    return (
        all(provenance.settings.get(name) == value for name, value in locations.items())
        and all(store.done(contract_work(contract)) for contract in contracts.values())
        and all(map(store.files.holds, [release.manifest, release.rejects, *provenance.ledger]))
    )


def reject_rate(accepted: int, rejected: int) -> float:
    return rejected / max(1, accepted + rejected)


def reject_rates(configs: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
    return {
        config: reject_rate(counts["rows"], counts["rejected"])
        for config, counts in configs.items()
    }


def publish_release(
    inputs: Inputs, chains: Sequence[Chain], manifest: Manifest, run_id: str
) -> Provenance:
    if provenance := published(inputs, chains):
        return provenance
    started, store = time.monotonic(), inputs.store
    _refuse_many_rejects(manifest, inputs.settings.max_reject_fraction)
    current = releases.readable_current(store)
    before = current[1] if current else None
    _refuse_emptying(manifest, before)
    contracts = {kind: record_contract(inputs, kind, run_id) for kind in inputs.contract_kinds}
    release = Release(
        partial=inputs.settings.max_source_shards is not None,
        contracts={kind: receipt.outputs["contract"] for kind, receipt in contracts.items()},
        partitions=[
            Partition(
                shard=chain.shard.path,
                config=chain.shard.config,
                rows=chain.facts.rows,
                files=dict(chain.files()),
            )
            for chain in chains
        ],
        **manifest.receipt.outputs,
    )
    counts = manifest.receipt.summary
    assert counts["rows"] + counts["rejected"] == sum(part.rows for part in release.partitions)
    if not release.partial:
        manifest.ledger.append(manifest.placements)
    left_train = _groups_that_left_train(store, release.manifest, manifest.receipt.work.settings)
    had = before.shard_receipts.keys() if before and not release.partial else set()
    made = maker(run_id, time.monotonic() - started)
    try:
        created_at = releases.read_provenance(store, release.id).created_at
    except Damaged:
        created_at = made.finished_at
    provenance = Provenance(
        release=release.id,
        work=release_work(inputs, chains),
        maker=made,
        created_at=created_at,
        settings=inputs.pinned_settings.model_dump(exclude={"store"}),
        contracts={kind: inputs.contract(kind) for kind in contracts},
        store_receipts={r.work.stage: r.work.key for r in [*contracts.values(), manifest.receipt]},
        shard_receipts={
            chain.shard.path: {stage: r.work.key for stage, r in chain.receipts.items()}
            for chain in chains
        },
        ledger=manifest.ledger.files,
        summary={
            **counts,
            "partial": release.partial,
            "groups_left_train": left_train,
            "shards_removed": len(had - {chain.shard.path for chain in chains}),
        },
    )
    releases.publish(store, release, provenance)
    return provenance


def _refuse_many_rejects(manifest: Manifest, limit: float | None) -> None:
    configs = manifest.receipt.summary["configs"]
    lines = [
        f"{config} rejects {rate:.1%} of its rows "
        f"({', '.join(f'{n} {reason}' for reason, n in configs[config]['reasons'].items())})."
        for config, rate in reject_rates(configs).items()
        if limit is not None and rate > limit
    ]
    if lines:
        way_out = f"No release: max_reject_fraction is {limit}. Mend the rows, or raise it."
        raise SourceError("\n".join([*lines, way_out]))


def _refuse_emptying(manifest: Manifest, current: Provenance | None) -> None:
    summary = manifest.receipt.summary
    if current and current.summary["rows"] and not summary["rows"]:
        reasons = sorted({r for counts in summary["configs"].values() for r in counts["reasons"]})
        raise SourceError(
            f"No row was accepted ({', '.join(reasons) or 'the shards are empty'}), so release "
            f"{current.release} stays current. Mend the source or the settings."
        )


def _groups_that_left_train(store: Store, manifest: FileRef, split_settings: dict[str, Any]) -> int:
    """Held-out groups that were in train in the latest release that had them."""
    earlier = releases.readable_provenances(store)
    # A trial that is not current has had no say; under one ledger, no group can move.
    earlier = [p for p in earlier if not p.summary["partial"]] or earlier
    if all(split_settings.items() <= p.settings.items() and p.ledger for p in earlier):
        return 0
    held_out = {group for group, split in _splits(store, manifest).items() if split != "train"}
    left = 0
    for provenance in earlier:
        with suppress(Damaged):
            before = _splits(store, releases.read_release(store, provenance.release).manifest)
            left += sum(before.get(group) == "train" for group in held_out)
            held_out -= before.keys()
        if not held_out:
            break
    return left


def _splits(store: Store, manifest: FileRef) -> dict[str, str]:
    groups, splits = read_table(store, manifest, ["group_id", "split"]).to_pydict().values()
    return dict(zip(groups, splits, strict=True))
