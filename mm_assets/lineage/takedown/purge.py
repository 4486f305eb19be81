"""Removes every byte that was made from excluded content.

The successor is published first and files go last, so a kill leaves a whole release. A second
run finds what is left in the same way as the first.
"""

import json
import os
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np

from mm_assets.conversation import Conversation
from mm_assets.errors import MMAssetsError, StoreError
from mm_assets.lineage.catalog import Listed
from mm_assets.lineage.gc import alone, delete
from mm_assets.lineage.takedown.remains import (
    PACK_FOLDERS,
    Remains,
    find_remains,
    rows_files,
    salvage_folder,
)
from mm_assets.lineage.takedown.rewriting import republish
from mm_assets.lineage.takedown.scratch import clear_scratch
from mm_assets.pipeline.choosing.signs import learned, text_of
from mm_assets.pipeline.recorded import RecordedInputs, recorded_partitions
from mm_assets.store import releases
from mm_assets.store.contents import Contents
from mm_assets.store.excluded import fields_ids_of, listed_excluded
from mm_assets.store.exclusions import FORMER, Content, Exclusions
from mm_assets.store.files.readers import is_held
from mm_assets.store.formats.packs import PackKind, open_pack, write_pack
from mm_assets.store.formats.tables import stream_rows
from mm_assets.store.pins import read_pins
from mm_assets.store.purged import pathless_id
from mm_assets.store.records import FORMAT, Damaged, WhoAndWhen
from mm_assets.store.store import Store
from mm_assets.store.withdrawals import Withdrawal, write_withdrawal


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
        exclusions = Exclusions(store)
        current = _current(store)
        if not exclusions.active:
            return Purge(apply, 0, [], current, [], [], 0, [])
        remains = find_remains(store, exclusions)
        news = exclusions.news(_signs(store, exclusions, remains))
        if any(one.signs or one.names for one in news):
            (after := Exclusions(store)).assume_purged(news)
            remains = find_remains(store, after)
        withdrawn, obstacles = [one.id for one in remains.releases], _obstacles(store, remains)
        if current and current in withdrawn:
            contents = Contents(store, current)
            if listed_excluded(contents, exclusions) == contents.provenance.summary["rows"]:
                current = None
            else:
                _require_rewritable(contents, remains)
        if apply and obstacles and not force:
            way_out = "Nothing was purged. End those, or pass --force to break them."
            raise StoreError("\n".join([*obstacles, way_out]))
        if apply:
            if news:
                exclusions.record("purge", news, "")
            if current in withdrawn:
                store.mark()
                current = republish(contents, remains, f"purge-{uuid.uuid4()}")
                remains = find_remains(store, exclusions)
            if current is None:
                store.files.delete(releases.CURRENT)
            _remove(store, remains, exclusions, current)
    sizes = {name: entry.size for group in remains.groups for name, entry in group.items()}
    return Purge(
        applied=apply,
        exclusions=len(exclusions.active),
        withdrawn=withdrawn,
        successor=None if current in withdrawn else current,
        obstacles=obstacles,
        files=[*sorted(remains.files), *remains.scratch],
        bytes_removed=sum(map(sizes.__getitem__, remains.files)),
        out_of_reach=_out_of_reach(store),
    )


def _current(store: Store) -> str | None:
    """None also after a purge that left no sample to publish."""
    return releases.find_id(store, None) if store.read(releases.CURRENT) is not None else None


def _signs(store: Store, exclusions: Exclusions, remains: Remains) -> Iterator[Content]:
    """Every exclusion, and what the store and any source in reach tell of its rows."""
    yield from (one.content() for one in exclusions.active.values())
    yield from (in_source := list(_source_signs(store, exclusions, remains)))
    read = {(one.digest, sign) for one in in_source for sign in one.signs}
    for file in (file for file in rows_files(store) if remains.rows[file.sha256]):
        gone = remains.rows[file.sha256] or {}
        for row in stream_rows(store, file, ["row", "fields_id", "conversation", "media"]):
            if row["row"] in gone and row["media"] and "conversation" in row:
                text = text_of(Conversation.from_json(json.loads(row["conversation"]), ()))
                # An older release may have the row's text and file name without its picture.
                signs = [FORMER + former for former in fields_ids_of(row)[1:]]
                if (digest := gone[row["row"]], text) not in read:
                    signs += [text, pathless_id(text)]
                yield exclusions.active[digest].content(signs)


