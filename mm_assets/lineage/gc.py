"""Removes old releases, and the files that nothing else needs."""

import re
import time
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from mm_assets.errors import SettingsError, StoreError
from mm_assets.io.folder import Entry
from mm_assets.lineage.audit.evidence import receipt_keys
from mm_assets.lineage.catalog import Listed, newest_first
from mm_assets.lineage.unreleased import reusable
from mm_assets.pipeline.build import holder_label
from mm_assets.pipeline.steps import proof, split_manifest
from mm_assets.pipeline.steps.order import STAGES
from mm_assets.settings import is_url
from mm_assets.store import releases
from mm_assets.store.files.readers import OPENED, is_held, last_read
from mm_assets.store.formats.packs import CHECKPOINTS
from mm_assets.store.pins import read_pins
from mm_assets.store.records import Damaged
from mm_assets.store.store import DATA, RECEIPTS, Store, receipt_name
from mm_assets.threads import map_ahead

GRACE_HOURS = 24.0

_STAGE = "|".join([*STAGES, split_manifest.NAME, proof.NAME, r"[a-z]+_contract"])
_DIGEST = "[0-9a-f]{64}"
_OWN_FILES = {
    "release records": (releases.RELEASES, r"[0-9a-f]{16}\.json"),
    "provenance records": (releases.RELEASES, r"[0-9a-f]{16}\.provenance\.json"),
    "receipts": (RECEIPTS, rf"(?:{_STAGE})/{_DIGEST}\.json"),
    "data files": (DATA, rf"(?:{_STAGE})/{_DIGEST}\.(?:json|parquet|safetensors)"),
    "checkpoints": (CHECKPOINTS, rf"{_DIGEST}/[0-9a-f]{{32}}\.safetensors"),
}
"""All that may be deleted, in the order of deleting: nothing goes before what names it."""
_DELETE_THREADS = 8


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
    bytes_freed: int
    """Or that would be, in a dry run."""
    bytes_unreleased: int
    """Kept because the last build's settings would reuse it."""
    bytes_in_grace: int
    doubts: list[str]
    """What could not be found out about the next build, so that more was kept."""


def collect(
    store: str, keep: int, *, apply: bool = False, grace_hours: float | None = None
) -> Collection:
    """A dry run, unless `apply`. Keeps the current, the pinned and the `keep` newest full ones.

    Without `grace_hours`, a release that was read has a day, and so has a new file at a URL.
    """
    read_hours = GRACE_HOURS if grace_hours is None else grace_hours
    if grace_hours is None:
        grace_hours = GRACE_HOURS if is_url(store) else 0.0
    if keep < 0 or not grace_hours >= 0:
        raise SettingsError("The number of releases to keep and the grace period start from 0.")
    opened = Store.existing(store)
    with alone(opened, "gc", apply):
        groups = own_files(opened)
        entries = {name: entry for group in groups for name, entry in group.items()}
        since = time.time() - 3600 * grace_hours
        young = {name for name, entry in entries.items() if grace_hours and entry.modified > since}
        listed = newest_first(opened)
        pins = read_pins(opened)
        staying = _staying(opened, listed, keep, young) | {
            one.id for one in listed if one.id in pins.values()
        }
        in_use = [one.id for one in listed if one.id not in staying and is_held(opened, one.id)]
        staying.update(in_use)
        read, since = last_read(opened), time.time() - 3600 * read_hours
        unkept = (one.id for one in listed if read_hours and one.id not in staying)
        lately_read = [id_ for id_ in unkept if id_ in read and read[id_] > since]
        staying.update(lately_read)
        names = {one.id: names_of(opened, one) for one in listed}
        kept = {name for release_id in staying for name in names[release_id]}
        needed, doubts = reusable(opened, set().union(*names.values()), kept)
        spare = entries.keys() - kept
        going = spare - needed - young
        if apply:
            delete(opened, groups, going)
            keys = {PurePosixPath(name).stem for name in going if not name.startswith(DATA)}
            pages = releases.own_pages(opened).items()
            releases.delete_pages(path for path, key in pages if key in keys)
            for release_id in keys & read.keys():
                opened.files.delete(f"{OPENED}/{release_id}")

    def size(some: set[str]) -> int:
        return sum(entries[name].size for name in some)

    return Collection(
        applied=apply,
        kept_releases=[one.id for one in listed if one.id in staying],
        in_use=in_use,
        lately_read=lately_read,
        pins=pins,
        removed_releases=[one.id for one in listed if one.id not in staying],
        files=[name for name in entries if name in going],
        bytes_freed=size(going),
        bytes_unreleased=size(spare & needed),
        bytes_in_grace=size(spare - needed - going),
        doubts=doubts,
    )


def delete(store: Store, groups: Sequence[Mapping[str, Entry]], going: Set[str]) -> None:
    for group in groups:
        some = [name for name in group if name in going]
        for _ in map_ahead(store.files.delete, some, _DELETE_THREADS, 4 * _DELETE_THREADS):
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
    if locking:
        with store.files.lock(holder_label(command), 0, lambda holder: None):
            yield
    else:
        yield


def own_files(store: Store) -> list[Mapping[str, Entry]]:
    listings = {folder: store.files.list(folder) for folder in {f for f, _ in _OWN_FILES.values()}}
    return [
        {
            n: entry
            for n, entry in listings[folder].items()
            if re.fullmatch(f"{folder}/{pattern}", n)
        }
        for folder, pattern in _OWN_FILES.values()
    ]


def _staying(store: Store, listed: list[Listed], keep: int, young: set[str]) -> set[str]:
    current = releases.readable_current(store)
    if current is None and (listed or store.read(releases.CURRENT) is not None):
        raise StoreError(
            f"The current release of {store.location} cannot be read, so what it needs is not "
            'known. "mm-assets audit" names the damage, and "mm-assets build" repairs it.'
        )
    full = [one for one in listed if not one.partial]
    recent = [one for one in listed if not young.isdisjoint(_records(one))]
    staying = {one.id for one in [*listed[:keep], *full[:keep], *recent]}
    return staying | {current[0].id} if current else staying


def _records(listed: Listed) -> list[str]:
    return [releases.release_name(listed.id), releases.provenance_name(listed.id)]


def names_of(store: Store, listed: Listed) -> set[str]:
    """Every file of a release but its ledger, which is never deleted."""
    keys = receipt_keys(listed.provenance) if listed.provenance else []
    files = listed.release.files() if listed.release else []
    for pair in () if listed.release else keys:
        with suppress(Damaged):
            files += store.receipt(*pair).outputs.values()
    return {*_records(listed), *(receipt_name(*pair) for pair in keys), *(f.name for f in files)}
