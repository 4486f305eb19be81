"""Checks that receipts form a chain from each shard's digest and the contracts to the release."""

from collections.abc import Mapping
from typing import Any

from mm_assets.io.digests import digest_json
from mm_assets.lineage.audit.evidence import Evidence
from mm_assets.lineage.audit.faults import Faults
from mm_assets.pipeline.steps import proof, split_manifest
from mm_assets.settings.fields import SCORERS
from mm_assets.store.receipts import Receipt
from mm_assets.store.releases import Partition, provenance_name
from mm_assets.store.store import receipt_name

_OWN_SUMMARY = {
    "source_shards": {"path": "path", "shard": "sha256", "pictures": "pictures_sha256"},
    "graph_overlay": {
        "overlay": "sha256",
        "overlay_path": "path",
        "overlay_pictures": "pictures_sha256",
    },
}
"""The inputs that come from the source, and where the same receipt's summary repeats each."""
_SETTINGS_IN_CONTRACTS = {
    "encoder": {"precision": "precision"},
    "teacher": {"precision": "precision", "teacher_top_k": "k"},
    "reference": {"precision": "precision"},
}


def check_links(evidence: Evidence, faults: Faults) -> None:
    release, provenance = evidence.release, evidence.provenance
    with faults.catching(name := provenance_name(release.id)):
        _check_contracts(evidence, faults)
        keys = sorted(partition.key for partition in release.partitions)
        if faults.require(
            keys == sorted(provenance.shard_receipts), name, "lists other shards than the release"
        ):
            for partition in release.partitions:
                _check_partition(evidence, partition, faults)
            _check_manifest(evidence, faults)
            _check_release_spec(evidence, faults)


def _check_contracts(evidence: Evidence, faults: Faults) -> None:
    release, provenance, contracts = evidence.release, evidence.provenance, evidence.contracts
    name = provenance_name(release.id)
    kinds = {stage.contract for stage in release.description.stages if stage.contract}
    faults.require(
        kinds == release.contracts.keys() == provenance.contracts.keys(),
        name,
        "names other kinds of contract than the release",
    )
    for kind, contract in contracts.items():
        file, identity = release.contracts[kind], contract.identity
        faults.require(
            provenance.contracts[kind].fingerprint == contract.fingerprint,
            name,
            f"has another {kind} contract than the release",
        )
        held = {s: identity[key] for s, key in _SETTINGS_IN_CONTRACTS.get(kind, {}).items()}
        _check_settings(file.name, held, provenance.settings, faults)
        receipt = _store_receipt(evidence, f"{kind}_contract")
        _check_inputs(receipt, {kind: contract.fingerprint}, faults)
        faults.require(
            receipt.outputs == {"contract": file},
            _name(receipt),
            "names another contract file than the release",
        )
        if kind in proof.CONTRACTS and evidence.proof:
            _check_inputs(evidence.proof, {kind: contract.fingerprint}, faults)
        if kind in SCORERS:
            faults.require(
                identity["vocab_fingerprint"]
                == contracts["tokenizer"].identity["vocab_fingerprint"],
                file.name,
                "has another vocabulary than the tokenizer contract",
            )


def _check_partition(evidence: Evidence, partition: Partition, faults: Faults) -> None:
    release, provenance = evidence.release, evidence.provenance
    keys, stages = provenance.shard_receipts[partition.key], release.description.stages
    if keys.keys() != {stage.name for stage in stages}:
        fault = f"does not name one receipt for each stage of {partition.key}"
        faults.add(provenance_name(release.id), fault)
        return
    receipts = {stage: evidence.receipts[stage, key] for stage, key in keys.items()}
    settings = provenance.settings_of(partition.dataset)
    for stage in stages:
        receipt = receipts[stage.name]
        with faults.catching(_name(receipt)):
            expected = {"path": partition.shard} if "path" in receipt.spec.inputs else {}
            if stage.after:
                earlier = receipts[stage.after]
                taken = {name: earlier.outputs[name].sha256 for name in stage.takes}
                expected |= taken or earlier.spec.inputs
            if stage.contract:
                expected[stage.contract] = evidence.contracts[stage.contract].fingerprint
            _check_inputs(receipt, expected, faults)
        repeated = _OWN_SUMMARY.get(stage.name, {})
        _check_inputs(receipt, {i: receipt.summary.get(s) for i, s in repeated.items()}, faults)
        _check_settings(_name(receipt), receipt.spec.settings, settings, faults)
        for output, file in receipt.outputs.items():
            faults.require(
                partition.files.get(output) == file,
                _name(receipt),
                f"made other {output} than the release holds for {partition.key}",
            )
    made = {output for receipt in receipts.values() for output in receipt.outputs}
    for output in partition.files.keys() - made:
        faults.add(partition.files[output].name, f"is in no receipt of {partition.key}")
    facts = receipts["source_shards"].summary
    faults.require(
        (facts["config"], facts.get("first_row", 0), facts["rows"])
        == (partition.config, partition.first_row, partition.rows),
        _name(receipts["source_shards"]),
        f"gives {partition.key} another config or other rows than the release",
    )


def _check_manifest(evidence: Evidence, faults: Faults) -> None:
    release, receipt = evidence.release, _store_receipt(evidence, split_manifest.NAME)
    digests = [
        [part.key, *(part.files[name].sha256 for name in release.description.manifest_reads)]
        for part in release.partitions
    ]
    _check_inputs(receipt, {"shards": digest_json(digests)}, faults)
    _check_settings(_name(receipt), receipt.spec.settings, evidence.provenance.settings, faults)
    own = {n: file for n, file in release.attachments.items() if n in split_manifest.ATTACHMENTS}
    faults.require(
        receipt.outputs == {"manifest": release.manifest, "rejects": release.rejects, **own},
        _name(receipt),
        "made another manifest or other rejects than the release holds",
    )


def _check_release_spec(evidence: Evidence, faults: Faults) -> None:
    name, provenance = provenance_name(evidence.release.id), evidence.provenance
    expected = {kind: contract.fingerprint for kind, contract in evidence.contracts.items()}
    versions = {
        partition: {s: [key, evidence.receipts[s, key].data_version] for s, key in keys.items()}
        for partition, keys in provenance.shard_receipts.items()
    }
    faults.require(
        (expected | {"shards": digest_json(versions)}).items() <= provenance.spec.inputs.items(),
        name,
        "was published from other receipts or contracts than it names",
    )
    _check_settings(name, provenance.spec.settings, provenance.settings, faults)


def _store_receipt(evidence: Evidence, stage: str) -> Receipt:
    return evidence.receipts[stage, evidence.provenance.store_receipts[stage]]


def _check_inputs(receipt: Receipt, expected: Mapping[str, str | None], faults: Faults) -> None:
    for name, digest in expected.items():
        if (read := receipt.spec.inputs.get(name)) != digest:
            faults.add(
                _name(receipt), f"breaks the chain: its input {name} is {read}, not {digest}"
            )


def _check_settings(
    name: str, settings: Mapping[str, Any], released: Mapping[str, Any], faults: Faults
) -> None:
    for setting, value in settings.items():
        if (recorded := released.get(setting)) != value:
            faults.add(name, f"was made with {setting} = {value!r}; the release says {recorded!r}")


def _name(receipt: Receipt) -> str:
    return receipt_name(receipt.spec.stage, receipt.spec.key)
