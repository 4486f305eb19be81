"""What differs between two releases: samples, splits, contracts and settings."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mm_assets.io.digests import digest_bytes, digest_json
from mm_assets.lineage.catalog import checked_tokens
from mm_assets.store import releases
from mm_assets.store.contract import Contract, differences
from mm_assets.store.formats.packs import open_pack
from mm_assets.store.formats.tables import read_table, stream_rows
from mm_assets.store.records import FileRef
from mm_assets.store.releases import Partition
from mm_assets.store.store import Store

_MODEL_ASPECTS = {"encoder": "codes", "teacher": "teacher"}


@dataclass(frozen=True)
class Presence:
    """A sample that one release has and the other lacks."""

    sample_id: str
    shard: str
    row: int
    split: str
    rejected: str | None
    """The reason, if the other release has the row as a reject."""


@dataclass(frozen=True)
class Change:
    sample_id: str
    shard: str
    row: int
    aspects: list[str]
    """Of `text`, `images`, `pixels`, `tokens`, `codes`, `teacher` and `recomputed`."""


@dataclass(frozen=True)
class Move:
    sample_id: str
    shard: str
    row: int
    old: str
    new: str


@dataclass(frozen=True)
class Difference:
    name: str
    old: Any
    new: Any


@dataclass(frozen=True)
class Diff:
    old: str
    new: str
    added: list[Presence]
    removed: list[Presence]
    changed: list[Change]
    moved: list[Move]
    unchanged: int
    """Samples of both that are neither changed nor moved."""
    contracts: list[Difference]
    settings: list[Difference]


class _Side:
    def __init__(self, store: Store, wanted: str) -> None:
        self.id = releases.find_id(store, wanted)
        release = releases.read_release(store, self.id)
        self.provenance = releases.read_provenance(store, self.id)
        self.partitions = {partition.shard: partition for partition in release.partitions}
        rows = stream_rows(store, release.manifest, ["sample_id", "shard", "row", "split"])
        self.samples = {row["sample_id"]: row for row in rows}
        rejects = stream_rows(store, release.rejects, ["sample_id", "reason"])
        self.reasons = {reject["sample_id"]: reject["reason"] for reject in rejects}

    def missing_from(self, other: "_Side") -> list[Presence]:
        return [
            Presence(**row, rejected=other.reasons.get(sample_id))
            for sample_id, row in self.samples.items()
            if sample_id not in other.samples
        ]


def diff(store: str, old: str, new: str) -> Diff:
    """`old` and `new` are each `current`, a release id, or the start of one."""
    opened = Store.existing(store)
    before, after = _Side(opened, old), _Side(opened, new)
    contracts = before.provenance.contracts, after.provenance.contracts
    fingerprints = [{kind: c.fingerprint for kind, c in side.items()} for side in contracts]
    replaced = {kind for kind, _, _ in differences(*fingerprints)}
    everywhere = [aspect for kind, aspect in _MODEL_ASPECTS.items() if kind in replaced]
    own: dict[str, list[str]] = {}
    for shard in before.partitions.keys() & after.partitions.keys():
        pair = before.partitions[shard], after.partitions[shard]
        shared = {kind: c for kind, c in contracts[0].items() if kind not in replaced}
        own.update(_compare_partitions(opened, *pair, shared))
    changed, moved, unchanged = [], [], 0
    for sample_id, row in after.samples.items():
        if (was := before.samples.get(sample_id)) is None:
            continue
        where = sample_id, row["shard"], row["row"]
        if aspects := own.get(sample_id, []) + everywhere:
            changed.append(Change(*where, aspects))
        if was["split"] != row["split"]:
            moved.append(Move(*where, was["split"], row["split"]))
        unchanged += not aspects and was["split"] == row["split"]
    identities = [{kind: c.identity for kind, c in side.items()} for side in contracts]
    settings = before.provenance.settings, after.provenance.settings
    return Diff(
        old=before.id,
        new=after.id,
        added=after.missing_from(before),
        removed=before.missing_from(after),
        changed=changed,
        moved=moved,
        unchanged=unchanged,
        contracts=[
            Difference(name, *(side.get(name) for side in fingerprints))
            if None in (a, b) and name in replaced
            else Difference(name, a, b)
            for name, a, b in differences(*identities)
        ],
        settings=[Difference(*difference) for difference in differences(*settings)],
    )


def _compare_partitions(
    store: Store, old: Partition, new: Partition, contracts: Mapping[str, Contract]
) -> Iterator[tuple[str, list[str]]]:
    """Reads only the files that differ. `contracts` are those that the two releases share."""
    differing = {name for name, file in old.files.items() if new.files.get(name, file) != file}
    if not differing:
        return
    before, after = (_aspects(store, one, differing, contracts) for one in (old, new))
    for sample_id in before.keys() & after.keys():
        aspects = [name for name, was in before[sample_id].items() if after[sample_id][name] != was]
        # Each of these follows from those before it, and is news only without them.
        if "images" in aspects and "pixels" in aspects:
            aspects.remove("pixels")
        if len(aspects) > 1 and "recomputed" in aspects:
            aspects.remove("recomputed")
        yield sample_id, aspects


def _aspects(
    store: Store, partition: Partition, differing: set[str], contracts: Mapping[str, Contract]
) -> dict[str, dict[str, Any]]:
    """For each sample, a value for each aspect that is equal whenever the aspect is."""
    files = partition.files
    samples = read_table(store, files["samples"], ["sample_id", "image_keys"]).to_pylist()
    aspects: dict[str, dict[str, Any]] = {sample["sample_id"]: {} for sample in samples}
    for row in stream_rows(store, files["rows"]) if "rows" in differing else ():
        if row["sample_id"] in aspects:
            aspects[row["sample_id"]] = {
                "text": digest_json([row["question"], row["trace"], row["answer"]]),
                "images": [image["sha256"] for image in row["images"]],
            }
    tokens = checked_tokens(store, partition)
    outputs = contracts["encoder"].identity["outputs"] if "encoder" in contracts else {}
    by_image = [
        _checksums(store, files[n], contracts["encoder"]) for n in outputs if n in differing
    ]
    by_sample = [
        _checksums(store, files[name], contracts["teacher"])
        for name in sorted(differing)
        if name.startswith("teacher_") and "teacher" in contracts
    ]
    for index, sample in enumerate(samples):
        among_tokens, among_images = tokens.spans(index)
        own, entries = aspects[sample["sample_id"]], tokens.image_entries[among_images].tolist()
        own["pixels"] = sample["image_keys"]
        if "tokens" in differing:
            ids, labels = tokens.input_ids[among_tokens], tokens.labels[among_tokens]
            own["tokens"] = digest_bytes(ids.tobytes() + labels.tobytes())
        own["recomputed"] = [
            *(checksums and checksums[entry] for checksums in by_image for entry in entries),
            *(checksums and checksums[index] for checksums in by_sample),
        ]
    return aspects


def _checksums(store: Store, file: FileRef, contract: Contract) -> list[int] | None:
    """None for a pack that is lost, as the one before a repair is."""
    pack = open_pack(store, file.name, contract.fingerprint)
    return pack.checksums.tolist() if pack else None
