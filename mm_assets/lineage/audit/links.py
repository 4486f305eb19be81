"""Checks that receipts form a chain from each shard's digest and the contracts to the release."""

from collections.abc import Mapping
from typing import Any

from mm_assets.io.digests import digest_json
from mm_assets.lineage.audit.evidence import Evidence, each
from mm_assets.lineage.audit.faults import Faults
from mm_assets.pipeline.steps import proof, split_manifest
from mm_assets.settings.fields import SCORERS
from mm_assets.store.contract import Contract
from mm_assets.store.receipts import Receipt
from mm_assets.store.releases import ContractFile, Partition, provenance_name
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
    name, keys = provenance_name(release.id), sorted(one.key for one in release.partitions)
    kinds = {stage.contract for stage in release.description.stages if stage.contract}
    fault = "names other kinds of contract than the release"
    faults.require(kinds == release.contracts.keys() == provenance.contracts.keys(), name, fault)
    faults.require(
        keys == sorted(provenance.partition_receipts), name, "lists other shards than the release"
    )
    for kind in release.contracts:
        with faults.catching(name):
            _check_contract(evidence, kind, faults)
    with faults.catching(name):
        _check_manifest(evidence, faults)

    def check(partition: Partition) -> tuple[str, dict[str, list[str]]]:
        receipts = _check_partition(evidence, partition, faults)
        return partition.key, {s: [r.spec.key, r.data_version] for s, r in receipts.items()}

    versions = dict(each(check, release.partitions, lambda _: name, faults))
    expected = {kind: contract.fingerprint for kind, contract in provenance.contracts.items()}
    if len(versions) == len(keys):
        expected["shards"] = digest_json(versions)
    fault = "was published from other receipts or contracts than it names"
    faults.require(expected.items() <= provenance.spec.inputs.items(), name, fault)
    _check_settings(name, provenance.spec.settings, provenance.settings, faults)


def _check_contract(evidence: Evidence, kind: str, faults: Faults) -> None:
    """The other checks go by the provenance's copy of it."""
    file, provenance = evidence.release.contracts[kind], evidence.provenance
    if file.name in faults.offenders:
        return
    record = evidence.store.read_record(ContractFile, file.name)
    identity, fingerprint = record.identity, Contract(**record.model_dump(), details={}).fingerprint
    faults.require(
        provenance.contracts[kind].fingerprint == fingerprint,
        provenance_name(provenance.release),
        f"has another {kind} contract than the release",
    )
    held = {s: identity[key] for s, key in _SETTINGS_IN_CONTRACTS.get(kind, {}).items()}
    _check_settings(file.name, held, provenance.settings, faults)
    if kind in SCORERS:
        vocabulary = provenance.contracts["tokenizer"].identity["vocab_fingerprint"]
        fault = "has another vocabulary than the tokenizer contract"
        faults.require(identity["vocab_fingerprint"] == vocabulary, file.name, fault)
    receipt, inputs = evidence.receipt(f"{kind}_contract"), {kind: fingerprint}
    _check_receipt(receipt, inputs, provenance.settings, {"contract": file}, faults)
    if kind in proof.CONTRACTS and proof.NAME in provenance.store_receipts:
        _check_inputs(evidence.receipt(proof.NAME), inputs, faults)


def _check_partition(
    evidence: Evidence, partition: Partition, faults: Faults
) -> dict[str, Receipt]:
    provenance, stages = evidence.provenance, evidence.release.description.stages
    faults.require(
        provenance.partition_receipts[partition.key].keys() == {stage.name for stage in stages},
        provenance_name(provenance.release),
        f"does not name one receipt for each stage of {partition.key}",
    )
    receipts = {stage.name: evidence.receipt(stage.name, partition.key) for stage in stages}
    settings, unmade = provenance.settings_of(partition.dataset), dict(partition.files)
    for stage in stages:
        receipt = receipts[stage.name]
        inputs = {"path": partition.shard} if "path" in receipt.spec.inputs else {}
        if stage.after:
            earlier = receipts[stage.after]
            taken = {name: earlier.outputs[name].sha256 for name in stage.takes}
            inputs |= taken or earlier.spec.inputs
        if stage.contract:
            inputs[stage.contract] = provenance.contracts[stage.contract].fingerprint
        outputs = {output: unmade.pop(output, None) for output in receipt.outputs}
        _check_receipt(receipt, inputs, settings, outputs, faults, partition.key)
        repeated = _OWN_SUMMARY.get(stage.name, {})
        _check_inputs(receipt, {i: receipt.summary.get(s) for i, s in repeated.items()}, faults)
    for file in unmade.values():
        faults.add(file.name, f"is in no receipt of {partition.key}")
    facts = receipts["source_shards"].summary
    faults.require(
        (facts["config"], facts.get("first_row", 0), facts["rows"])
        == (partition.config, partition.first_row, partition.rows),
        _name(receipts["source_shards"]),
        f"gives {partition.key} another config or other rows than the release",
    )
    return receipts


def _check_manifest(evidence: Evidence, faults: Faults) -> None:
    release, receipt = evidence.release, evidence.receipt(split_manifest.NAME)
    digests = [
        [part.key, *(part.files[name].sha256 for name in release.description.manifest_reads)]
        for part in release.partitions
    ]
    outputs = {n: f for n, f in release.attachments.items() if n in split_manifest.ATTACHMENTS}
    outputs |= {"manifest": release.manifest, "rejects": release.rejects}
    inputs = {"shards": digest_json(digests)}
    _check_receipt(receipt, inputs, evidence.provenance.settings, outputs, faults)


def _check_receipt(
    receipt: Receipt,
    inputs: Mapping[str, str],
    settings: Mapping[str, Any],
    outputs: Mapping[str, Any],
    faults: Faults,
    partition: str | None = None,
) -> None:
    """Against what the release says that it read, was made under, and made."""
    _check_inputs(receipt, inputs, faults)
    _check_settings(_name(receipt), receipt.spec.settings, settings, faults)
    for name in sorted(outputs.keys() | receipt.outputs.keys()):
        if outputs.get(name) != receipt.outputs.get(name):
            whose = f" for {partition}" if partition else ""
            faults.add(_name(receipt), f"made other {name} than the release holds{whose}")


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
