"""The one way from a row of the index to its sample, which checks every byte that it gives out."""

import math
import mmap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np
from zlib_ng.zlib_ng import crc32

from mm_assets.conversation import IGNORED
from mm_assets.encoders.interface import ENCODER, RECIPE
from mm_assets.errors import MMAssetsError, StoreError
from mm_assets.reader.disk import DiskUse, address_of, ask_for
from mm_assets.reader.maps import Maps, over_budget
from mm_assets.reader.sample import Sample
from mm_assets.reader.stored import Encoding, StoredSample
from mm_assets.store.contract import Contract
from mm_assets.store.formats.index import Index
from mm_assets.store.formats.segments import KEY, FeatureKind, References
from mm_assets.store.formats.tables import SPLITS
from mm_assets.store.formats.tensors import map_file
from mm_assets.store.formats.tokens import Parts, Tokens
from mm_assets.store.records import Damaged, FileRef
from mm_assets.store.references import references_of
from mm_assets.store.releases import Partition, Release
from mm_assets.store.store import Store

_KEY_BYTES = KEY.size


@dataclass(frozen=True, eq=False)
class _MappedPartition:
    partition: Partition
    tokens: Tokens
    outputs: list["_Output"]
    values: Mapping[str, Any]
    """Those that all of its items have."""


class _Output(NamedTuple):
    """Where a partition has one output. Memoryviews, since NumPy is slow at single values."""

    name: str
    per_sample: bool
    """Whether it has an entry for each sample, and not for each picture or clip."""
    row_bytes: int
    seed: int
    """Its checksum before any key."""
    segments: Sequence[FileRef]
    keys: memoryview
    numbers: memoryview
    offsets: memoryview
    rows: memoryview
    checksums: memoryview


def _outputs(kind: FeatureKind, found: References, per_sample: bool) -> Iterator[_Output]:
    tables = found.numbers, found.offsets, found.rows, found.checksums
    for column, name in enumerate(kind.names):
        about = name, per_sample, kind.outputs[name].size, kind.checksum(name, b"", b"")
        columns = (np.require(table, requirements="A")[:, column].data for table in tables)
        yield _Output(*about, found.segments, found.keys.ravel().data, *columns)


class _Located(NamedTuple):
    """A sample's bytes, none of which has been read yet."""

    mapped: _MappedPartition
    within: int
    parts: Parts
    features: dict[str, list[memoryview]]
    """Each output's, entry by entry."""
    sums: list[tuple[memoryview, int, int, FileRef]]
    """The same bytes, each with where its checksum starts, where it must end, and its segment."""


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
        self._disk, self._asked = DiskUse(), dict[int, _Located]()
        """By row, the samples that the disk has been asked for."""

    def expect(self, rows: Iterable[int]) -> None:
        """Has the disk start on samples that will soon be wanted."""
        before, self._asked = self._asked, {}
        # From a bucket, finding a sample may mean a download, which nothing should wait for early.
        for row in rows if self._disk.is_recent and not self._store.copy else ():
            if row not in self._asked and not over_budget():
                with suppress(Exception):  # Reading the sample meets the fault again, and names it.
                    self._asked[row] = before.get(row) or self._locate(row)

    def sample(self, row: int, again: bool = True) -> Sample:
        try:
            sample = self._sample(row)
        except Exception as error:
            # `gc` and a repair put entries in new files, which the old maps would not show.
            self._partitions.close()
            self._segments.close()
            self._asked = {}
            return self.sample(row, again=False) if again else self._name_damage(row, error)
        # Or a program that keeps many samples would keep as many maps.
        return sample.loaded() if over_budget() else sample

    def _sample(self, row: int) -> Sample:
        """The index was hashed when it was opened. Later damage makes it disagree with the rest."""
        index = self._index
        split, sample_id = SPLITS[index.splits.item(row)], index.ids.item(row).decode()
        if self._split not in (None, split):
            raise LookupError(f"Row {row} of the index is not in {self._split}.")
        self._disk.count_sample()
        found = self._asked.pop(row, None) or self._locate(row)
        mapped, within, parts, features, _ = found
        _check(found, sample_id)

        def check_again() -> None:
            try:
                _check(found._replace(parts=mapped.tokens.parts(within)), sample_id)
            except Exception as error:
                self._name_damage(row, error)

        shard = mapped.partition.shard
        stored = StoredSample(
            self._encoding, mapped.tokens, within, parts, shard, features, check_again
        )
        sample = Sample(sample_id=sample_id, split=split, **mapped.values)
        sample.update(stored.values())
        return sample

    def _partition(self, number: int) -> _MappedPartition:
        partition = self._release.partitions[number]
        file = partition.files["tokens"]

        def open_it() -> _MappedPartition:
            tokens = Tokens(self._store.files.fetch(file), self._tokenizer)
            if not tokens.has_checksums and file not in self._hashed:
                self._store.checked(file)
                self._hashed.add(file)
            outputs: list[_Output] = []
            for one, kind in zip(self._sets, self._kinds, strict=True):
                found = references_of(self._store, partition, one)
                outputs += _outputs(kind, found, one.table == "samples")
            own = {"config": partition.config, "dataset": partition.dataset}
            return _MappedPartition(partition, tokens, outputs, own | self._of_every_sample)

        return self._partitions.get(number, file.size, open_it)

    def _locate(self, row: int) -> _Located:
        """The disk starts on all of the sample's bytes side by side."""
        number, within = self._index.places[row].tolist()
        mapped = self._partition(number)
        media = (parts := mapped.tokens.parts(within)).entries.tolist()
        features, sums, asking = dict[str, list[memoryview]](), [], self._disk.is_recent
        spans = mapped.tokens.addresses(within) if asking else []
        for output in mapped.outputs:
            name, per_sample, size, seed, segments, keys, numbers, offsets, rows, checksums = output
            last, own = None, features.setdefault(name, [])
            if per_sample and not rows[within] and (parts.labels == IGNORED).all():
                continue  # A prompt with no reply has no scores.
            for entry in [within] if per_sample else media:
                if (segment := segments[numbers[entry]]) is not last:
                    memory, last = self._segment(segment), segment
                    base = address_of(memory) if asking else 0
                offset, key = offsets[entry], entry * _KEY_BYTES
                own.append(data := memory[offset : offset + rows[entry] * size])
                start = crc32(keys[key : key + _KEY_BYTES], seed)
                sums.append((data, start, checksums[entry], segment))
                if asking:
                    spans.append((base + offset, base + offset + len(data)))
        ask_for(spans)
        return _Located(mapped, within, parts, features, sums)

    def _segment(self, file: FileRef) -> memoryview:
        fetch = self._store.files.fetch
        return memoryview(self._segments.get(file.name, file.size, lambda: map_file(fetch(file))))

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


def _check(found: _Located, sample_id: str) -> None:
    fault = "does not match its checksum in sample"
    if not found.mapped.tokens.holds(found.within, sample_id, found.parts):
        raise Damaged(found.mapped.partition.files["tokens"].name, f"{fault} {sample_id}")
    for data, start, checksum, segment in found.sums:
        if crc32(data, start) != checksum:
            raise Damaged(segment.name, f"{fault} {sample_id}")
