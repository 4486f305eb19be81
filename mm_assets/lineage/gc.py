"""Removes old releases and the files that nothing else needs, and compacts segments."""

import errno
import time
from collections import defaultdict
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np

from mm_assets.errors import SettingsError, StoreError
from mm_assets.lineage.catalog import Listed
from mm_assets.lineage.inventory import Inventory, UsedEntries, alone, delete
from mm_assets.pipeline.draft import UNKNOWN, Draft, read_draft, write_draft
from mm_assets.pipeline.steps.order import MODEL_STAGES
from mm_assets.settings import is_url
from mm_assets.store import releases
from mm_assets.store.exclusions import Exclusions
from mm_assets.store.files.readers import OPENED, is_held, last_read
from mm_assets.store.pins import read_pins
from mm_assets.store.records import Damaged
from mm_assets.store.references import read_references, references_records
from mm_assets.store.store import DATA, Store, references_name

GRACE_HOURS = 24.0
_MODEL_STAGES = [stage.name for stage in MODEL_STAGES]
_LEAST_DEAD, _SMALL_BYTES = 0.1, 8 << 20
"""A larger segment is copied only to free that share of it."""
_INCOMPLETE = (
    "A stopped build left work that no draft release lists, so any file may be needed. Finish a "
    "build of the whole source, or pass --drop-draft to give that work up."
)
_NO_ROOM = "The disk has no room to compact segments. Free a little more, and run gc again."


@dataclass(frozen=True)
class Collection:
    applied: bool
    kept_releases: list[str]
    in_use: list[str]
    """Of those, the ones that stay only because a process has them open."""
    lately_read: list[str]
    """And those that stay only because one had them open within the grace period."""
    pins: dict[str, str]
    removed_releases: list[str]
    files: list[str]
    compacted: list[str]
    """The segments, among those files, whose live entries move to new ones."""
    bytes_freed: int
    """In a dry run, what compacting frees is an estimate."""
    bytes_unreleased: int
    """Kept for the draft release, or for the repair of a damaged one."""
    bytes_in_grace: int
    doubts: list[str]
    """Why more was kept."""


def collect(
    store: str,
    keep: int,
    *,
    apply: bool = False,
    grace_hours: float | None = None,
    drop_draft: bool = False,
) -> Collection:
    """A dry run, unless `apply`. Keeps the current, the pinned and the `keep` newest full ones.

    Without `grace_hours`, a release that was read has a day, and so has a new file at a URL.
    """
    read_hours = GRACE_HOURS if grace_hours is None else grace_hours
    if grace_hours is None:
        grace_hours = GRACE_HOURS if is_url(store) else 0.0
    if keep < 0 or not grace_hours >= 0:
        raise SettingsError("The number of releases to keep and the grace period start from 0.")
    inventory = Inventory(opened := Store.existing(store))
    with alone(opened, "gc", apply):
        files, since = inventory.files, time.time() - 3600 * grace_hours
        young = {name for name, entry in files.items() if grace_hours and entry.modified > since}
        pins, ids = read_pins(opened), [one.id for one in inventory.releases]
        staying = _staying(inventory, keep, young) | set(pins.values())
        in_use = [id_ for id_ in ids if id_ not in staying and is_held(opened, id_)]
        staying.update(in_use)
        read, since = last_read(opened), time.time() - 3600 * read_hours
        unkept = (id_ for id_ in ids if read_hours and id_ not in staying)
        lately_read = [id_ for id_ in unkept if id_ in read and read[id_] > since]
        staying.update(lately_read)
        kept = [one for one in inventory.releases if one.id in staying]
        draft = Draft() if drop_draft else read_draft(opened)
        spare = files.keys() - inventory.names(kept)
        needed, used = _needed(inventory, draft, kept)
        dead, bytes_unreleased = _dead_shares(inventory, spare, needed, young, used)
        going = {name: share for name, share in dead.items() if name not in young}
        compacted = sorted((n for n in going if going[n] < 1), key=going.__getitem__, reverse=True)
        doubts = [_INCOMPLETE] * (UNKNOWN in draft.scopes)
        freed = sum(round(files[name].size * share) for name, share in going.items())
        if apply:
            with suppress(OSError):  # So that what a kill leaves is not taken for a build's work.
                write_draft(opened, draft)
            _delete(opened, going.keys() - compacted, read.keys())
            try:
                used.compact(inventory.sizes(compacted))
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise
                doubts.append(_NO_ROOM)
            after = Inventory(opened)
            freed = sum(inventory.sizes(files).values()) - sum(after.sizes(after.files).values())
            going = {name: share for name, share in going.items() if name not in after.files}
    return Collection(
        applied=apply,
        kept_releases=[one.id for one in kept],
        in_use=in_use,
        lately_read=lately_read,
        pins=pins,
        removed_releases=[id_ for id_ in ids if id_ not in staying],
        files=sorted(going),
        compacted=[name for name in compacted if name in going],
        bytes_freed=freed,
        bytes_unreleased=bytes_unreleased,
        bytes_in_grace=sum(round(files[name].size * dead[name]) for name in dead.keys() & young),
        doubts=doubts,
    )


