"""The files that builds have written in a store, which are all that `gc` and `purge` may delete."""

import re
import shutil
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, cached_property, partial
from itertools import accumulate
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.errors import StoreError
from mm_assets.io.folder import Entry
from mm_assets.lineage.catalog import Listed, newest_first
from mm_assets.pipeline.build import holder_label
from mm_assets.pipeline.draft import UNKNOWN
from mm_assets.pipeline.steps import proof, split_manifest
from mm_assets.pipeline.steps.order import MODEL_STAGES, STAGES
from mm_assets.pipeline.steps.stage import ModelStage
from mm_assets.store.features import READ_THREADS, move, segment_indexes
from mm_assets.store.formats.digests import SHORT, as_digests, distinct, joined, places_in
from mm_assets.store.formats.segments import References
from mm_assets.store.formats.tables import read_table
from mm_assets.store.receipts import Receipt
from mm_assets.store.records import Damaged, FileRef
from mm_assets.store.references import read_references
from mm_assets.store.releases import RELEASES
from mm_assets.store.source import LIST_NAME, SHARD_NAME, SOURCE
from mm_assets.store.store import DATA, RECEIPTS, REFERENCES, Store, references_name
from mm_assets.store.upgrade.packs import UNFINISHED, UNFINISHED_NAME
from mm_assets.store.upgrade.pages import delete_pages, stored_pages
from mm_assets.threads import map_ahead

_STAGE = "|".join([*STAGES, split_manifest.NAME, proof.NAME, r"[a-z]+_contract"])
_FILE = f"(?:{_STAGE})/[0-9a-f]{{64}}"
_OWN_FILES = [
    rf"{RELEASES}/[0-9a-f]{{16}}\.json",
    rf"{RELEASES}/[0-9a-f]{{16}}\.provenance\.json",
    rf"{RECEIPTS}/{_FILE}\.json",
    rf"{REFERENCES}/{_FILE}\.json",
    rf"{DATA}/{_FILE}\.(?:json|parquet|(?:entries\.|places\.)?safetensors)",
    UNFINISHED_NAME.pattern,
    LIST_NAME.pattern,
    SHARD_NAME.pattern,
]
"""In the order of deleting: nothing goes before what names it."""


class Inventory:
    """Each part is as it was when it was first asked for."""

    def __init__(self, store: Store) -> None:
        self.store = store

    @cached_property
    def files(self) -> dict[str, Entry]:
        names = (RELEASES, RECEIPTS, REFERENCES, DATA, UNFINISHED, SOURCE)
        folders = map(self.store.files.list, names)
        own = re.compile("|".join(_OWN_FILES))
        return {name: one for some in folders for name, one in some.items() if own.fullmatch(name)}

    @cached_property
    def releases(self) -> list[Listed]:
        return newest_first(self.store)

    @cached_property
    def receipts(self) -> dict[str, Receipt]:
        """Those that can be read."""

        def read(name: str) -> Receipt | None:
            with suppress(Damaged):
                return self.store.receipt(PurePosixPath(name).parent.name, PurePosixPath(name).stem)
            return None

        names = list(self.store.files.list(RECEIPTS))
        found = zip(names, map_ahead(read, names, READ_THREADS, len(names)), strict=True)
        return {name: receipt for name, receipt in found if receipt}

    def tables(self, name: str) -> list[FileRef]:
        """Of every release, and of work that is in none."""
        partitions = (p for one in self.releases if one.release for p in one.release.partitions)
        files = [*(p.files for p in partitions), *(r.outputs for r in self.receipts.values())]
        return list(dict.fromkeys(one[name] for one in files if name in one))


