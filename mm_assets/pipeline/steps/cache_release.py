"""Publishes an immutable record of every file of the cache, and moves `current` to it."""

import time
from collections.abc import Sequence

from mm_assets.io.digests import digest_json
from mm_assets.pipeline.choosing.moves import count_moves
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.run_info import run_info
from mm_assets.pipeline.splits import named_split
from mm_assets.pipeline.steps import proof, split_manifest
from mm_assets.pipeline.steps.contracts import contract_spec, record_contract
from mm_assets.pipeline.steps.order import wanted_stages
from mm_assets.pipeline.steps.split_manifest import ATTACHMENTS, Manifest
from mm_assets.pipeline.steps.stage import ModelStage
from mm_assets.settings.fields import MODEL_PLACES, SOURCE_PLACES, SPLIT_SETTINGS
from mm_assets.store import releases
from mm_assets.store.description import ID_SCHEME, Description, FeatureSet, StageSpec
from mm_assets.store.formats.tables import TABLES
from mm_assets.store.receipts import Receipt, TaskSpec
from mm_assets.store.records import Damaged
from mm_assets.store.releases import Partition, Provenance, Release

NAME = "cache_release"
LOCATIONS = (*SOURCE_PLACES, *MODEL_PLACES, "datasets", "eval_sets")


def release_spec(inputs: Inputs, partitions: Sequence[PartitionState]) -> TaskSpec:
    """Every key comes from one `Inputs`, so shards made under other settings cannot get in."""
    receipts = {
        partition.key: {s: [r.spec.key, r.data_version] for s, r in partition.receipts.items()}
        for partition in partitions
    }
    contracts = {kind: inputs.contract(kind).fingerprint for kind in inputs.contract_kinds}
    return TaskSpec(
        stage=NAME,
        version=split_manifest.VERSION,
        settings=inputs.settings.pick(
            *SPLIT_SETTINGS,
            "source_splits",
            "max_reject_fraction",
            "max_source_shards",
            "where",
            "drop_duplicates",
        ),
        inputs={
            "shards": digest_json(receipts),
            "files": digest_json(inputs.cut_shards(partitions)),
            "exclusions": inputs.exclusions.digest,
            "credits": digest_json({n: one.model_dump() for n, one in inputs.credits.items()}),
            **contracts,
        },
    )


def published(inputs: Inputs, partitions: Sequence[PartitionState]) -> Provenance | None:
    """The release of these complete partitions, if it is in place and whole."""
    store, key = inputs.store, release_spec(inputs, partitions).key
    current = releases.readable_current(store)
    if current is None:
        return None
    beside_a_full_release = inputs.settings.max_source_shards and not current[0].partial
    candidates = releases.readable_provenances(store) if beside_a_full_release else [current[1]]
    for provenance in candidates:
        if provenance.spec.key == key and _whole(inputs, provenance):
            return provenance
    return None


def _whole(inputs: Inputs, provenance: Provenance) -> bool:
    store = inputs.store
    contracts = {kind: inputs.contract(kind) for kind in inputs.contract_kinds}
    locations = inputs.pinned_settings.pick(*LOCATIONS)
    try:
        release = releases.read_release(store, provenance.release)
        for stage in provenance.store_receipts.keys() & {split_manifest.NAME, proof.NAME}:
            store.receipt(stage, provenance.store_receipts[stage])
    except Damaged:
        return False
    whole = [release.manifest, release.rejects, *release.attachments.values()]
    return (
        all(provenance.settings.get(name) == value for name, value in locations.items())
        and all(store.done(contract_spec(contract)) for contract in contracts.values())
        and all(map(store.files.holds, [*whole, *provenance.ledger, *provenance.exclusions]))
    )


def publish_release(
    inputs: Inputs,
    partitions: Sequence[PartitionState],
    manifest: Manifest,
    run_id: str,
    gate: releases.Gate | None,
    proven: Receipt | None = None,
) -> Provenance:
    if provenance := published(inputs, partitions):
        return provenance
    started, store = time.monotonic(), inputs.store
    current = releases.readable_current(store)
    contracts = {kind: record_contract(inputs, kind, run_id) for kind in inputs.contract_kinds}
    proven = proven or proof.record_proof(inputs, partitions, run_id)
    wholes = [*contracts.values(), proven, manifest.receipt]
    release = Release(
        partial=inputs.settings.max_source_shards is not None,
        description=describe(inputs),
        contracts={kind: receipt.outputs["contract"] for kind, receipt in contracts.items()},
        partitions=[
            Partition(
                key=partition.key,
                shard=partition.shard.path,
                config=partition.shard.config,
                dataset=partition.shard.dataset,
                layout=partition.facts.layout,
                first_row=partition.facts.first_row,
                rows=partition.facts.rows,
                source_split=named_split(inputs, partition.facts),
                files=dict(partition.files()),
            )
            for partition in partitions
        ],
        manifest=manifest.receipt.outputs["manifest"],
        rejects=manifest.receipt.outputs["rejects"],
        datasets=inputs.credits,
        attachments={n: f for n, f in manifest.receipt.outputs.items() if n in ATTACHMENTS},
    ).identified()
    counts = manifest.receipt.summary
    accounted = counts["rows"] + counts["rejected"] + sum(counts["left_out"].values())
    assert accounted == sum(part.rows for part in release.partitions)
    ledger = manifest.selection.ledger
    inputs.exclusions.journal.mend()
    if not release.partial:
        ledger.append(manifest.selection.placed.entries)
    moves = count_moves(store, release, manifest.selection)
    had = {one.shard for one in current[0].partitions} if current and not release.partial else set()
    made = run_info(run_id, time.monotonic() - started)
    try:
        created_at = releases.read_provenance(store, release.id).created_at
    except Damaged:
        created_at = made.finished_at
    provenance = Provenance(
        release=release.id,
        spec=release_spec(inputs, partitions),
        run_info=made,
        created_at=created_at,
        settings=inputs.pinned_settings.model_dump(exclude={"store"}),
        contracts={kind: inputs.contract(kind) for kind in contracts},
        store_receipts={r.spec.stage: r.spec.key for r in wholes},
        partition_receipts={
            partition.key: {stage: r.spec.key for stage, r in partition.receipts.items()}
            for partition in partitions
        },
        shard_digests=inputs.cut_shards(partitions),
        ledger=ledger.files,
        exclusions=inputs.exclusions.journal.files,
        summary={
            **counts,
            "partial": release.partial,
            **moves,
            "shards_removed": len(had - {partition.shard.path for partition in partitions}),
        },
    )
    releases.publish(store, release, provenance, gate)
    return provenance


def describe(inputs: Inputs) -> Description:
    stages = wanted_stages(inputs.settings)
    return Description(
        stages=[
            StageSpec(name=s.name, after=s.after, contract=s.contract, takes=list(s.takes))
            for s in stages
        ],
        tables={name: schema.names for name, schema in TABLES.items()},
        id_scheme=ID_SCHEME,
        feature_sets={
            stage.contract: FeatureSet(
                stage=stage.name,
                contract=stage.contract,
                table=stage.takes[0],
                key_column=stage.key_column,
                rows_column=stage.rows_column,
                outputs=stage.kind(inputs).described(),
                ragged=stage.is_ragged(inputs),
                entries=stage.output,
            )
            for stage in stages
            if isinstance(stage, ModelStage)
        },
        manifest_reads=list(split_manifest.MANIFEST_INPUTS),
        ledger_settings=list(SPLIT_SETTINGS),
    )