def _staying(inventory: Inventory, keep: int, young: Set[str]) -> set[str]:
    store, listed = inventory.store, inventory.releases
    current = releases.readable_current(store)
    if current is None and (listed or store.read(releases.CURRENT) is not None):
        raise StoreError(
            f"The current release of {store.location} cannot be read, so what it needs is not "
            'known. "mm-assets audit" names the damage, and "mm-assets build" repairs it.'
        )
    full = [one for one in listed if not one.partial]
    recent = [one for one in listed if not young.isdisjoint(one.records)]
    staying = {one.id for one in [*listed[:keep], *full[:keep], *recent]}
    return staying | {current[0].id} if current else staying


def _needed(inventory: Inventory, draft: Draft, kept: list[Listed]) -> tuple[set[str], UsedEntries]:
    """The files and the entries that the next build may want, though no release has them."""
    store, receipts = inventory.store, inventory.receipts
    for one in kept:
        own = (receipts[name].spec for name in one.receipts & receipts.keys())
        # The repair of a damaged release looks its entries up again.
        if not all(store.done(spec) for spec in own if spec.stage in _MODEL_STAGES):
            draft = draft.extended(receipts=one.receipts, contracts=[UNKNOWN])
    made = (name for name, one in receipts.items() if one.run_info.run_id in draft.runs)
    needed = inventory.names([], [*draft.receipts, *made])
    if UNKNOWN in draft.scopes:
        needed = inventory.files.keys() - {n for one in inventory.releases for n in one.records}
    samples = {file for file in inventory.tables("samples") if file.name in needed}
    contracts = None if UNKNOWN in draft.contracts else draft.contracts
    return needed, UsedEntries(store, samples, contracts)


def _dead_shares(
    inventory: Inventory, spare: Set[str], needed: Set[str], young: Set[str], used: UsedEntries
) -> tuple[dict[str, float], int]:
    """How much of each spare file is worth freeing, and the bytes that only the draft keeps."""
    store, dead = inventory.store, dict.fromkeys(spare - needed, 1.0)
    drafted = inventory.sizes(spare & needed)
    offsets: dict[str, list[np.ndarray]] = defaultdict(list)
    for record in (one for stage in _MODEL_STAGES for one in references_records(store, stage)):
        if (name := references_name(record.entries)) in dead and name not in young:
            continue
        for file in (record.entries, *record.files()):
            dead.pop(file.name, None)
        with suppress(Damaged):
            own = read_references(store, record.entries)
            for number, segment in enumerate(own.segments if name not in drafted else ()):
                offsets[segment.name].append(own.offsets[(own.numbers == number) & (own.rows > 0)])
    # After a purge, the audit must be able to trace every entry to a row.
    least = 0 if Exclusions(store.files).by_digest(purged=True) else _LEAST_DEAD
    for index in inventory.indexes():
        wanted = used.among(index)[:, None]
        for number, segment in enumerate(index.segments):
            lengths = np.where(index.numbers == number, index.lengths(), 0)
            referred = np.isin(index.offsets, np.concatenate([[], *offsets[segment.name]]))
            live = lengths[referred | wanted].sum()
            if live and segment.name in spare and segment.name not in needed:
                drafted[segment.name] = int(live - lengths[referred].sum())
                dead[segment.name] = share = float(1 - live / lengths.sum())
                if share <= (least if segment.size > _SMALL_BYTES else 0):
                    del dead[segment.name]
    return dead, sum(drafted.values())


def _delete(store: Store, names: Set[str], noted: Set[str]) -> None:
    delete(store, names)
    keys = {PurePosixPath(name).stem for name in names if not name.startswith(DATA)}
    pages = releases.own_pages(store).items()
    releases.delete_pages(path for path, key in pages if key in keys)
    for release_id in keys & noted:
        store.files.delete(f"{OPENED}/{release_id}")
