"""Finds wanted entries in the packs that a store already has: the cache is its own memo."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath

import numpy as np

from mm_assets.pipeline.executors.extents import EXTENT, Extents
from mm_assets.store.formats.digests import distinct
from mm_assets.store.formats.packs import CHECKPOINTS, Pack, PackKind, open_pack
from mm_assets.store.records import FileRef
from mm_assets.store.store import DATA, Store
from mm_assets.threads import map_ahead

READ_THREADS = 8


class Holdings:
    """Where each output of some entries lies. An entry's *slot* is its key's place among theirs.

    Half a key is enough to look by, since an entry's checksum covers the whole of it.
    """

    def __init__(self, store: Store, kinds: Sequence[PackKind], keys: np.ndarray) -> None:
        """It sorts `keys` in place, and they may repeat."""
        self._store, self._kinds = store, kinds
        self._keys = distinct(keys)
        self._places = {kind.output: np.zeros(len(self._keys), EXTENT) for kind in kinds}
        self._packs: dict[int, tuple[str, PackKind]] = {}

    def slots(self, keys: np.ndarray) -> np.ndarray:
        return self._keys.searchsorted(keys)

    def whole(self) -> np.ndarray:
        """For each slot, whether all its outputs have been found."""
        return np.all([places["pack"] > 0 for places in self._places.values()], axis=0)

    def extents(self, slots: np.ndarray, hidden: np.ndarray | None = None) -> dict[str, Extents]:
        found = {}
        for output, places in self._places.items():
            own = places[slots]
            if hidden is not None:
                own[hidden] = 0
            numbers = np.unique(own["pack"]).tolist()
            found[output] = Extents(own, {n: self._packs[n] for n in numbers if n})
        return found

    def find_in_partitions(self, stage: str) -> None:
        listing = self._store.files.list(f"{DATA}/{stage}")
        for pack in open_packs(self._store, listing, self._kinds):
            indexes, slots = self._offers(pack, replace=False)
            sha256 = PurePosixPath(pack.name).stem
            file = FileRef(name=pack.name, sha256=sha256, size=listing[pack.name].size)
            if len(slots) and not self._store.files.holds(file):
                intact = [pack.read(index) is not None for index in indexes]
                indexes, slots = indexes[intact], slots[intact]
            self._note(pack, indexes, slots)
        # An entry's outputs all come from one pass through the model.
        whole = self.whole()
        for places in self._places.values():
            places[(places["pack"] > 0) & ~whole] = 0

    def find_in_checkpoints(self, folder: str = CHECKPOINTS) -> None:
        self.find_in(self._store.files.list(folder), replace=False)

    def find_in(self, names: Iterable[str], *, replace: bool) -> None:
        for pack in open_packs(self._store, names, self._kinds):
            self._note(pack, *self._offers(pack, replace))

    def _offers(self, pack: Pack, replace: bool) -> tuple[np.ndarray, np.ndarray]:
        slots = pack.places_among(self._keys)
        first, last = pack.offsets[:-1], pack.offsets[1:]
        indexes = np.flatnonzero((slots >= 0) & (first >= 0) & (first < last) & (last <= pack.rows))
        if not replace:
            indexes = indexes[self._places[pack.kind.output]["pack"][slots[indexes]] == 0]
        return indexes, slots[indexes]

    def _note(self, pack: Pack, indexes: np.ndarray, slots: np.ndarray) -> None:
        if len(slots):
            self._packs[number := len(self._packs) + 1] = pack.name, pack.kind
            edges, found = pack.offsets * pack.kind.row_type.size, np.empty(len(slots), EXTENT)
            found["pack"], found["checksum"] = number, pack.checksums[indexes]
            found["start"], found["length"] = pack.start + edges[indexes], np.diff(edges)[indexes]
            self._places[pack.kind.output][slots] = found


def open_packs(store: Store, names: Iterable[str], kinds: Sequence[PackKind]) -> Iterator[Pack]:
    """Those of these kinds, and those from which they can be derived."""
    wanted = [*kinds, *(kind.origin.kind for kind in kinds if kind.origin)]
    contracts = dict.fromkeys(kind.contract for kind in wanted)

    def opened(name: str) -> Pack | None:
        return next(filter(None, (open_pack(store, name, one) for one in contracts)), None)

    packs = map_ahead(opened, names, READ_THREADS, READ_THREADS)
    return (pack for pack in packs if pack and pack.kind in wanted)
