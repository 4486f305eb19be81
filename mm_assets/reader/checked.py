"""The one way from a row of the index to its sample, which checks every byte that it gives out."""

import math
import mmap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from mm_assets.encoders.interface import ENCODER, RECIPE
from mm_assets.errors import MMAssetsError, StoreError
from mm_assets.reader.maps import Maps, over_budget
from mm_assets.reader.sample import Sample
from mm_assets.reader.stored import Encoding, StoredSample
from mm_assets.store.contract import Contract
from mm_assets.store.formats.index import Index
from mm_assets.store.formats.segments import FeatureKind, References
from mm_assets.store.formats.tables import SPLITS
from mm_assets.store.formats.tensors import map_file
from mm_assets.store.formats.tokens import Tokens
from mm_assets.store.records import Damaged, FileRef
from mm_assets.store.references import references_of
from mm_assets.store.releases import Partition, Release
from mm_assets.store.store import Store


@dataclass(frozen=True, eq=False)
class _MappedPartition:
    partition: Partition
    tokens: Tokens
    references: list[References]
    """For each of the release's feature sets."""
    values: Mapping[str, Any]
    """Those that all of its items have."""


_Piece = tuple[FeatureKind, str, bytes, int, FileRef, np.ndarray]
"""One output of one entry: kind, output, key, checksum, segment and bytes."""


