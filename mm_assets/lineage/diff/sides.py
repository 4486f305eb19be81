"""One of the two releases. Its samples go by their rows in the manifest."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from mm_assets.io.digests import digest_json
from mm_assets.pipeline.places import RowPlaces
from mm_assets.store import releases
from mm_assets.store.contents import Contents
from mm_assets.store.description import FeatureSet
from mm_assets.store.formats.digests import SHORT, as_digests, joined, places_in
from mm_assets.store.formats.tables import stream_tables
from mm_assets.store.formats.tokens import Tokens, content_key
from mm_assets.store.recorded_media import recorded_media
from mm_assets.store.records import Damaged
from mm_assets.store.references import references_of
from mm_assets.store.releases import Partition
from mm_assets.store.store import Store

_IN_TOKENS = ("text", "media", "images", "videos", "tokens")


def _in_tokens(tokens: Tokens, index: int, likeness: str) -> bytes:
    if likeness == "tokens":
        return content_key(tokens.replies(index), ()).encode()
    record = tokens.record(index)
    media = recorded_media(record)
    if likeness == "media":
        return "".join(one.sha256 for one in media).encode()
    if likeness in ("images", "videos"):
        return "".join(one.content_id for one in media if f"{one.kind}s" == likeness).encode()
    return digest_json([record["messages"], record["rejected_messages"], record["tools"]]).encode()


class Compared:
    def __init__(self, store: Store, wanted: str) -> None:
        self.contents = contents = Contents(store, releases.find_id(store, wanted))
        self.partitions, self.contracts = contents.release.partitions, contents.provenance.contracts
        indexes, splits = zip(*contents.places(), strict=True)
        self.indexes, self.splits = np.concatenate(indexes), np.concatenate(splits)
        self.starts = np.cumsum([0, *map(len, indexes)])
        self.rows = {one.shard: one.first_row + one.rows for one in self.partitions}
        self._places = RowPlaces.in_release(contents)
        self._addresses = lru_cache(1)(self._read_addresses)

    def all_but(self, samples: np.ndarray) -> np.ndarray:
        others = np.ones(len(self.indexes), np.bool_)
        others[samples] = False
        return np.flatnonzero(others).astype(np.int32)

    def partition_of(self, samples: np.ndarray) -> np.ndarray:
        numbers = np.arange(len(self.partitions), dtype=np.int32)
        return numbers.repeat(np.diff(self.starts))[samples]

    def where(self, sample: int) -> tuple[str, str, int, str]:
        """Its id, its shard, its row, and those two in words."""
        number = int(self.starts.searchsorted(sample, "right")) - 1
        (ids, rows), index = self._addresses(number), self.indexes[sample]
        shard, row = self.partitions[number].shard, rows[index]
        return ids[index], shard, row, self._places.of(shard, row)

    def reason(self, sample_id: str) -> str | None:
        """For which this release rejects that row, or leaves it out."""
        ids, codes, reasons = self._absent
        (place,) = places_in(np.array([bytes.fromhex(sample_id)], SHORT), ids)
        return reasons[codes[place]] if place >= 0 else None

    def digests(
        self, likeness: str, samples: np.ndarray, feature_sets: Sequence[str] = ()
    ) -> np.ndarray:
        """Of a column, one of `_IN_TOKENS`, `pixels` or `features`. Empty for none."""
        found, order = np.empty(len(samples), SHORT), samples.argsort(kind="stable")
        pieces = np.split(order, samples[order].searchsorted(self.starts[1:-1]))
        for partition, own in zip(self.partitions, pieces, strict=True):
            if not len(indexes := self.indexes[samples[own]]):
                continue
            if likeness in (*_IN_TOKENS, "pixels", "features"):
                values = self._values(partition, likeness, indexes.tolist(), feature_sets)
                found[own] = [one and hashlib.sha256(one).digest() for one in values]
            else:
                found[own] = as_digests(self.contents.samples(partition, [likeness])[0])[indexes]
        return found

    def _values(
        self, partition: Partition, likeness: str, indexes: list[int], feature_sets: Sequence[str]
    ) -> Iterator[bytes]:
        if likeness in _IN_TOKENS:
            tokens = self.contents.tokens(partition)
            return (_in_tokens(tokens, index, likeness) for index in indexes)
        table = self.contents.samples(partition, ["feature_keys", "content_key"]).take(indexes)
        media, own = table[0].to_pylist(), [[one] for one in table[1].to_pylist()]
        if likeness == "pixels":
            return ("".join(keys).encode() for keys in media)
        sets = [self.contents.release.description.feature_sets[name] for name in feature_sets]
        found = [
            (own if one.table == "samples" else media, self._checksums(partition, one))
            for one in sets
        ]
        return (
            str([checksums.get(key) for keys, checksums in found for key in keys[n]]).encode()
            for n in range(len(indexes))
        )

    def _checksums(self, partition: Partition, features: FeatureSet) -> dict[str, list[int]]:
        """Of each entry's outputs, wherever they lie. Empty if they are lost."""
        with suppress(Damaged):
            found = references_of(self.contents.store, partition, features)
            return dict(
                zip(map(bytes.hex, found.key_list()), found.checksums.tolist(), strict=True)
            )
        return {}

    def _read_addresses(self, number: int) -> list[list[Any]]:
        table = self.contents.samples(self.partitions[number], ["sample_id", "row"])
        return [column.to_pylist() for column in table.columns]

    @cached_property
    def _absent(self) -> tuple[np.ndarray, np.ndarray, list[str]]:
        """Sorted ids, and each one's place among the reasons."""
        release, reasons = self.contents.release, dict[str, int]()

        def coded(table: pa.Table) -> np.ndarray:
            codes = [reasons.setdefault(one, len(reasons)) for one in table["reason"].to_pylist()]
            return np.rec.fromarrays([as_digests(table["sample_id"]), codes], kind)

        kind = np.dtype([("id", SHORT), ("reason", np.uint8)])
        files = filter(None, [release.rejects, release.attachments.get("left_out")])
        tables = (stream_tables(self.contents.store, one, ["sample_id", "reason"]) for one in files)
        rows = joined((coded(table) for some in tables for table in some), kind)
        order = rows["id"].argsort()
        return rows["id"][order], rows["reason"][order], list(reasons)
