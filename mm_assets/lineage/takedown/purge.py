"""Removes every byte that was made from excluded content.

The successor is published first and files go last, so a kill leaves a whole release. A second
run finds what is left in the same way as the first.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from mm_assets.conversation import Conversation
from mm_assets.errors import StoreError
from mm_assets.lineage.inventory import Inventory, alone
from mm_assets.lineage.takedown.blanking import blank_purged, erase_purged
from mm_assets.lineage.takedown.remains import Remains
from mm_assets.lineage.takedown.rewriting import rewrite
from mm_assets.lineage.takedown.scratch import clear_scratch
from mm_assets.pipeline.choosing.signs import signs_in_source, text_of
from mm_assets.store import releases
from mm_assets.store.contents import Contents
from mm_assets.store.excluded import read_exclusions, rows_of
from mm_assets.store.exclusions import Content, Exclusions
from mm_assets.store.files.readers import is_held
from mm_assets.store.formats.tables import stream_rows
from mm_assets.store.pins import read_pins
from mm_assets.store.purged import pathless_id
from mm_assets.store.records import Damaged, WhoAndWhen
from mm_assets.store.store import Store
from mm_assets.store.upgrade.row_ids import as_former, fields_ids_of, is_format_1
from mm_assets.store.withdrawals import Withdrawal, write_withdrawal

_OUT_OF_REACH = [
    "the source, backups and copies of the store, and reports written elsewhere",
    "models that were trained on it, and what a shared Dagster instance holds",
]
_OUT_OF_A_BUCKETS_REACH = [
    "the bucket's old versions of objects",
    "other machines' downloaded copies, reports and Dagster history, or any reader",
]


@dataclass(frozen=True)
class Purge:
    applied: bool
    exclusions: int
    withdrawn: list[str]
    successor: str | None
    """The current release afterwards. None in a dry run that would replace it."""
    obstacles: list[str]
    """The pins and readers that only `force` breaks."""
    files: list[str]
    bytes_removed: int
    out_of_reach: list[str]


def purge(location: str, *, apply: bool = False, force: bool = False) -> Purge:
    """A dry run, unless `apply`. It needs neither the source nor the model."""
    store = Store.existing(location)
    with alone(store, "purge", apply):
        exclusions = read_exclusions(store)
        # There is none after a purge that left no sample to publish.
        current = None if store.read(releases.CURRENT) is None else releases.find_id(store, None)
        if not exclusions.active:
            return Purge(apply, 0, [], current, [], [], 0, [])
        remains = Remains(store, exclusions)
        if exclusions.add_purge(_signs(exclusions, remains)):
            remains = Remains(store, exclusions)
        withdrawn, replaced = [one.id for one in remains.releases], None
        if current and current in withdrawn:
            contents, current = Contents(store, current), None
            if _keeps_a_sample(contents, remains):
                _require_rewritable(replaced := contents, exclusions)
        obstacles = _obstacles(store, withdrawn)
        if apply and obstacles and not force:
            way_out = "Nothing was purged. End those, or pass --force to break them."
            raise StoreError("\n".join([*obstacles, way_out]))
        if apply:
            exclusions.save()
            store.purged = exclusions.purged()
            current = rewrite(remains, exclusions, replaced) or current
            if current is None:
                store.files.delete(releases.CURRENT)
            blank_purged(store, exclusions, Inventory(store).receipts.values())
            erase_purged(store, exclusions)
            remains = Remains(store, exclusions)
            _remove(remains, exclusions, current)
    return Purge(
        applied=apply,
        exclusions=len(exclusions.active),
        withdrawn=withdrawn,
        successor=current,
        obstacles=obstacles,
        files=remains.names,
        bytes_removed=sum(remains.inventory.files[name].size for name in remains.files),
        out_of_reach=_OUT_OF_REACH + _OUT_OF_A_BUCKETS_REACH * bool(store.copy),
    )


def _signs(exclusions: Exclusions, remains: Remains) -> Iterator[Content]:
    """Every exclusion, and what the store and any source in reach tell of its rows."""
    store, in_source = remains.inventory.store, list[Content]()
    for one in remains.releases:
        partitions = one.release.partitions if one.release else []
        rows = {p.key: gone for p in partitions if (gone := remains.of(p.files))}
        for learned in signs_in_source(store, one.id, exclusions, rows).values():
            in_source += learned
    yield from (*exclusions.active.values(), *in_source)
    # A row that shows an erased file goes too, even if this `decode` gives it other pixels.
    yield from (one.knowing([at]) for at, one in remains.erasable.items() if at != one.digest)
    read = {(one.digest, sign) for one in in_source for sign in one.signs}
    for file in remains.inventory.tables("rows"):
        gone = dict(remains.rows.get(file, {}))
        columns = ["row", "fields_id", "conversation", "media"]
        for row in stream_rows(store, file, columns) if gone else ():
            if row["row"] in gone and row["media"] and not is_format_1(row):
                text = text_of(Conversation.from_json(json.loads(row["conversation"]), ()))
                # An older release may have the row's text and file name without its picture.
                signs = as_former(fields_ids_of(row)[1:])
                if (digest := gone[row["row"]], text) not in read:
                    signs += [text, pathless_id(text)]
                yield exclusions.active[digest].knowing(signs)


def _keeps_a_sample(contents: Contents, remains: Remains) -> bool:
    return any(
        set(listed["row"].to_pylist()).difference(remains.of(partition.files))
        for partition, listed in contents.listed(["row"])
    )


def _obstacles(store: Store, ids: list[str]) -> list[str]:
    pins = [f"Release {i} is pinned as {name}." for name, i in read_pins(store).items() if i in ids]
    return pins + [f"Release {i} is open in a running process." for i in ids if is_held(store, i)]


def _require_rewritable(contents: Contents, exclusions: Exclusions) -> None:
    store, release = contents.store, contents.release
    way_out = 'Run "mm-assets build", and then purge.'
    if release.format == 1:
        raise StoreError(f"Release {release.id} is in format 1, which is never written. {way_out}")
    for partition in release.partitions:
        for name, file in partition.files.items():
            if (name == "tokens" or file.name.endswith(".parquet")) and not store.files.holds(file):
                raise Damaged(file.name, "is missing or damaged")
        purged = rows_of(store, partition.files, "purged")
        if any(row["detail"] not in exclusions.active for row in purged):
            raise StoreError(
                f"Release {release.id} lacks rows that are no longer excluded. {way_out}"
            )


def _remove(remains: Remains, exclusions: Exclusions, current: str | None) -> None:
    store = remains.inventory.store
    for one in remains.releases:
        assert one.id != current
        partitions = one.release.partitions if one.release else []
        digests = list(dict.fromkeys(d for p in partitions for d in remains.of(p.files).values()))
        reasons = list(dict.fromkeys(exclusions.active[digest].reason for digest in digests))
        gone = Withdrawal(
            **dict(WhoAndWhen.now()),
            release=one.id,
            exclusions=digests,
            reasons=reasons or ["it was damaged, so that could not be ruled out"],
            successor=current,
        )
        write_withdrawal(store, gone)
    remains.sweep.remove(remains.files)
    clear_scratch(store, exclusions.purged())
    if store.copy:  # Nothing tells which store a copy is of, if that store has deleted the file.
        held = {PurePosixPath(name).name[:64] for name in Inventory(store).files}
        for sha256 in {path.stem for path in store.copy.folder.glob("*copy")} - held:
            store.copy.forget(sha256)
