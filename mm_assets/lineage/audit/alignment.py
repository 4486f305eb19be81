"""Checks that a partition's tokens, labels, masks, grids and packs describe the same samples."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np

from mm_assets.conversation import IGNORED, Conversation, Media
from mm_assets.io.digests import digest_json
from mm_assets.lineage.audit.evidence import Evidence
from mm_assets.lineage.audit.faults import Faults
from mm_assets.store.description import FeatureSet
from mm_assets.store.formats.digests import SHORT, as_digests, joined, places_in
from mm_assets.store.formats.packs import PackKind, only_of, open_pack
from mm_assets.store.formats.tables import read_table, stream_tables
from mm_assets.store.formats.tensors import RowType
from mm_assets.store.formats.tokens import Tokens, content_key, position_counts
from mm_assets.store.records import FileRef
from mm_assets.store.releases import Partition, release_name
from mm_assets.store.store import Store
from mm_assets.threads import core_count, map_ahead

_SHARED = ("sample_id", "row", "group_id", "content_id")


def check_alignment(evidence: Evidence, faults: Faults) -> None:
    def check(partition: Partition) -> None:
        # A partition that lacks one of its files is the fault of the release's record.
        with faults.parsing(release_name(evidence.release_id)):
            _check_tokens(evidence, partition, faults)
            for features in feature_sets:
                _check_packs(evidence, partition, features, left_out, faults)

    @cache
    def left_out() -> np.ndarray:
        file = release.attachments.get("left_out") if release else None
        tables = stream_tables(evidence.store, file, ["sample_id"]) if file else ()
        return np.sort(joined((as_digests(table[0]) for table in tables), SHORT))

    if (release := evidence.release) is None:
        return
    feature_sets = release.description.feature_sets.values()
    for _ in map_ahead(check, release.partitions, core_count(), len(release.partitions)):
        pass


def _check_packs(
    evidence: Evidence,
    partition: Partition,
    features: FeatureSet,
    left_out: Callable[[], np.ndarray],
    faults: Faults,
) -> None:
    listing, contract = partition.files[features.table], evidence.contracts.get(features.contract)
    if contract is None or not evidence.has(listing):
        return
    columns = (features.key_column, features.rows_column)
    entries = faults.parse(listing.name, partial(_entries, evidence.store, listing, *columns))
    spare = partial(_spare_entries, evidence, partition, features, left_out)
    for output, (dtype, shape) in features.outputs.items() if entries else ():
        file, kind = (
            partition.files[output],
            PackKind(contract.fingerprint, output, RowType(dtype, tuple(shape)), features.ragged),
        )
        reader = partial(_pack_fault, evidence.store, file, kind, spare, *entries or ())
        if evidence.has(file) and (fault := faults.parse(file.name, reader)):
            faults.add(file.name, f"{fault} ({output} of {partition.key})")


def _entries(store: Store, file: FileRef, key: str, rows: str) -> tuple[list[bytes], list[int]]:
    table = read_table(store, file, [key, rows])
    return list(map(bytes.fromhex, table[key].to_pylist())), table[rows].to_pylist()


def _spare_entries(
    evidence: Evidence,
    partition: Partition,
    features: FeatureSet,
    left_out: Callable[[], np.ndarray],
) -> set[bytes]:
    """Those that only samples which are left out have."""
    column = "feature_keys" if features.table == "images" else features.key_column
    samples = read_table(evidence.store, partition.files["samples"], ["sample_id", column])
    return only_of(samples[column], places_in(as_digests(samples["sample_id"]), left_out()) >= 0)


def _pack_fault(
    store: Store,
    file: FileRef,
    kind: PackKind,
    spare: Callable[[], set[bytes]],
    keys: list[bytes],
    rows: list[int],
) -> str | None:
    pack = open_pack(store, file.name, kind.contract)
    if pack is None:
        return "is not a pack made under the release's contract"
    if pack.kind != kind:
        return "holds another output, type or shape than the contract"
    if pack.key_list() != keys:
        return "has other entries than the partition, or has them in another order"
    if kind.ragged:
        rows = np.diff(pack.offsets).clip(1).tolist()
    if holes := set(keys) - pack.held().keys():
        allowed = holes & spare()
        rows = [0 if key in allowed else count for key, count in zip(keys, rows, strict=True)]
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
    tokens = faults.parse(name, lambda: Tokens(store.files.fetch(files[0]), contract.identity))
    samples = faults.parse(files[1].name, lambda: read_table(store, files[1]).to_pylist())
    images = faults.parse(files[2].name, lambda: read_table(store, files[2]).to_pylist())
    if tokens is None or samples is None or images is None:
        return
    with faults.parsing(name):
        if len(tokens) != len(samples):
            faults.add(name, f"holds {len(tokens)} samples of {partition.key}, not {len(samples)}")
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
        pictures = [Media("", sha256=one["sha256"]) for one in record["preprocessing"]["images"]]
        if any(record[name] != sample[name] for name in _SHARED if name in sample):
            yield "holds another sample's record"
        if Conversation.from_json(record, pictures).content_id != record["content_id"]:
            yield "has messages that do not give the sample's content id"
        if ids.min() < 0 or ids.max() >= self.identity["vocab_size"]:
            yield "has ids outside the vocabulary"
        if content_key(tokens.replies(index), sample["feature_keys"]) != sample["content_key"]:
            yield "has tokens that do not give the sample's content key"

        special, roles = self.identity["special_tokens"], record["image_roles"]
        pads, supervised = ids == special["image_pad"], labels != IGNORED
        in_reply = _covered(len(ids), record["reply_spans"])
        if (supervised & (pads | ~in_reply | (labels != ids))).any() or supervised.sum() != sample[
            "supervised_tokens"
        ]:
            yield "has labels that break the label rule"
        if not np.array_equal(generated, pads & in_reply):
            yield "has a generated mask that is not the pads of the taught replies"
        drawn = sample["generated_images"]
        if "image_gen" in special and (labels == special["image_gen"]).sum() != drawn:
            yield "has other supervised generation markers than generated images"
        spans, counts = record["image_spans"], position_counts(record)
        if (
            not np.array_equal(pads, _covered(len(ids), chain(*spans)))
            or sum(counts) != sample["visual_positions"]
            or roles.count("generated_state") != drawn
            or [role == "generated_state" for role in roles] != [in_reply[s[0][0]] for s in spans]
        ):
            yield "has pads that do not match the spans and roles of the images"
        other_ids, other_labels = tokens.rejected(index)
        other_pads, other_taught = other_ids == special["image_pad"], other_labels != IGNORED
        if other_taught.any() != bool(record["rejected_messages"]) or (
            len(other_ids)
            and (
                other_pads.sum() != sum(counts)
                or (other_taught & (other_pads | (other_labels != other_ids))).any()
            )
        ):
            yield "has a rejected side that does not match its pair"

        grids = tokens.image_grid_thw[among_images].tolist()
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
        described, keys = preprocessing["images"], sample["feature_keys"]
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


def _covered(length: int, spans: Iterable[Sequence[int]]) -> np.ndarray:
    mask = np.zeros(length, np.bool_)
    for start, stop in spans:
        mask[start:stop] = True
    return mask