class Sweep:
    """What goes if only some releases and receipts stay. `gc` and `purge` choose those.

    An entry of features stays if one of them refers to it. So does one that a sample of `receipts`
    could use under one of `contracts`, since a stopped build has saved it or would find it.
    `source` are the files of the store's own source that stay.
    """

    def __init__(
        self,
        inventory: Inventory,
        releases: list[Listed],
        receipts: Set[str],
        contracts: Set[str],
        source: Set[str] = frozenset(),
    ) -> None:
        self._inventory, self._store, self._contracts = inventory, inventory.store, contracts
        work = [inventory.receipts[name].outputs for name in receipts & inventory.receipts.keys()]
        self._samples = {outputs["samples"] for outputs in work if "samples" in outputs}
        self._keys = cache(self._read_keys)
        kept = {*receipts, *(name for one in releases for name in (*one.records, *one.receipts))}
        files = {file for one in releases if one.release for file in one.release.files()}
        for name in kept & inventory.receipts.keys():
            files.update(inventory.receipts[name].outputs.values())
        offsets: dict[str, list[np.ndarray]] = defaultdict(list)
        damaged = False
        for entries in (file for file in files if file.name.endswith(".entries.safetensors")):
            kept.add(references_name(entries))
            try:
                kept.add(self._store.references(entries).places.name)
                own = read_references(self._store, entries)
            except Damaged:
                damaged = True
                continue
            for number, segment in enumerate(own.segments):
                inside = (own.numbers == number) & (own.rows > 0)
                offsets[segment.name].append(own.offsets[inside])
        if damaged:  # A repair will look the entries up again, by their samples' keys.
            self._samples |= files.intersection(inventory.tables("samples"))
            self._contracts = {UNKNOWN}
        spare = inventory.files.keys() - kept - source - {file.name for file in files}
        self.dead = {name: 0.0 if name in offsets else 1.0 for name in spare}
        """The share of each other file that is not needed. Only a segment's may be below 1."""
        for stage in MODEL_STAGES:
            for index in segment_indexes(self._store, stage.name):
                self._weigh(index, self._used(stage, index), offsets)
        subjects = {PurePosixPath(name).stem for name in kept}
        self.pages = [path for path, of in stored_pages(self._store).items() if of not in subjects]
        """The pages that an earlier version kept of what goes."""

    def remove(self, names: Set[str]) -> None:
        """Whole files go first. Then segments are compacted, as many at a time as fit the disk."""
        store, files = self._store, self._inventory.files
        delete_pages(self.pages)
        self._delete({name for name in names if self.dead[name] == 1})
        waiting = sorted((n for n in names if self.dead[n] < 1), key=lambda n: -self.dead[n])
        while waiting:
            room = np.inf if store.copy else shutil.disk_usage(store.files.local_folder).free / 2
            count = max(1, bisect(list(accumulate(files[name].size for name in waiting)), room))
            going, waiting = set(waiting[:count]), waiting[count:]
            for stage in MODEL_STAGES:
                move(store, stage.name, going, partial(self._used, stage))
            self._delete(going)

    def _weigh(
        self, index: References, used: np.ndarray, offsets: Mapping[str, list[np.ndarray]]
    ) -> None:
        for number, segment in enumerate(index.segments):
            lengths = np.where(index.numbers == number, index.lengths(), 0)
            referred = np.isin(index.offsets, np.concatenate([[], *offsets.get(segment.name, ())]))
            if segment.name in self.dead and (live := lengths[referred | used[:, None]].sum()):
                self.dead[segment.name] = float(1 - live / lengths.sum())

    def _used(self, stage: ModelStage, index: References) -> np.ndarray:
        if self._contracts.isdisjoint([index.kind.contract, UNKNOWN]):
            return np.zeros(len(index), np.bool_)
        return places_in(index.short_keys(), self._keys(stage.uses_column)) >= 0

    def _read_keys(self, column: str) -> np.ndarray:
        def keys() -> Iterator[np.ndarray]:
            for file in self._samples:
                with suppress(Damaged):
                    uses = read_table(self._store, file, [column])[0]
                    yield as_digests(pc.list_flatten(uses) if pa.types.is_list(uses.type) else uses)

        return distinct(joined(keys(), SHORT))

    def _delete(self, names: Set[str]) -> None:
        for pattern in map(re.compile, _OWN_FILES):
            some = sorted(filter(pattern.fullmatch, names))
            list(map_ahead(self._store.files.delete, some, READ_THREADS, 4 * READ_THREADS))


@contextmanager
def alone(store: Store, command: str, locking: bool) -> Iterator[None]:
    """A dry run takes no lock, so that it delays no build."""
    holder = None
    # A store that this user may only read still has a dry run.
    with suppress(OSError):
        holder = store.files.lock_holder()
    if holder:
        raise StoreError(
            f"{store.location} is held by {holder}. Run {command} once that has ended."
        )
    with store.files.lock(holder_label(command), 0, lambda _: None) if locking else nullcontext():
        yield
