"""Checks that receipts form a chain from each shard's digest and the contracts to the release."""

from collections.abc import Mapping, Sequence
from typing import Any

from mm_assets.io.digests import digest_json
from mm_assets.lineage.audit.evidence import Evidence
from mm_assets.lineage.audit.faults import Faults
from mm_assets.pipeline.steps import proof, split_manifest
from mm_assets.settings.fields import SCORERS
from mm_assets.store.receipts import Receipt
from mm_assets.store.releases import Partition, Provenance, Release, provenance_name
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


def handed_on(earlier: Receipt, takes: Sequence[str]) -> dict[str, str]:
    """The inputs that a stage has from the receipt of the stage before it."""
    return {name: earlier.outputs[name].sha256 for name in takes} or earlier.spec.inputs


def check_links(evidence: Evidence, faults: Faults) -> None:
    release, provenance = evidence.release, evidence.provenance
    if release is None or provenance is None:
        return
    name = provenance_name(evidence.release_id)
    with faults.parsing(name):
        _check_contracts(evidence, release, provenance, faults)
        shards = [partition.key for partition in release.partitions]
        if faults.require(
            sorted(shards) == sorted(provenance.shard_receipts),
            name,
            "lists other shards than the release",
        ):
            for partition in release.partitions:
                _check_partition(evidence, release, provenance, partition, faults)
            _check_manifest(evidence, release, provenance, faults)
            _check_release_spec(evidence, provenance, faults)


def _check_contracts(
    evidence: Evidence, release: Release, provenance: Provenance, faults: Faults
) -> None:
    name = provenance_name(evidence.release_id)
    kinds = {stage.contract for stage in release.description.stages if stage.contract}
    faults.require(
        kinds == release.contracts.keys() == provenance.contracts.keys(),
        name,
        "names other kinds of contract than the release",
    )
    for kind, contract in evidence.contracts.items():
        faults.require(
            provenance.contracts[kind].fingerprint == contract.fingerprint,
            name,
            f"has another {kind} contract than the release",
        )
        held = {
            s: contract.identity[key] for s, key in _SETTINGS_IN_CONTRACTS.get(kind, {}).items()
        }
        _check_settings(release.contracts[kind].name, held, provenance.settings, faults)
        stage = f"{kind}_contract"
        if receipt := evidence.receipts.get((stage, provenance.store_receipts[stage])):
            _check_inputs(receipt, {kind: contract.fingerprint}, faults)
            faults.require(
                receipt.outputs == {"contract": release.contracts[kind]},
                _name(receipt),
                "names another contract file than the release",
            )
    if proven := evidence.proof:
        held = {k: one.fingerprint for k, one in evidence.contracts.items() if k in proof.CONTRACTS}
        _check_inputs(proven, held, faults)
    for scorer in evidence.contracts.keys() & SCORERS if "tokenizer" in evidence.contracts else ():
        theirs, ours = (evidence.contracts[kind].identity for kind in (scorer, "tokenizer"))
        faults.require(
            theirs["vocab_fingerprint"] == ours["vocab_fingerprint"],
            release.contracts[scorer].name,
            "has another vocabulary than the tokenizer contract",
        )


def _check_partition(
    evidence: Evidence,
    release: Release,
    provenance: Provenance,
    partition: Partition,
    faults: Faults,
) -> None:
    shard, keys = partition.key, provenance.shard_receipts[partition.key]
    wanted = release.description.stages
    faults.require(
        keys.keys() == {stage.name for stage in wanted},
        provenance_name(evidence.release_id),
        f"does not name one receipt for each stage of {shard}",
    )
    receipts = {s: r for s, key in keys.items() if (r := evidence.receipts.get((s, key)))}
    for stage in wanted:
        if receipt := receipts.get(stage.name):
            with faults.parsing(_name(receipt)):
                expected: dict[str, str | None] = (
                    {"path": partition.shard} if "path" in receipt.spec.inputs else {}
                )
                if stage.after in receipts:
                    expected |= handed_on(receipts[stage.after], stage.takes)
                if stage.contract and stage.contract in evidence.contracts:
                    expected[stage.contract] = evidence.contracts[stage.contract].fingerprint
                _check_inputs(receipt, expected, faults)
                repeated = _OWN_SUMMARY.get(stage.name, {})
                _check_inputs(
                    receipt, {i: receipt.summary.get(s) for i, s in repeated.items()}, faults
                )
            own = provenance.settings_of(partition.dataset)
            _check_settings(_name(receipt), receipt.spec.settings, own, faults)
            for output, file in receipt.outputs.items():
                faults.require(
                    partition.files.get(output) == file,
                    _name(receipt),
                    f"made other {output} than the release holds for {shard}",
                )
    if len(receipts) == len(keys):
        made = {output for receipt in receipts.values() for output in receipt.outputs}
        for output in partition.files.keys() - made:
            faults.add(partition.files[output].name, f"is in no receipt of {shard}")
    if source := receipts.get("source_shards"):
        faults.require(
            (source.summary["config"], source.summary.get("first_row", 0), source.summary["rows"])
            == (partition.config, partition.first_row, partition.rows),
            _name(source),
            f"gives {shard} another config or other rows than the release",
        )


def _check_manifest(
    evidence: Evidence, release: Release, provenance: Provenance, faults: Faults
) -> None:
    stage = split_manifest.NAME
    if receipt := evidence.receipts.get((stage, provenance.store_receipts[stage])):
        digests = [
            [part.key, *(part.files[name].sha256 for name in release.description.manifest_reads)]
            for part in release.partitions
        ]
        _check_inputs(receipt, {"shards": digest_json(digests)}, faults)
        _check_settings(_name(receipt), receipt.spec.settings, provenance.settings, faults)
        faults.require(
            receipt.outputs
            == {"manifest": release.manifest, "rejects": release.rejects}
            | {
                n: file
                for n, file in release.attachments.items()
                if n in split_manifest.ATTACHMENTS
            },
            _name(receipt),
            "made another manifest or other rejects than the release holds",
        )


def _check_release_spec(evidence: Evidence, provenance: Provenance, faults: Faults) -> None:
    name, partitions = provenance_name(evidence.release_id), provenance.shard_receipts
    expected = {kind: contract.fingerprint for kind, contract in evidence.contracts.items()}
    if all(pair in evidence.receipts for keys in partitions.values() for pair in keys.items()):
        versions = {
            shard: {s: [key, evidence.receipts[s, key].data_version] for s, key in keys.items()}
            for shard, keys in partitions.items()
        }
        expected["shards"] = digest_json(versions)
    faults.require(
        expected.items() <= provenance.spec.inputs.items(),
        name,
        "was published from other receipts or contracts than it names",
    )
    _check_settings(name, provenance.spec.settings, provenance.settings, faults)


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
