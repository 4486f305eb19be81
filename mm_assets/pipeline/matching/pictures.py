"""An index of pictures and clips, in which near-copies are looked up.

A hash only proposes pairs: it also matches two positions of one chess game. Pixels decide.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.errors import RowRejected, ShardChanged
from mm_assets.pipeline.matching.clips import ClipCandidates, Clips, clip_thumbnails, is_of_a_clip
from mm_assets.settings import Settings
from mm_assets.sources.rows import Row
from mm_assets.sources.validation import MediaCheck
from mm_assets.threads import core_count, map_ahead, once

if TYPE_CHECKING:
    from mm_assets.pipeline.matching.candidates import Candidates

Sketches = Mapping[str, str | None]
"""By the digest of the pixels."""
Thumbnails = Callable[[Collection[str]], Mapping[str, Any]]
"""Reads an array for each picture, and for each clip its `clip_thumbnails`."""

_HASH_BYTES, _SKETCH_BYTES = 8, 264
_MOST_BITS = 8
_QUERIES = 512
_FEW_HASHES = 8192
"""So many are compared one by one sooner than the parts of a hash are looked up."""


@dataclass(frozen=True)
class PictureUses:
    """The pictures and clips of some rows of one partition."""

    table: pa.Table
    """`row`, `key`, `pixels` and `sketch`, for each use of a picture."""
    shard: str
    settings: Settings
    read_rows: Callable[[Collection[int]], Iterable[Row]]

    def __iter__(self) -> Iterator[tuple[int, str, str]]:
        return zip(*self.table.select(["row", "key", "pixels"]).to_pydict().values(), strict=True)

    def sketches(self) -> Sketches:
        pixels, sketches = self.table.select(["pixels", "sketch"]).to_pydict().values()
        return dict(zip(pixels, sketches, strict=True))

    def thumbnails(self, pixels: Collection[str]) -> dict[str, Any]:
        """Of those that these rows have. They come from the source: a store holds no picture."""
        first = pc.index_in(pa.array(list(pixels), pa.string()), self.table["pixels"]).drop_null()
        wanted = defaultdict(list)
        for use in self.table.take(first).to_pylist():
            wanted[use["row"]].append(use)
        rows = self.read_rows(wanted) if wanted else ()
        uses = ((row, use) for row in rows for use in wanted[row.number])
        return dict(map_ahead(self._thumbnail, uses, core_count(), 2 * core_count()))

    def _thumbnail(self, use: tuple[Row, Mapping[str, Any]]) -> tuple[str, Any]:
        from mm_assets.sources.pictures import decoding, sketches

        row, key, name, decode = use[0], use[1]["key"], use[1]["pixels"], self.settings.decode
        if is_of_a_clip(use[1]["sketch"]):
            with suppress(RowRejected):
                for media in (one for one in row.conversation().media if one.key == key):
                    whole = MediaCheck(self.settings).describe(
                        row, replace(media, start=None, end=None)
                    )
                    return name, clip_thumbnails(row.open(media), whole, decode)
        elif (data := row.image_bytes(key)) is not None:
            with decoding.memory_turn(decoding.header_size(data)):
                return name, sketches.thumbnail_of(decoding.decode_image(data, decode))
        raise ShardChanged(f"{self.shard}, row {row.number}, {key}")


class PictureIndex:
    """Each search gives, for the pictures that it is asked about, some of their copies here."""

    def __init__(self, sketches: Sketches, thumbnails: Thumbnails) -> None:
        self._known, self._read = sketches, thumbnails
        self._names, self._sketches = _as_array(dict(sorted(sketches.items())))
        self._index: Any = _hash_index(self._sketches) if self._names else None
        self._clips = Clips(sketches, len(self._names), self._own_thumbnails)
        self._names += self._clips.names
        self._numbers = {name: number for number, name in enumerate(self._names)}
        self._thumbnails: dict[str, Any] = {}

    def exact(self, sketches: Sketches, thumbnails: Thumbnails) -> dict[str, list[str]]:
        """Those with equal pixels. It reads no thumbnail."""
        return {name: [name] for name in sketches if name in self._known}

    def nearest(self, sketches: Sketches, thumbnails: Thumbnails) -> dict[str, list[str]]:
        """One copy of each picture that has any."""
        found = self.exact(sketches, thumbnails)
        others = {name: sketch for name, sketch in sketches.items() if name not in found}
        for name, candidates in self._candidates(others, thumbnails):
            if (number := candidates.nearest()) is not None:
                found[name] = [self._names[number]]
        return found

    def firsts(
        self, sketches: Sketches, thumbnails: Thumbnails, settled: Collection[str] = ()
    ) -> dict[str, list[str]]:
        """Enough to tell the first copy, among `sketches`, of each here that is not `settled`."""
        found = self.exact(sketches, thumbnails)
        sought = np.array([name not in settled for name in self._names], np.bool_)
        for name, candidates in self._candidates(sketches, thumbnails, sought):
            for number in candidates.copies():
                sought[number] = False
                found.setdefault(name, []).append(self._names[number])
        return found

    def links(self, sketches: Sketches, thumbnails: Thumbnails) -> dict[str, list[str]]:
        """Enough to connect all copies, once the index's own pictures have been asked about too."""
        found, clusters = self.exact(sketches, thumbnails), self._clusters()
        for name in found.keys() & self._numbers.keys():
            if (leader := self._names[clusters[self._numbers[name]]]) != name:
                found[name].append(leader)
        others = {name: sketch for name, sketch in sketches.items() if name not in self._numbers}
        for name, number in self._connect(others, thumbnails, clusters.copy()):
            found.setdefault(name, []).append(self._names[number])
        return found

    @once
    def _clusters(self) -> np.ndarray:
        """For each picture here, the number of one that stands for all that copies tie it to."""
        clusters = np.arange(len(self._names))
        list(self._connect(self._known, self._own_thumbnails, clusters))
        return clusters

    def _connect(
        self, sketches: Sketches, thumbnails: Thumbnails, clusters: np.ndarray
    ) -> Iterator[tuple[str, int]]:
        """Merges `clusters`. A pair that others connect already is not compared."""
        for name, candidates in self._candidates(sketches, thumbnails):
            own = clusters[self._numbers[name]] if name in self._numbers else -1
            candidates.left = candidates.left[clusters[candidates.left] != own]
            for number in candidates.copies():
                if own >= 0:
                    clusters[clusters == own] = clusters[number]
                own = clusters[number]
                candidates.left = candidates.left[clusters[candidates.left] != own]
                yield name, number

    def _candidates(
        self, sketches: Sketches, thumbnails: Thumbnails, sought: np.ndarray | None = None
    ) -> Iterator[tuple[str, "Candidates | ClipCandidates"]]:
        """Each kind in the order of `sketches`. A caller may clear more of `sought` as it goes."""
        sought = np.ones(len(self._names), np.bool_) if sought is None else sought
        yield from self._of_pictures(sketches, thumbnails, sought) if self._index else ()
        yield from self._clips.candidates(sketches, thumbnails, sought)

    def _of_pictures(
        self, sketches: Sketches, thumbnails: Thumbnails, sought: np.ndarray
    ) -> Iterator[tuple[str, "Candidates"]]:
        # Thumbnails come from the source, so all that will be needed are read in one pass.
        asked, needed = {}, np.zeros_like(sought)
        for name, sketch, near in self._near(sketches, sought):
            new = near[~needed[near]]
            needed[new] = self._may_be_copies(sketch, new)
            near = near[needed[near]]
            if any(self._may_be_copies(sketch, some).any() for some in (near[:1], near)):
                asked[name] = sketches[name]
        if not asked:
            return
        from mm_assets.pipeline.matching.candidates import Candidates, Shelf

        numbers = np.flatnonzero(needed).tolist()
        ours = self._own_thumbnails([self._names[number] for number in numbers])
        shelf, theirs = Shelf({n: ours[self._names[n]] for n in numbers}), thumbnails(set(asked))
        for name, _, near in self._near(asked, sought):
            yield name, Candidates(theirs[name], shelf, near[needed[near]])

    def _near(
        self, sketches: Sketches, sought: np.ndarray
    ) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """Each picture with its sketch, and the numbers of the others whose hashes are near."""
        names, array = _as_array(sketches)
        for start in range(0, len(names) if sought.any() else 0, _QUERIES):
            some = array[start : start + _QUERIES]
            edges, _, found = self._index.range_search(some[:, :_HASH_BYTES].copy(), _MOST_BITS + 1)
            for one in np.flatnonzero(np.diff(edges)).tolist():
                name, near = names[start + one], found[edges[one] : edges[one + 1]]
                if len(near := near[sought[near] & (near != self._numbers.get(name, -1))]):
                    yield name, some[one], near

    def _may_be_copies(self, sketch: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """The means of blocks differ by no more than their pixels, so this loses no copy."""
        from mm_assets.sources.pictures.sketches import MOST_LEVELS

        gaps = _gaps(sketch[_HASH_BYTES:], self._sketches[numbers, _HASH_BYTES:])
        return gaps.max(axis=1) <= MOST_LEVELS + 1

    def _own_thumbnails(self, names: Collection[str]) -> Mapping[str, Any]:
        if unread := set(names) - self._thumbnails.keys():
            self._thumbnails.update(self._read(unread))
        return self._thumbnails


def _hash_index(sketches: np.ndarray) -> Any:
    """Hashes within 8 bits are within 2 in one of three parts, so this misses none."""
    import faiss

    if len(sketches) <= _FEW_HASHES:
        index: Any = faiss.IndexBinaryFlat(8 * _HASH_BYTES)
    else:
        index = faiss.IndexBinaryMultiHash(8 * _HASH_BYTES, 3, 21)
        index.nflip = _MOST_BITS // 3
    index.add(sketches[:, :_HASH_BYTES].copy())
    return index


def _as_array(sketches: Sketches) -> tuple[list[str], np.ndarray]:
    known = {name: value for name, value in sketches.items() if value and not is_of_a_clip(value)}
    data = bytes.fromhex("".join(known.values()))
    return list(known), np.frombuffer(data, np.uint8).reshape(-1, _SKETCH_BYTES)


def _gaps(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.maximum(one, other) - np.minimum(one, other)
