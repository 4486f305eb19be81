"""Checks that a partition's tokens, labels, masks, grids and packs describe the same samples."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mm_assets.encoders.interface import IGNORED
from mm_assets.io.digests import digest_bytes, digest_json
from mm_assets.lineage.audit.evidence import Evidence
from mm_assets.lineage.audit.faults import Faults
from mm_assets.pipeline.planning.plan import STAGES
from mm_assets.pipeline.steps.stage import ModelStage
from mm_assets.settings import Settings
from mm_assets.store.contract import Contract
from mm_assets.store.formats.packs import PackKind, open_pack
from mm_assets.store.formats.tables import read_table
from mm_assets.store.formats.tokens import Tokens
from mm_assets.store.records import FileRef
from mm_assets.store.releases import Partition, release_name
from mm_assets.store.store import Store
from mm_assets.threads import core_count, map_ahead

_ENTRIES = {
    "encoder": ("images", "key", "positions"),
    "teacher": ("samples", "content_key", "supervised_tokens"),
}
"""For each model: the table that lists a pack's entries, and its columns of keys and of rows."""


def check_alignment(evidence: Evidence, faults: Faults) -> None:
    def check(partition: Partition) -> None:
        # A partition that lacks one of its files is the fault of the release's record.
        with faults.parsing(release_name(evidence.release_id)):
            _check_tokens(evidence, partition, faults)
            _check_packs(evidence, partition, faults)

    partitions = evidence.release.partitions if evidence.release else []
    for _ in map_ahead(check, partitions, core_count(), len(partitions)):
        pass


def pack_kinds(stage: ModelStage, contract: Contract) -> list[PackKind]:
    """The packs that each partition has under a contract."""
    top_k = {"teacher_top_k": contract.identity["k"]} if contract.kind == "teacher" else {}
    outputs = stage.outputs(contract, Settings(**top_k))
    return [PackKind(contract.fingerprint, name, row_type) for name, row_type in outputs.items()]


def model_stages() -> list[ModelStage]:
    return [stage for stage in STAGES.values() if isinstance(stage, ModelStage)]


def _check_packs(evidence: Evidence, partition: Partition, faults: Faults) -> None:
    for stage in model_stages():
        table, *columns = _ENTRIES[stage.contract]
        listing, contract = partition.files[table], evidence.contracts.get(stage.contract)
        if contract is None or not evidence.has(listing):
            continue
        entries = faults.parse(listing.name, partial(_entries, evidence.store, listing, *columns))
        if entries is None:
            continue
        for kind in pack_kinds(stage, contract):
            file = partition.files[kind.output]
            reader = partial(_pack_fault, evidence.store, file, kind, *entries)
            if evidence.has(file) and (fault := faults.parse(file.name, reader)):
                faults.add(file.name, f"{fault} ({kind.output} of {partition.shard})")


def _entries(store: Store, file: FileRef, key: str, rows: str) -> tuple[list[bytes], list[int]]:
    table = read_table(store, file, [key, rows])
    return list(map(bytes.fromhex, table[key].to_pylist())), table[rows].to_pylist()


