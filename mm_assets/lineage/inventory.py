"""The files that builds have written in a store, which are all that `gc` and `purge` may delete."""

import re
import shutil
from bisect import bisect
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property, partial
from itertools import accumulate
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.errors import StoreError
from mm_assets.io.folder import Entry
from mm_assets.lineage.catalog import Listed, newest_first
from mm_assets.pipeline.build import holder_label
from mm_assets.pipeline.steps import proof, split_manifest
from mm_assets.pipeline.steps.order import MODEL_STAGES, STAGES
from mm_assets.store.features import READ_THREADS, move, segment_indexes
from mm_assets.store.formats.digests import SHORT, as_digests, distinct, joined, places_in
from mm_assets.store.formats.segments import References
from mm_assets.store.formats.tables import read_table
from mm_assets.store.receipts import ENTRIES, Receipt
from mm_assets.store.records import Damaged, FileRef
from mm_assets.store.releases import RELEASES
from mm_assets.store.store import DATA, RECEIPTS, REFERENCES, Store, references_name
from mm_assets.store.upgrade.packs import UNFINISHED, UNFINISHED_NAME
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
]
"""In the order of deleting: nothing goes before what names it."""
SEGMENT = re.compile(
    rf"{DATA}/(?:{'|'.join(stage.name for stage in MODEL_STAGES)})/\w+\.safetensors|{UNFINISHED}/.*"
)


class Inventory:
    """Each part is as it was when it was first asked for."""

    def __init__(self, store: Store) -> None:
        self.store = store

    @cached_property
    def files(self) -> dict[str, Entry]:
        folders = map(self.store.files.list, (RELEASES, RECEIPTS, REFERENCES, DATA, UNFINISHED))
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

    def sizes(self, names: Iterable[str]) -> dict[str, int]:
        return {name: self.files[name].size for name in names}

    def indexes(self) -> Iterator[References]:
        """Of the segments that can be parsed."""
        for stage in MODEL_STAGES:
            yield from segment_indexes(self.store, stage.name)

    def tables(self, name: str) -> list[FileRef]:
        """Of every release, and of work that is in none."""
        partitions = (p for one in self.releases if one.release for p in one.release.partitions)
        files = [*(p.files for p in partitions), *(r.outputs for r in self.receipts.values())]
        return list(dict.fromkeys(one[name] for one in files if name in one))

    def names(self, releases: Iterable[Listed], receipts: Iterable[str] = ()) -> set[str]:
        """Every file of these but ledgers, which stay, and segments, which references name."""
        names, files = set(receipts), dict[FileRef, str]()
        for one in releases:
            names |= {*one.records, *one.receipts}
            if one.release:
                names.update(file.name for file in one.release.files())
                files.update((f, n) for p in one.release.partitions for n, f in p.files.items())
        for name in names & self.receipts.keys():
            files.update((file, output) for output, file in self.receipts[name].outputs.items())
        for file, output in files.items():
            names.add(file.name)
            if output.endswith(ENTRIES):
                names.add(references_name(file))
                with suppress(Damaged):
                    names.add(self.store.references(file).places.name)
        return names


class UsedEntries:
    """The entries that some tables of samples use, under any contract or under `contracts`."""

    def __init__(
        self, store: Store, samples: Set[FileRef], contracts: Set[str] | None = None
    ) -> None:
        def keys(column: str) -> Iterator[np.ndarray]:
            for file in samples:
                with suppress(Damaged):
                    uses = read_table(store, file, [column])[0]
                    yield as_digests(pc.list_flatten(uses) if pa.types.is_list(uses.type) else uses)

        self._store, self._contracts = store, contracts
        columns = {stage.uses_column for stage in MODEL_STAGES}
        self._keys = {column: distinct(joined(keys(column), SHORT)) for column in columns}

    def among(self, index: References, column: str | None = None) -> np.ndarray:
        """Whether each entry is one of them."""
        wanted = self._contracts is None or index.kind.contract in self._contracts
        some = [self._keys[column]] if column else self._keys.values()
        return np.any([places_in(index.short_keys(), keys) >= 0 for keys in some], axis=0) & wanted

    def compact(self, segments: Mapping[str, int]) -> None:
        """Deletes segments, once these entries and all that partitions refer to have moved out.

        `segments` has their sizes. As many go at a time as the disk has room for, in that order.
        """
        store, waiting = self._store, list(segments)
        while waiting:
            room = np.inf if store.copy else shutil.disk_usage(store.files.local_folder).free / 2
            count = max(1, bisect(list(accumulate(segments[name] for name in waiting)), room))
            going, waiting = set(waiting[:count]), waiting[count:]
            for stage in MODEL_STAGES:
                move(store, stage.name, going, partial(self.among, column=stage.uses_column))
            delete(store, going)


def delete(store: Store, names: Set[str]) -> None:
    for pattern in map(re.compile, _OWN_FILES):
        some = sorted(filter(pattern.fullmatch, names))
        for _ in map_ahead(store.files.delete, some, READ_THREADS, 4 * READ_THREADS):
            pass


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
