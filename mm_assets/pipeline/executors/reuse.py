"""Finds wanted entries in the packs that a store already has: the cache is its own memo."""

from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from pathlib import PurePosixPath

from mm_assets.store.formats.packs import CHECKPOINTS, Pack, PackKind, open_pack
from mm_assets.store.records import FileRef
from mm_assets.store.store import DATA, Store
from mm_assets.threads import map_ahead

READ_THREADS = 8


@dataclass(frozen=True)
class Holdings:
    """For each output, the pack that holds each key."""

    packs: dict[str, dict[bytes, str]]

    def __contains__(self, key: bytes) -> bool:
        return all(key in held for held in self.packs.values())

    def packs_with(self, keys: Iterable[bytes]) -> set[str]:
        return {held[key] for key in keys for held in self.packs.values() if key in held}


def open_packs(store: Store, names: Iterable[str], kinds: Sequence[PackKind]) -> Iterator[Pack]:
    """Those of these kinds, and those from which they can be derived."""
    wanted = [*kinds, *(kind.origin.kind for kind in kinds if kind.origin)]
    contracts = dict.fromkeys(kind.contract for kind in wanted)

    def opened(name: str) -> Pack | None:
        return next(filter(None, (open_pack(store, name, one) for one in contracts)), None)

    packs = map_ahead(opened, names, READ_THREADS, READ_THREADS)
    return (pack for pack in packs if pack and pack.kind in wanted)


def in_partitions(
    store: Store, stage: str, kinds: Sequence[PackKind], wanted: Set[bytes]
) -> Holdings:
    listing = store.files.list(f"{DATA}/{stage}")
    holdings = Holdings({kind.output: {} for kind in kinds})
    for pack in open_packs(store, listing, kinds):
        held = holdings.packs[pack.kind.output]
        useful = {k: i for k, i in pack.held().items() if k in wanted and k not in held}
        sha256 = PurePosixPath(pack.name).stem
        file = FileRef(name=pack.name, sha256=sha256, size=listing[pack.name].size)
        if useful and not store.files.holds(file):
            useful = {key: i for key, i in useful.items() if pack.read(i) is not None}
        held.update(dict.fromkeys(useful, pack.name))
    return holdings


def in_checkpoints(store: Store, kinds: Sequence[PackKind], folder: str = CHECKPOINTS) -> Holdings:
    holdings = Holdings({kind.output: {} for kind in kinds})
    for pack in open_packs(store, store.files.list(folder), kinds):
        holdings.packs[pack.kind.output].update(dict.fromkeys(pack.held(), pack.name))
    return holdings
