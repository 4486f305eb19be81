"""Removes old releases and the files that nothing else needs, and compacts segments."""

import errno
import time
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass

from mm_assets.errors import SettingsError, StoreError
from mm_assets.lineage.catalog import Listed
from mm_assets.lineage.inventory import Inventory, Sweep, alone
from mm_assets.pipeline.draft import UNKNOWN, Draft, read_draft, write_draft
from mm_assets.pipeline.steps.order import MODEL_STAGES
from mm_assets.settings import is_url
from mm_assets.store import releases
from mm_assets.store.exclusions import Exclusions
from mm_assets.store.files.readers import is_held, read_since
from mm_assets.store.last_build import LAST_ATTEMPT, LAST_BUILD, saved_source
from mm_assets.store.pins import read_pins
from mm_assets.store.source import SOURCE, files_of_lists
from mm_assets.store.store import REFERENCES, Store

GRACE_HOURS = 24.0
_MODEL_STAGES = [stage.name for stage in MODEL_STAGES]
_LEAST_DEAD, _SMALL_BYTES = 0.1, 8 << 20
"""A larger segment is copied only to free that share of it."""
_DRAFT = (
    "Keeping what builds that did not publish have made, or would reuse. Finish a build of the "
    "whole source, or pass --drop-draft to give that work up."
)
_YOUNG = "Keeping files that were written within the grace period; --grace-hours 0 ends it."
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
    """With the segments that are compacted."""
    bytes_freed: int
    """In a dry run, what compacting frees is an estimate."""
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
        # References go with their receipt, however lately compacting has rewritten them.
        written = (name for name in files if grace_hours and files[name].modified > since)
        young = {name for name in written if not name.startswith(REFERENCES)}
        pins, ids = read_pins(opened), [one.id for one in inventory.releases]
        staying = _staying(inventory, keep, young) | set(pins.values())
        in_use = [id_ for id_ in ids if id_ not in staying and is_held(opened, id_)]
        read = read_since(opened, time.time() - 3600 * read_hours) if read_hours else set()
        lately_read = [id_ for id_ in ids if id_ in read - staying and id_ not in in_use]
        staying.update(in_use, lately_read)
        kept = [one for one in inventory.releases if one.id in staying]
        least = _LEAST_DEAD
        if Exclusions(opened.files).by_digest(purged=True):
            # The audit fails on a file or an entry that it cannot trace to a row.
            young, least = set(), 0
        draft = Draft() if drop_draft else read_draft(opened)
        sweep = _sweep(inventory, kept, draft, young, _source(inventory, kept, drop_draft))
        going = {
            name
            for name, share in sweep.dead.items()
            if share > (least if files[name].size > _SMALL_BYTES else 0) and name not in young
        }
        freed = sum(round(files[name].size * sweep.dead[name]) for name in going)
        doubts = [_DRAFT] * bool(draft.scopes) + [_YOUNG] * any(map(sweep.dead.get, young))
        if apply:
            try:
                sweep.remove(going)
                if drop_draft:
                    write_draft(opened, draft)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise
                doubts.append(_NO_ROOM)
            left = Inventory(opened).files
            freed = sum(one.size for one in files.values()) - sum(one.size for one in left.values())
            going -= left.keys()
    return Collection(
        applied=apply,
        kept_releases=[one.id for one in kept],
        in_use=in_use,
        lately_read=lately_read,
        pins=pins,
        removed_releases=[id_ for id_ in ids if id_ not in staying],
        files=sorted(going),
        bytes_freed=freed,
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


def _source(inventory: Inventory, kept: list[Listed], drop_draft: bool) -> set[str]:
    """The rows from memory that stay. They may have no other copy, so any doubt keeps them all."""
    store, own = inventory.store, {n for n in inventory.files if n.startswith(f"{SOURCE}/")}
    with suppress(StoreError):
        if own and all(one.provenance for one in kept):
            builds = [LAST_BUILD] if drop_draft else [LAST_BUILD, LAST_ATTEMPT]
            sources = [saved_source(store, name) for name in builds]
            sources += [one.provenance.settings["source"] for one in kept if one.provenance]
            return files_of_lists(store, sources, inventory.files)
    return own


def _sweep(
    inventory: Inventory, kept: list[Listed], draft: Draft, young: Set[str], source: Set[str]
) -> Sweep:
    store, receipts = inventory.store, inventory.receipts
    with store.surveying():
        for one in kept:
            own = (receipts[name] for name in one.receipts & receipts.keys())
            # The repair of a damaged release looks its entries up again.
            if not all(store.done(r.spec) for r in own if r.spec.stage in _MODEL_STAGES):
                draft = draft.extended(receipts=one.receipts, contracts=[UNKNOWN])
    made = (
        name for name, r in receipts.items() if name in young or r.run_info.run_id in draft.runs
    )
    return Sweep(inventory, kept, draft.receipts.union(made), draft.contracts, source)
