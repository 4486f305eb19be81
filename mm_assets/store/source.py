"""The store's own copy of rows that were given to `build` from memory.

A shard lies under the digest of its rows, in a file named by the digest of its bytes. A purge
blanks rows and keeps their digests, so it changes the second and leaves every receipt valid. A
list gives shards their names and their order, and the setting `source` names a list.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from mm_assets.io.digests import digest_file, digest_json
from mm_assets.io.folder import Entry
from mm_assets.store.records import FileRef, StoreRecord, seal
from mm_assets.store.store import Store

SCHEME = "store://"
SOURCE = "source"
SHARDS = f"{SOURCE}/shards"
LISTS = f"{SOURCE}/lists"
SHARD_NAME = re.compile(rf"{SHARDS}/(?P<rows>[0-9a-f]{{64}})/(?P<bytes>[0-9a-f]{{64}})\.parquet")
LIST_NAME = re.compile(rf"{LISTS}/[0-9a-f]{{16}}\.json")


class ShardList(StoreRecord):
    shards: list[tuple[str, str]]
    """Each one's name, and the digest of its rows."""
    folder: str
    """The caller's working folder, from which the rows' paths count."""


def is_stored(location: str | None) -> bool:
    return (location or "").startswith(SCHEME)


def list_name(location: str) -> str:
    return f"{LISTS}/{location.removeprefix(SCHEME)}.json"


def read_list(store: Store, location: str) -> ShardList:
    return store.read_record(ShardList, list_name(location))


def keep_list(store: Store, shards: ShardList) -> str:
    """Returns the value of the setting `source` that names it."""
    location = SCHEME + digest_json(shards.model_dump())[:16]
    if store.read(list_name(location)) != (data := seal(shards)):
        store.files.write(list_name(location), data)
    return location


def shard_files(listing: Mapping[str, Entry]) -> dict[str, list[FileRef]]:
    """By the digest of their rows, oldest first. Only a kill leaves a shard with two files."""
    found: dict[str, list[FileRef]] = {}
    for name, entry in sorted(listing.items(), key=lambda one: one[1].modified):
        if parts := SHARD_NAME.fullmatch(name):
            file = FileRef(name=name, sha256=parts["bytes"], size=entry.size)
            found.setdefault(parts["rows"], []).append(file)
    return found


def files_of_lists(
    store: Store, sources: Iterable[str | None], listing: Mapping[str, Entry]
) -> set[str]:
    """The lists among these values of `source`, and their shards. Raises `Damaged`."""
    files, stored = shard_files(listing), {one for one in sources if one and is_stored(one)}
    shards = (rows for one in stored for _, rows in read_list(store, one).shards)
    return {
        *map(list_name, stored),
        *(file.name for rows in shards for file in files.get(rows, ())),
    }


def keep_shard(store: Store, rows: str, temporary: Path, replaced: Iterable[FileRef]) -> None:
    """Moves a finished file in, which also mends a damaged copy, and deletes the `replaced`."""
    sha256 = digest_file(temporary)
    name = f"{SHARDS}/{rows}/{sha256}.parquet"
    if not store.files.holds(FileRef(name=name, sha256=sha256, size=temporary.stat().st_size)):
        store.files.adopt(name, temporary, sha256)
    for old in replaced:
        if old.name != name:
            store.files.delete(old.name)
