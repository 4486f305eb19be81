"""Where a partition's entries lie in other packs, so that it is assembled without opening one."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

import numpy as np

from mm_assets.store.formats.packs import PackKind
from mm_assets.store.store import Store
from mm_assets.threads import map_ahead

EXTENT = np.dtype([("pack", "u4"), ("checksum", "u4"), ("start", "u8"), ("length", "u4")])
"""Pack 0 is none."""
_GAP_BYTES, _RUN_BYTES = 1 << 20, 32 << 20

Reader = Callable[[int], bytes]


@dataclass(frozen=True)
class Extents:
    """Of one output, for each entry."""

    places: np.ndarray
    packs: Mapping[int, tuple[str, PackKind]]

    def reader(self, store: Store) -> Reader:
        """It gives an entry's bytes, unchecked, or none if its file has gone."""

        def read(entry: int) -> bytes:
            pack, _, start, length = self.places[entry].item()
            return self._read(store, pack, start, start + length)

        return read

    def spooled(self, store: Store, spool: IO[bytes], beat: Callable[[], None]) -> Reader:
        """For a bucket: all are fetched in a few long reads, to the end of a local file."""
        runs: list[list[int]] = []
        members: list[list[tuple[int, int, int]]] = []
        for entry in np.lexsort((self.places["start"], self.places["pack"])).tolist():
            pack, _, start, length = self.places[entry].item()
            if not pack:
                continue
            last, stop = runs[-1] if runs else [0, 0, 0], start + length
            if pack == last[0] and start - last[2] <= _GAP_BYTES and stop - last[1] <= _RUN_BYTES:
                last[2] = max(last[2], stop)
            else:
                runs.append([pack, start, stop])
                members.append([])
            members[-1].append((entry, start - runs[-1][1], length))
        found = {}
        fetched = map_ahead(lambda run: self._read(store, *run), runs, 4, 4)
        for data, own in zip(fetched, members, strict=True):
            for entry, offset, length in own:
                found[entry] = spool.tell(), spool.write(data[offset : offset + length])
            beat()
        spool.flush()

        def read(entry: int) -> bytes:
            start, length = found[entry]
            return os.pread(spool.fileno(), length, start)

        return read

    def _read(self, store: Store, pack: int, start: int, stop: int) -> bytes:
        with suppress(FileNotFoundError):
            return store.files.read(self.packs[pack][0], start, stop - start)
        return b""
