"""Checks that a partition's tokens, labels, masks, grids and features describe the same samples."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, reduce
from itertools import chain
from typing import Any

import numpy as np

from mm_assets.conversation import IGNORED, Conversation, Request
from mm_assets.lineage.audit.evidence import Evidence
from mm_assets.lineage.audit.faults import Faults, blaming
from mm_assets.lineage.audit.features import check_features
from mm_assets.store.formats.digests import SHORT, as_digests, joined
from mm_assets.store.formats.tables import REQUESTS, stream_tables
from mm_assets.store.formats.tokens import Tokens, content_key, position_counts
from mm_assets.store.recorded_media import recorded_clips, recorded_media
from mm_assets.store.records import Damaged
from mm_assets.store.references import feature_files
from mm_assets.store.releases import Partition, release_name
from mm_assets.store.upgrade.tables import requests_name
from mm_assets.threads import core_count, map_ahead

_SHARED = ("sample_id", "row", "group_id", "content_id")


def check_alignment(evidence: Evidence, faults: Faults) -> None:
    release = evidence.release
    name = release_name(release.id)  # A partition that lacks a file is the fault of this record.

    def check(partition: Partition) -> None:
        with faults.catching(name):
            _check_tokens(evidence, partition, faults)
        for features in release.description.feature_sets.values():
            with faults.catching(name):
                beyond = feature_files(evidence.store, partition, features)
                # Segments are read unchecked, and their damage would be blamed on the references.
                if damaged.isdisjoint(file.name for file in (*partition.files.values(), *beyond)):
                    check_features(evidence, partition, features, left_out)

    @cache
    def left_out() -> np.ndarray:
        file = release.attachments.get("left_out")
        tables = stream_tables(evidence.store, file, ["sample_id"]) if file else ()
        return np.sort(joined((as_digests(table[0]) for table in tables), SHORT))

    damaged = set(faults.offenders)
    for _ in map_ahead(check, release.partitions, core_count(), len(release.partitions)):
        pass


def _check_tokens(evidence: Evidence, partition: Partition, faults: Faults) -> None:
    files, tables = partition.files, evidence.release.description.tables
    name, identity = files["tokens"].name, evidence.provenance.contracts["tokenizer"].identity
    samples = evidence.table(files["samples"], tables["samples"]).to_pylist()
    requests = evidence.table(files[requests_name(files)], REQUESTS.names).to_pylist()
    offenders = defaultdict(list)
    with blaming(name):
        tokens = Tokens(evidence.store.checked(files["tokens"]), identity)
        if len(tokens) != len(samples):
            raise Damaged(
                name, f"holds {len(tokens)} samples of {partition.key}, not {len(samples)}"
            )
        for index, sample in enumerate(samples):
            for fault in _sample_faults(tokens, index, sample, requests, identity):
                offenders[fault].append(sample["sample_id"])
    for fault, ids in offenders.items():
        faults.add_each(name, fault, ids)


def _sample_faults(
    tokens: Tokens,
    index: int,
    sample: Mapping[str, Any],
    requests: Sequence[Mapping[str, Any]],
    identity: Mapping[str, Any],
) -> Iterator[str]:
    among_tokens, among_images = tokens.spans(index)
    ids, labels = tokens.input_ids[among_tokens], tokens.labels[among_tokens]
    generated, record = tokens.generated_mask[among_tokens], tokens.record(index)
    if not len(ids) == len(labels) == len(generated) == sample["sequence_length"] > 0:
        yield "has ids, labels or masks of another length than the sample's"
        return
    if any(record[name] != sample[name] for name in _SHARED if name in sample):
        yield "holds another sample's record"
    if Conversation.from_json(record, recorded_media(record)).content_id != record["content_id"]:
        yield "has messages that do not give the sample's content id"
    if ids.min() < 0 or ids.max() >= identity["vocab_size"]:
        yield "has ids outside the vocabulary"
    if content_key(tokens.replies(index), sample["feature_keys"]) != sample["content_key"]:
        yield "has tokens that do not give the sample's content key"

    special, roles = identity["special_tokens"], record["image_roles"]
    clips = recorded_clips(record).values()
    pad_ids = {special["image_pad"], *(one.get("pad") for one in record["preprocessing"]["images"])}
    pads, supervised = _among(ids, pad_ids - {None}), labels != IGNORED
    in_reply = _covered(len(ids), record["reply_spans"])
    stray = supervised & (pads | ~in_reply | (labels != ids))
    if stray.any() or supervised.sum() != sample["supervised_tokens"]:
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
    other_pads, other_taught = _among(other_ids, pad_ids - {None}), other_labels != IGNORED
    if (
        other_taught.any() != bool(record["rejected_messages"])
        or (len(other_ids) and other_pads.sum() != sum(counts))
        or (other_taught & (other_pads | (other_labels != other_ids))).any()
    ):
        yield "has a rejected side that does not match its pair"

    described, entries = record["preprocessing"], tokens.entries[among_images].tolist()
    listed = [requests[entry] for entry in entries if 0 <= entry < len(requests)]
    uses = listed, described["images"], tokens.grids[among_images].tolist(), counts
    if (
        {len(entries)} != set(map(len, uses))
        or [request["key"] for request in listed] != sample["feature_keys"]
        or not all(_is_asked(described["decode"], *use) for use in zip(*uses, strict=True))
    ):
        yield "points to entries that are not those of the sample's images"
    if len(clips) != sample.get("videos", 0):
        yield "has another number of clips than the sample's"


def _is_asked(
    decode: str, listed: Mapping[str, Any], image: Mapping[str, Any], grid: Any, positions: int
) -> bool:
    parameters = image.get("parameters") or {"decode": decode, "steps": image["steps"]}
    asked = Request(listed["kind"], image["sha256"], parameters, grid, positions)
    return asked.stored() == listed and image.get("frames") == parameters.get("frames")


def _among(ids: np.ndarray, few: Iterable[int]) -> np.ndarray:
    """As `np.isin`, which takes far longer over a short sample."""
    return reduce(np.logical_or, (ids == one for one in few))


def _covered(length: int, spans: Iterable[Sequence[int]]) -> np.ndarray:
    mask = np.zeros(length, np.bool_)
    for start, stop in spans:
        mask[start:stop] = True
    return mask