class CheckedSamples:
    def __init__(
        self,
        store: Store,
        release: Release,
        contracts: Mapping[str, Contract],
        index: Index,
        split: str | None,
    ) -> None:
        self._store, self._release, self._index, self._split = store, release, index, split
        self._sets = list(release.description.feature_sets.values())
        # Checksums are of the release's own contracts, whatever the references say.
        self._kinds = [
            FeatureKind.of(contracts[s.contract].fingerprint, s.outputs) for s in self._sets
        ]
        self._tokenizer, encoder = contracts["tokenizer"].identity, contracts["encoder"]
        outputs, recipe = encoder.identity["outputs"], encoder.details.get("recipe")
        self._encoding = Encoding(
            image_pad=self._tokenizer["special_tokens"]["image_pad"],
            row_types={name: one for kind in self._kinds for name, one in kind.outputs.items()},
            outputs=outputs,
            ragged=encoder.identity.get("cut") == "tower",
        )
        self._of_every_sample: dict[str, Any] = {
            "visual_codes_dtype": outputs["codes"]["dtype"],
            "position_extras": tuple(sorted(outputs.keys() - {"codes"})),
            ENCODER: encoder.model_dump_json(),
            **({RECIPE: recipe} if recipe else {}),
        }
        room = store.copy.limit if store.copy else math.inf
        for_tokens = min(sum(one.files["tokens"].size for one in release.partitions), room / 2)
        self._partitions = Maps[_MappedPartition](1 + 2 * len(self._sets), for_tokens)
        self._segments = Maps[mmap.mmap](1, room - for_tokens)
        self._hashed: set[FileRef] = set()

    def sample(self, row: int, again: bool = True) -> Sample:
        try:
            sample = self._sample(row)
        except Exception as error:
            # `gc` and a repair put entries in new files, which the old maps would not show.
            self._partitions.close()
            self._segments.close()
            return self.sample(row, again=False) if again else self._name_damage(row, error)
        # Or a program that keeps many samples would keep as many maps.
        return sample.loaded() if over_budget() else sample

    def _sample(self, row: int) -> Sample:
        """The index was hashed when it was opened. Later damage makes it disagree with the rest."""
        index = self._index
        split, sample_id = SPLITS[index.splits.item(row)], index.ids.item(row).decode()
        if self._split not in (None, split):
            raise LookupError(f"Row {row} of the index is not in {self._split}.")
        number, within = index.places[row].tolist()
        mapped = self._partition(number)
        features, pieces = self._locate(mapped, within)
        _check(mapped, within, sample_id, pieces)

        def check_again() -> None:
            try:
                _check(mapped, within, sample_id, pieces)
            except Exception as error:
                self._name_damage(row, error)

        shard = mapped.partition.shard
        stored = StoredSample(self._encoding, mapped.tokens, within, shard, features, check_again)
        return Sample({"sample_id": sample_id, "split": split, **mapped.values, **stored.values()})

    def _partition(self, number: int) -> _MappedPartition:
        partition = self._release.partitions[number]
        file = partition.files["tokens"]

        def open_it() -> _MappedPartition:
            tokens = Tokens(self._store.files.fetch(file), self._tokenizer)
            if not tokens.has_checksums and file not in self._hashed:
                self._store.checked(file)
                self._hashed.add(file)
            references = [references_of(self._store, partition, one) for one in self._sets]
            own = {"config": partition.config, "dataset": partition.dataset}
            return _MappedPartition(partition, tokens, references, own | self._of_every_sample)

        return self._partitions.get(number, file.size, open_it)

    def _locate(
        self, mapped: _MappedPartition, within: int
    ) -> tuple[dict[str, list[np.ndarray]], list[_Piece]]:
        """Each output's bytes, entry by entry. It asks the disk for all of them side by side."""
        media = mapped.tokens.entries[mapped.tokens.spans(within)[1]].tolist()
        features, pieces = dict[str, list[np.ndarray]](), list[_Piece]()
        # Of the ranges to ask for, by their ends, so that neighbours join into one request.
        starts: dict[tuple[mmap.mmap, int], int] = {}
        for one, kind, found in zip(self._sets, self._kinds, mapped.references, strict=True):
            for column, output in enumerate(kind.names):
                size, last, own = kind.outputs[output].size, None, features.setdefault(output, [])
                for entry in [within] if one.table == "samples" else media:
                    at = entry, column
                    segment, offset = found.segments[found.numbers.item(at)], found.offsets.item(at)
                    if segment is not last:
                        memory, last = self._segment(segment), segment
                    length = found.rows.item(at) * size
                    starts[memory, offset + length] = starts.pop((memory, offset), offset)
                    own.append(data := np.ndarray(length, np.uint8, memory, offset))
                    key = found.keys[entry].tobytes()
                    pieces.append((kind, output, key, found.checksums.item(at), segment, data))
        for (memory, stop), start in starts.items():
            page = start - start % mmap.PAGESIZE
            memory.madvise(mmap.MADV_WILLNEED, page, stop - page)
        return features, pieces

    def _segment(self, file: FileRef) -> mmap.mmap:
        fetch = self._store.files.fetch
        return self._segments.get(file.name, file.size, lambda: map_file(fetch(file)))

    def _name_damage(self, row: int, error: Exception) -> NoReturn:
        """Damage to a header or an offset can raise anything. The digests say whose fault it is."""
        if isinstance(error, MMAssetsError) and not isinstance(error, Damaged):
            raise error
        if (damage := self._damage(row, error)) is None:
            raise error
        copied = " If only its local copy was damaged, the next read downloads it again."
        # Not `Damaged` itself, which a loader's worker cannot hand on.
        raise StoreError(
            f"{self._store.location}/{damage.name} is damaged: it {damage.fault}. Run "
            '"mm-assets build" again to repair it, or restore it from a backup.'
            + (copied if self._store.copy else "")
        ) from error

    def _damage(self, row: int, error: Exception) -> Damaged | None:
        """Hashing a damaged file also tells the next build to repair it."""
        known = error if isinstance(error, Damaged) else None
        try:
            if index := self._release.attachments.get("index"):
                self._store.checked(index)
            partition = self._release.partitions[self._index.places.item(row, 0)]
            self._store.checked(partition.files["tokens"])
            for features in self._sets:
                for segment in references_of(self._store, partition, features).segments:
                    if known is None or known.name == segment.name:
                        self._store.checked(segment)
        except Damaged as damage:
            return damage
        return known


def _check(mapped: _MappedPartition, within: int, sample_id: str, pieces: list[_Piece]) -> None:
    if not mapped.tokens.holds(within, sample_id):
        name = mapped.partition.files["tokens"].name
        raise Damaged(name, f"does not match its checksum in sample {sample_id}")
    for kind, output, key, checksum, segment, data in pieces:
        if kind.checksum(output, key, data.data) != checksum:
            raise Damaged(segment.name, f"does not match its checksum in entry {key.hex()}")
