"""A stage's features as a whole: which entries the store has, and moving them between segments."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import numpy as np

from mm_assets.store.formats.digests import SHORT, WHOLE, distinct, joined, places_in
from mm_assets.store.formats.segments import (
    KEY,
    SEGMENT_BYTES,
    FeatureKind,
    Outputs,
    References,
    made_by,
    open_segment,
    write_segment,
)
from mm_assets.store.receipts import ReferencesRecord, RunInfo
from mm_assets.store.records import Damaged, FileRef
from mm_assets.store.references import read_references, references_records, write_references
from mm_assets.store.store import DATA, Store
from mm_assets.store.upgrade.packs import mend_pack, named_packs, pack_sets, unfinished_packs
from mm_assets.threads import map_ahead

READ_THREADS = 8
_SEGMENT = re.compile(rf"{DATA}/\w+/([0-9a-f]{{64}})\.safetensors")
_PLACE = np.dtype([("rows", "u4"), ("checksums", "u4"), ("numbers", "u4"), ("offsets", "i8")])


class Features:
    """Where some wanted entries of one kind lie. It holds arrays, for millions of them."""

    def __init__(self, store: Store, kind: FeatureKind, wanted: np.ndarray) -> None:
        """`wanted` has the first half of each key. They may repeat, and are sorted in place."""
        self._store, self.kind, self._wanted = store, kind, distinct(wanted)
        self._places = np.zeros((len(self._wanted), len(kind.names)), _PLACE)
        self._segments: dict[FileRef, int] = {}
        self._holds = cache(store.files.holds)
        self.damaged: set[FileRef] = set()
        """The segments, among those with wanted entries, that are not as they were written."""

    def search(self, stage: str) -> "Features":
        """Entries that partitions use come first, in case a task ran twice and rounded apart."""
        # Segments whose own index would tell nothing new. In a store at rest, that is all of them.
        known: set[FileRef] = set()

        def is_ours(record: ReferencesRecord) -> bool:
            ours = record.contract == self.kind.contract
            known.update(() if ours else record.segments)
            return ours

        for source in _in_use(self._store, stage, is_ours):
            self.add(source)
            known.update(source.whole_segments())
        if self.missing(self._wanted).any():
            for source in segment_indexes(self._store, stage, known):
                self.add(source)
        return self

    def add(self, source: References, ids: np.ndarray | None = None) -> None:
        """Notes the wanted entries that it has intact. `ids` stand in for its keys."""
        if source.kind != self.kind:
            return
        ids = source.short_keys() if ids is None else ids
        new = np.flatnonzero(self.missing(ids) & source.filled())
        source, slots = source.take(new), self.slots(ids[new])
        sound = np.array([self._holds(segment) for segment in source.segments], np.bool_)
        self.damaged.update(s for s, ok in zip(source.segments, sound, strict=True) if not ok)
        intact = sound[source.numbers].all(axis=1)
        for entry in np.flatnonzero(~intact).tolist():
            intact[entry] = source.read(self._store, entry) is not None
        numbers = [self._segments.setdefault(one, len(self._segments)) for one in source.segments]
        source = replace(source, numbers=np.array(numbers, np.int64)[source.numbers])
        for name in _PLACE.names or ():
            self._places[name][slots[intact]] = getattr(source, name)[intact]

    def slots(self, keys: np.ndarray) -> np.ndarray:
        """A number below `len(self)` for each of these wanted keys."""
        return self._wanted.searchsorted(keys.astype(SHORT))

    def __len__(self) -> int:
        return len(self._wanted)

    def missing(self, keys: np.ndarray) -> np.ndarray:
        """Whether each key is wanted, and has not been found."""
        slots = places_in(keys.astype(SHORT), self._wanted)
        missing = slots >= 0
        missing[missing] = ~self._places["rows"][slots[missing]].any(axis=1)
        return missing

    def references(self, keys: np.ndarray) -> References:
        """For whole keys. An entry that is missing is a hole."""
        places = self._places[self.slots(keys)]
        whole = keys.astype(WHOLE).view(np.uint8).reshape(-1, *KEY.shape)
        columns = {name: places[name] for name in _PLACE.names or ()}
        return References(self.kind, list(self._segments), whole, **columns).take(slice(None))


def segment_files(store: Store, stage: str) -> list[FileRef]:
    """The oldest first, which is near to the order of the source."""
    listed = sorted(store.files.list(f"{DATA}/{stage}").items(), key=lambda one: one[1].modified)
    named = ((name, _SEGMENT.fullmatch(name), entry.size) for name, entry in listed)
    return [FileRef(name=name, sha256=found[1], size=size) for name, found, size in named if found]


def segment_indexes(
    store: Store, stage: str, skipped: Set[FileRef] = frozenset()
) -> Iterator[References]:
    """What each segment says that it holds. A segment that cannot be parsed is in none of them."""
    files = [file for file in segment_files(store, stage) if file not in skipped]
    others = unfinished_packs(store)
    opened = map_ahead(partial(open_segment, store), files, READ_THREADS, READ_THREADS)
    for file, index in zip(files, opened, strict=True):
        if index is None:
            others.append(file)
        else:
            yield index
    yield from pack_sets(store, stage, others)


def move(
    store: Store,
    stage: str,
    going: Set[str],
    keep: Callable[[References], np.ndarray] | None = None,
) -> None:
    """Empties the segments that are named in `going`, which the caller may then delete.

    Each entry that a partition refers to is saved, and each that `keep` picks in a segment's index.
    It is copied to a new segment, unless another has the same bytes, and then all references are
    pointed there. So a kill loses nothing. References to an entry that is damaged stay as they are.
    """

    def inside(source: References) -> np.ndarray:
        named = np.array([one.name in going for one in source.segments] + [False])
        return named[source.numbers].any(axis=1) & source.filled()

    # Copies, since each map would hold a file descriptor.
    using = _in_use(store, stage, lambda record: any(one.name in going for one in record.segments))
    users = [one.take(np.arange(len(one))) for one in using]
    leaving = [one for one in segment_indexes(store, stage) if inside(one).any()]
    wanted = [one.take(np.flatnonzero(keep(one) & one.filled())) for one in leaving if keep]
    wanted += [one.take(np.flatnonzero(inside(one))) for one in users]
    by_kind = {
        kind: Features(store, kind, joined((_versions(w) for w in wanted if w.kind == kind), SHORT))
        for kind in {one.kind for one in wanted if len(one)}
    }
    for index in segment_indexes(store, stage) if by_kind else ():
        if (saved := by_kind.get(index.kind)) is not None:
            useful = not inside(index).any() and saved.missing(_versions(index)).any()
            if useful and all(map(store.files.holds, index.segments)):
                saved.add(index, _versions(index))
    for kind, saved in by_kind.items():
        # The references know an entry even where its segment's own index is damaged.
        sources = [one for one in (*leaving, *wanted) if one.kind == kind]
        for entries, made in _gathered(store, saved, sources):
            index = write_segment(store, stage, kind, entries, made)
            saved.add(index, _versions(index))
        for user in (one for one in users if one.kind == kind):
            moved = np.flatnonzero(inside(user))
            moved = moved[~saved.missing(_versions(user)[moved])]
            new = saved.references(_versions(user)[moved])
            numbers, offsets = user.numbers.copy(), user.offsets.copy()
            numbers[moved], offsets[moved] = new.numbers + len(user.segments), new.offsets
            segments = [*user.segments, *new.segments]
            changed = replace(user, segments=segments, numbers=numbers, offsets=offsets)
            write_references(store, stage, changed.take(slice(None)))


def copy_entries(
    origin: Store,
    store: Store,
    stage: str,
    tables: Sequence[References],
    orders: Sequence[np.ndarray],
    advance: Callable[[int], None],
) -> Iterator[References]:
    """Gives each of the origin's tables as it lies in `store`, which may have some entries already.

    `orders` has the numbers of each table's entries, in the order in which to write them.
    """
    saved = Features(store, tables[0].kind, joined(map(_versions, tables), SHORT))
    for index in segment_indexes(store, stage):
        if all(map(store.files.holds, index.segments)):
            saved.add(index, _versions(index))
    for entries, made in _gathered(origin, saved, map(References.take, tables, orders)):
        index = write_segment(store, stage, saved.kind, entries, made and made.without_host())
        saved.add(index, _versions(index))
        advance(int(index.lengths().sum()))
    for table in tables:
        for lost in np.flatnonzero(saved.missing(_versions(table)) & table.filled())[:1]:
            raise Damaged(table.segment_of(lost).name, "is damaged, or gc has just moved it")
        yield replace(saved.references(_versions(table)), keys=table.keys)


def repair(store: Store, stage: str, damaged: Set[FileRef]) -> None:
    """Moves what is intact out of damaged segments, and deletes them.

    A reference to an entry that was hit is mended too, once the same bytes have been made again.
    """
    move(store, stage, {file.name for file in damaged}, References.filled)
    named = named_packs(store, stage)
    for file in damaged:
        if file in named:
            mend_pack(store, file, named[file], segment_indexes(store, stage))
        else:
            store.files.delete(file.name)


def _gathered(
    store: Store, saved: Features, sources: Iterable[References]
) -> Iterator[tuple[dict[bytes, Outputs], RunInfo | None]]:
    """The intact entries that `saved` lacks, by segments that each hold one run's work."""
    entries: dict[bytes, Outputs] = {}
    made: RunInfo | None = None
    size, maker_of, gathered = 0, cache(partial(made_by, store)), set[bytes]()
    for source in sources:
        versions = _versions(source)
        lacking = np.flatnonzero(saved.missing(versions) & source.filled()).tolist()
        read = map_ahead(partial(source.read, store), lacking, READ_THREADS, READ_THREADS)
        for entry, outputs in zip(lacking, read, strict=True):
            if outputs is None or versions[entry] in gathered:
                continue
            key, maker = source.keys[entry].tobytes(), maker_of(source.segment_of(entry))
            if entries and (size >= SEGMENT_BYTES or key in entries or _run(maker) != _run(made)):
                yield entries, made
                entries, size = {}, 0
            entries[key], made, size = outputs, maker, size + sum(map(len, outputs.values()))
            gathered.add(versions[entry])
    if entries:
        yield entries, made


def _run(made: RunInfo | None) -> tuple[str, ...] | None:
    return (made.run_id, made.host, made.device) if made else None


def _versions(references: References) -> np.ndarray:
    """Like short keys, but two entries have the same one only if they have the same bytes."""
    halves = references.keys[:, : SHORT.itemsize].copy().view(np.uint64)
    for checksums in references.checksums.T:
        halves[:, 1] = halves[:, 1] * np.uint64(2**32 + 15) + checksums.astype(np.uint64)
    return halves.view(SHORT)[:, 0]


def _in_use(
    store: Store, stage: str, chosen: Callable[[ReferencesRecord], bool]
) -> Iterator[References]:
    for record in filter(chosen, references_records(store, stage)):
        with suppress(Damaged):
            yield read_references(store, record.entries)
