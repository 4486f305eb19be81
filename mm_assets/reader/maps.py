"""The partitions that stay mapped, within one budget of file descriptors for the process."""

import os
import resource
import threading
import weakref
from collections.abc import Mapping

from mm_assets.reader.partition import MappedPartition
from mm_assets.store.contract import Contract
from mm_assets.store.releases import Release
from mm_assets.store.store import Store

_MOST_MAPS = 30_000
"""Linux allows a process 65,530 maps by default."""

_everyones: "weakref.WeakSet[Maps]" = weakref.WeakSet()
_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class Maps:
    """One cache's partitions by number. Dropping it closes them."""

    def __init__(self, store: Store, release: Release, contracts: Mapping[str, Contract]) -> None:
        partitions, self._description = release.partitions, release.description
        self._store, self._partitions, self._contracts = store, partitions, contracts
        self._files = sum(f.name.endswith(".safetensors") for f in partitions[0].files.values())
        self._room = store.copy.room_for(partitions) if store.copy else len(partitions)
        self._open: dict[int, MappedPartition] = {}
        self._hashed: set[int] = set()

    def __getitem__(self, number: int) -> MappedPartition:
        mapped = self._open.get(number)
        if mapped is None:
            mapped = MappedPartition(
                self._store, self._partitions[number], self._description, self._contracts
            )
            if not mapped.has_token_checksums and number not in self._hashed:
                self._store.checked(self._partitions[number].files["tokens"])
                self._hashed.add(number)
            with _lock:
                _everyones.add(self)
                self._make_room()
                self._open[number] = mapped
        return mapped

    def close(self) -> None:
        with _lock:
            self._open.clear()

    def _make_room(self) -> None:
        if self._open and len(self._open) >= self._room:
            self._close_oldest()
        # Each map keeps a file descriptor, so half of the process's allowance is left to others.
        budget = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] % (1 << 63) // 2, _MOST_MAPS)
        everyones = list(_everyones)
        while sum(map(Maps._descriptors, everyones)) > max(budget - self._files, 0):
            max(everyones, key=Maps._descriptors)._close_oldest()

    def _descriptors(self) -> int:
        return self._files * len(self._open)

    def _close_oldest(self) -> None:
        del self._open[next(iter(self._open))]