def _pack_fault(
    store: Store, file: FileRef, kind: PackKind, keys: list[bytes], rows: list[int]
) -> str | None:
    pack = open_pack(store, file.name, kind.contract)
    if pack is None:
        return "is not a pack made under the release's contract"
    if pack.kind != kind:
        return "holds another output, type or shape than the contract"
    if pack.key_list() != keys:
        return "has other entries than the partition, or has them in another order"
    if pack.offsets.tolist() != np.cumsum([0, *rows]).tolist() or pack.rows != sum(rows):
        return "gives entries other numbers of rows than their tokens call for"
    # The digest has covered every byte, so a few entries show what the checksums are tied to.
    probed = {0, len(keys) // 2, len(keys) - 1} if keys else set()
    if any(pack.read(index) is None for index in probed):
        return "has checksums that are not those of its contract and entries"
    return None


def _check_tokens(evidence: Evidence, partition: Partition, faults: Faults) -> None:
    store, contract = evidence.store, evidence.contracts.get("tokenizer")
    files = [partition.files[name] for name in ("tokens", "samples", "images")]
    if contract is None or not evidence.has(*files):
        return
    name = files[0].name
    tokens = faults.parse(name, lambda: Tokens(store.files.fetch(files[0])))
    samples = faults.parse(files[1].name, lambda: read_table(store, files[1]).to_pylist())
    images = faults.parse(files[2].name, lambda: read_table(store, files[2]).to_pylist())
    if tokens is None or samples is None or images is None:
        return
    with faults.parsing(name):
        if len(tokens) != len(samples):
            faults.add(
                name, f"holds {len(tokens)} samples of {partition.shard}, not {len(samples)}"
            )
            return
        checker = _SampleChecker(tokens, images, contract.identity)
        offenders = defaultdict(list)
        for index, sample in enumerate(samples):
            for fault in checker.faults(index, sample):
                offenders[fault].append(sample["sample_id"])
        for fault, ids in offenders.items():
            faults.add_each(name, fault, ids)


@dataclass(frozen=True)
class _SampleChecker:
    tokens: Tokens
    images: list[dict[str, Any]]
    identity: Mapping[str, Any]

    def faults(self, index: int, sample: Mapping[str, Any]) -> Iterator[str]:
        tokens = self.tokens
        among_tokens, among_images = tokens.spans(index)
        ids, labels = tokens.input_ids[among_tokens], tokens.labels[among_tokens]
        generated, record = tokens.generated_mask[among_tokens], tokens.record(index)
        if not len(ids) == len(labels) == len(generated) == sample["sequence_length"] > 0:
            yield "has ids, labels or masks of another length than the sample's"
            return
        if any(record[name] != sample[name] for name in ("sample_id", "row", "group_id")):
            yield "holds another sample's record"
        if ids.min() < 0 or ids.max() >= self.identity["vocab_size"]:
            yield "has ids outside the vocabulary"
        content = digest_json(
            [digest_bytes(ids.tobytes() + labels.tobytes()), sample["image_keys"]]
        )
        if content != sample["content_key"]:
            yield "has tokens that do not give the sample's content key"

        special, prefix = self.identity["special_tokens"], record["prefix_length"]
        pads, supervised = ids == special["image_pad"], labels != IGNORED
        if (
            (supervised & (pads | (labels != ids))).any()
            or supervised[:prefix].any()
            or supervised.sum() != sample["supervised_tokens"]
        ):
            yield "has labels that break the label rule"
        if generated[:prefix].any() or not np.array_equal(generated[prefix:], pads[prefix:]):
            yield "has a generated mask that is not the pads of the assistant's turn"
        drawn = sample["generated_images"]
        if "image_gen" in special and (labels == special["image_gen"]).sum() != drawn:
            yield "has other supervised generation markers than generated images"

        grids = tokens.image_grid_thw[among_images].tolist()
        counts = [math.prod(grid) // self.identity["merge_size"] ** 2 for grid in grids]
        observed = len(grids) - drawn
        if (
            record["image_roles"] != ["observation"] * observed + ["generated_state"] * drawn
            or sum(counts) != sample["visual_positions"]
            or pads[:prefix].sum() != sum(counts[:observed])
            or not _ends_between_images(pads, counts)
        ):
            yield "has pads that do not match the grids and roles of the images"
        entries = tokens.image_entries[among_images].tolist()
        if not self._are_own_images(entries, grids, counts, sample, record["preprocessing"]):
            yield "points to entries that are not those of the sample's images"

    def _are_own_images(
        self,
        entries: list[int],
        grids: list[list[int]],
        counts: list[int],
        sample: Mapping[str, Any],
        preprocessing: Mapping[str, Any],
    ) -> bool:
        described, keys = preprocessing["images"], sample["image_keys"]
        if len({len(entries), len(grids), len(described), len(keys)}) > 1:
            return False
        for entry, grid, count, image, key in zip(
            entries, grids, counts, described, keys, strict=True
        ):
            recipe = [image["sha256"], preprocessing["decode"], image["steps"], grid]
            if not 0 <= entry < len(self.images) or digest_json(recipe) != key:
                return False
            listed = self.images[entry]
            steps = [list(step.values()) for step in listed["steps"]]
            found = [listed["key"], listed["sha256"], steps, listed["grid"], listed["positions"]]
            if found != [key, image["sha256"], image["steps"], grid, count]:
                return False
        return True


def _ends_between_images(pads: np.ndarray, counts: list[int]) -> bool:
    """Whether each image ends where a run of pads does. An image in tiles has several runs."""
    places = np.flatnonzero(pads)
    if len(places) != sum(counts):
        return False
    ends = np.cumsum(counts[:-1], dtype=np.int64)
    return bool((places[ends] - places[ends - 1] > 1).all())