def _source_signs(store: Store, exclusions: Exclusions, remains: Remains) -> Iterator[Content]:
    read = set()
    for one in remains.releases:
        with suppress(MMAssetsError):
            inputs = RecordedInputs(contents := Contents(store, one.id))
            for partition in recorded_partitions(contents):
                key, rows = partition.facts.sha256, remains.of(dict(partition.files()))
                with suppress(MMAssetsError):
                    if rows and (place := (key, *rows)) not in read:
                        yield from learned(inputs, partition, rows, exclusions)
                        read.add(place)


def _obstacles(store: Store, remains: Remains) -> list[str]:
    ids = [one.id for one in remains.releases]
    pins = [
        f"Release {id_} is pinned as {name}."
        for name, id_ in read_pins(store).items()
        if id_ in ids
    ]
    return pins + [
        f"Release {id_} is open in a running process." for id_ in ids if is_held(store, id_)
    ]


def _require_rewritable(contents: Contents, remains: Remains) -> None:
    release = contents.release
    if release.format < FORMAT:
        raise StoreError(
            f"Release {release.id} is in format {release.format}, which is never written again. "
            'Run "mm-assets build", which encodes nothing for that, and then purge.'
        )
    for file in release.files():
        if remains.rows.get(file.sha256, {}) is None:
            raise Damaged(file.name, "cannot be read")


def _remove(store: Store, remains: Remains, exclusions: Exclusions, current: str | None) -> None:
    for one in remains.releases:
        assert one.id != current
        digests = _digests(one, remains)
        reasons = list(dict.fromkeys(exclusions.active[digest].reason for digest in digests))
        gone = Withdrawal(
            **dict(WhoAndWhen.now()),
            release=one.id,
            exclusions=digests,
            reasons=reasons or ["it was damaged, so that could not be ruled out"],
            successor=current,
        )
        write_withdrawal(store, gone)
    _salvage(store, remains, salvage_folder(exclusions))
    for name in remains.files if store.copy else ():
        store.copy.forget(PurePosixPath(name).stem)  # type: ignore[union-attr]
    delete(store, remains.groups, remains.files)
    clear_scratch(store, exclusions.purged())


def _digests(listed: Listed, remains: Remains) -> list[str]:
    partitions = listed.release.partitions if listed.release else []
    digests = (d for p in partitions for d in remains.of(p.files).values())
    return list(dict.fromkeys(digests))


def _salvage(store: Store, remains: Remains, folder: str) -> None:
    """Keeps the other features of the packs that go, where no pack that stays has them."""
    names = [name for group in remains.groups for name in group if name.startswith(PACK_FOLDERS)]
    kept: dict[PackKind, np.ndarray] = defaultdict(lambda: np.zeros(len(remains.allowed), np.bool_))
    for name in sorted(names, key=remains.files.__contains__):
        if (pack := open_pack(store, name)) is None:
            continue
        places = pack.places_among(remains.allowed)
        indexes = np.flatnonzero((places >= 0) & pack.filled())
        indexes = indexes[~kept[pack.kind][places[indexes]]]
        if name in remains.files and len(indexes):
            entries = ((pack.keys[i].tobytes(), data) for i in indexes if (data := pack.read(i)))
            with store.temporary() as temporary:
                write_pack(temporary, pack.kind, entries)
                store.files.adopt(f"{folder}/{uuid.uuid4().hex}.safetensors", temporary)
        kept[pack.kind][places[indexes]] = True


def _out_of_reach(store: Store) -> list[str]:
    places = [
        "the source, backups and copies of the store, reports written elsewhere, and models that "
        "were trained on it",
        f"what a shared Dagster instance holds{_home()}",
    ]
    if store.copy:
        places += [
            "the bucket's old versions of objects",
            "other machines' downloaded copies, reports and Dagster history, or any reader",
        ]
    return places


def _home() -> str:
    return f", such as {home}" if (home := os.environ.get("DAGSTER_HOME")) else ""
