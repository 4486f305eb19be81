"""Saves a model's results as checkpoints, beside the model and not in its way."""

import time
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from mm_assets.store.formats.packs import PackKind, write_pack
from mm_assets.store.store import Store

Outputs = Mapping[str, np.ndarray]

_CHECKPOINT_BYTES = 64 << 20


class Saver:
    """One save runs while the next is gathered, with a thread for each output."""

    def __init__(
        self, store: Store, folder: str, kinds: Sequence[PackKind], seconds: float
    ) -> None:
        self._store, self._folder, self._kinds, self._seconds = store, folder, kinds, seconds
        self._pool = ThreadPoolExecutor(len(kinds), "save")
        self._running: list[Future[None]] = []
        self._saving: dict[bytes, Outputs] = {}
        self._unsaved: dict[bytes, Outputs] = {}
        self._size, self._saved_at = 0, time.monotonic()

    def add(self, key: bytes, outputs: Outputs) -> None:
        """Raises what an earlier save raised."""
        self._unsaved[key] = outputs
        self._size += sum(output.nbytes for output in outputs.values())
        if self._size >= _CHECKPOINT_BYTES or time.monotonic() - self._saved_at >= self._seconds:
            self._start()

    def close(self) -> None:
        with self._pool:
            try:
                self._start()
                self._wait()
            finally:  # What a failure left, if anything.
                self._start()
                self._wait()

    def _start(self) -> None:
        self._wait()
        entries, self._unsaved = self._saving | self._unsaved, {}
        self._saving = entries
        if entries:
            self._running = [self._pool.submit(self._save, kind, entries) for kind in self._kinds]
        self._size, self._saved_at = 0, time.monotonic()

    def _wait(self) -> None:
        """After a failure its entries stay, and go with the next save."""
        running, self._running = self._running, []
        for future in running:
            future.result()
        if running:
            self._saving = {}

    def _save(self, kind: PackKind, entries: Mapping[bytes, Outputs]) -> None:
        with self._store.temporary() as temporary:
            write_pack(temporary, kind, ((k, v[kind.output].tobytes()) for k, v in entries.items()))
            self._store.files.adopt(f"{self._folder}/{uuid.uuid4().hex}.safetensors", temporary)
