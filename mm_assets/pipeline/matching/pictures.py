"""An index of pictures, in which near-copies are looked up.

The hash only proposes pairs: it also matches two positions of one chess game. Pixels decide.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.errors import ShardChanged
from mm_assets.sources.rows import Row

Sketches = Mapping[str, str | None]
"""By the digest of the pixels."""
Thumbnails = Callable[[Collection[str]], Mapping[str, np.ndarray]]

_HASH_BYTES, _SKETCH_BYTES = 8, 264
_MOST_BITS = 8
_QUERIES, _PAIRS = 512, 2**16
_FEW_HASHES = 8192
"""So many are compared one by one sooner than the parts of a hash are looked up."""


@dataclass(frozen=True)
class PictureUses:
    """The pictures of some rows of one partition."""

    table: pa.Table
    """`row`, `key`, `pixels` and `sketch`, for each use of a picture."""
    shard: str
    decode: str
    read_rows: Callable[[Collection[int]], Iterable[Row]]

    def __iter__(self) -> Iterator[tuple[int, str, str]]:
        return zip(*self.table.select(["row", "key", "pixels"]).to_pydict().values(), strict=True)

    def sketches(self) -> Sketches:
        pixels, sketches = self.table.select(["pixels", "sketch"]).to_pydict().values()
        return dict(zip(pixels, sketches, strict=True))

    def thumbnails(self, pixels: Collection[str]) -> dict[str, np.ndarray]:
        """Of those that these rows have. They come from the source: a store holds no picture."""
        from mm_assets.sources.pictures import decoding, sketches

        first = pc.index_in(pa.array(list(pixels), pa.string()), self.table["pixels"]).drop_null()
        wanted, found = defaultdict(list), {}
        for use in self.table.take(first).to_pylist():
            wanted[use["row"]].append((use["key"], use["pixels"]))
        for row in self.read_rows(wanted) if wanted else ():
            for key, name in wanted[row.number]:
                if (data := row.image_bytes(key)) is None:
                    raise ShardChanged(f"{self.shard}, row {row.number}, {key}")
                with decoding.memory_turn(decoding.header_size(data)):
                    found[name] = sketches.thumbnail_of(decoding.decode_image(data, self.decode))
        return found


class PictureIndex:
    def __init__(self, sketches: Sketches, thumbnails: Thumbnails) -> None:
        self._known, self._read = set(sketches), thumbnails
        self._names, self._sketches = _as_array(sketches)
        self._thumbnails: dict[str, np.ndarray] = {}
        self._index: Any = _hash_index(self._sketches) if self._names else None

    def exact(self, sketches: Sketches, thumbnails: Thumbnails) -> dict[str, list[str]]:
        """As `copies`, for equal pixels alone. It reads no thumbnail."""
        return {name: [name] for name in sketches if name in self._known}

    def copies(self, sketches: Sketches, thumbnails: Thumbnails) -> dict[str, list[str]]:
        """For each picture that has any, its copies in the index, the nearest first."""
        found = self.exact(sketches, thumbnails)
        if pairs := list(self._candidates(sketches)):
            from mm_assets.sources.pictures.sketches import copy_gap

            theirs = self._load(pairs, thumbnails)
            measured = ((copy_gap(theirs[a], self._thumbnails[b]), a, b) for a, b in pairs)
            for _, name, copy in sorted(pair for pair in measured if pair[0] is not None):
                found.setdefault(name, []).append(copy)
        return found

    def links(self, sketches: Sketches, thumbnails: Thumbnails) -> dict[str, list[str]]:
        """As `copies`, with only enough of them to connect all copies.

        A pair that others connect already is not compared, so many copies cost little.
        """
        found = self.exact(sketches, thumbnails)
        if pairs := list(self._candidates(sketches)):
            from scipy.cluster.hierarchy import DisjointSet

            from mm_assets.sources.pictures.sketches import copy_gap

            theirs, connected = self._load(pairs, thumbnails), DisjointSet(chain(*pairs))
            for name, copy in (pair for pair in pairs if not connected.connected(*pair)):
                if copy_gap(theirs[name], self._thumbnails[copy]) is not None:
                    connected.merge(name, copy)
                    found.setdefault(name, []).append(copy)
        return found

    def _load(
        self, pairs: list[tuple[str, str]], thumbnails: Thumbnails
    ) -> Mapping[str, np.ndarray]:
        """Reads the thumbnails of both sides, and returns those that are not the index's."""
        if unread := {name for _, name in pairs} - self._thumbnails.keys():
            self._thumbnails.update(self._read(unread))
        return thumbnails({name for name, _ in pairs})

    def _candidates(self, sketches: Sketches) -> Iterator[tuple[str, str]]:
        from mm_assets.sources.pictures.sketches import MOST_LEVELS

        names, array = _as_array(sketches)
        for start in range(0, len(names) if self._index else 0, _QUERIES):
            some = array[start : start + _QUERIES]
            edges, _, near = self._index.range_search(some[:, :_HASH_BYTES].copy(), _MOST_BITS + 1)
            asked = np.repeat(np.arange(len(some)), np.diff(edges.astype(np.int64)))
            for first in range(0, len(near), _PAIRS):
                a, b = asked[first : first + _PAIRS], near[first : first + _PAIRS]
                # The means of blocks differ by no more than their pixels, so this loses no copy.
                gaps = _gaps(some[a, _HASH_BYTES:], self._sketches[b, _HASH_BYTES:]).max(axis=1)
                close = gaps <= MOST_LEVELS + 1
                pairs = zip(a[close].tolist(), b[close].tolist(), strict=True)
                named = ((names[start + one], self._names[other]) for one, other in pairs)
                yield from (pair for pair in named if pair[0] != pair[1])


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
    known = {name: value for name, value in sketches.items() if value}
    data = bytes.fromhex("".join(known.values()))
    return list(known), np.frombuffer(data, np.uint8).reshape(-1, _SKETCH_BYTES)


def _gaps(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.maximum(one, other) - np.minimum(one, other)
