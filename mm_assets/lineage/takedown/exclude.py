"""Adds to the ledger of exclusions. It takes no lock: builds and readers look at the ledger."""

import re
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.errors import SettingsError, StoreError
from mm_assets.lineage.inventory import Inventory
from mm_assets.lineage.takedown.sightings import DIGEST, PictureSearch, Sighting
from mm_assets.sources.excluded import listed_excluded
from mm_assets.store import releases
from mm_assets.store.contents import Contents
from mm_assets.store.excluded import ID_COLUMNS, read_exclusions
from mm_assets.store.exclusions import Content, Exclusion, Exclusions
from mm_assets.store.formats.tables import read_table
from mm_assets.store.records import Damaged, FileRef
from mm_assets.store.store import Store
from mm_assets.store.upgrade.row_ids import fields_ids_of

_SAMPLE = re.compile(r"[0-9a-f]{1,24}|[0-9a-f]{64}")


@dataclass(frozen=True)
class Excluded:
    changed: list[Exclusion]
    """Those that were added, or undone."""
    unchanged: int
    in_current: int
    """Samples of the current release that the exclusions now cover."""
    refused: list[str]
    """The releases that list excluded samples, and so do not open."""
    near_copies: list[Sighting]
    """Of these pictures and clips, in rows that no exclusion covers."""
    unsearched: list[str]
    """The shards in which near-copies could not be looked for."""


def exclude(
    location: str,
    images: Sequence[str],
    samples: Sequence[str],
    reason: str,
    *,
    videos: Sequence[str] = (),
    undo: bool = False,
) -> Excluded:
    """Records all or nothing."""
    inventory = Inventory(store := Store.existing(location))
    exclusions, search = read_exclusions(store), PictureSearch(inventory, images, videos)
    ids = [typed.strip().lower() for typed in samples]
    if wrong := [id_ for id_ in ids if not _SAMPLE.fullmatch(id_)]:
        raise SettingsError(f"{wrong[0]!r} is neither a sample's id, its start, nor a content_id.")
    # A bare digest in a list may be a picture's or a sample's.
    bare = [sha256 for sha256, pixels in search.pixels.items() if not pixels]
    found = _find_samples(inventory, {*ids, *bare}, exclusions)
    if absent := [id_ for id_ in ids if id_ not in found]:
        raise StoreError(f"{store.location} has no sample {absent[0]}. Check the id.")
    search.pixels = {one: pixels for one, pixels in search.pixels.items() if one not in found}
    pictures = (
        Content(kind=search.kinds[d], digest=d, also=also) for d, also in search.pixels.items()
    )
    contents = list({one.digest: one for one in (*pictures, *found.values())}.values())
    changed = _undo(exclusions, contents, reason) if undo else _add(exclusions, contents, reason)
    exclusions.save()
    listed, current = dict[str, int](), releases.readable_current(store)
    for one in inventory.releases:  # All of them, so that no reader has to search one's rows.
        with suppress(Damaged):
            listed[one.id] = listed_excluded(Contents(store, one.id), exclusions)
    seen = search.sightings(exclusions) if search.pixels and not undo else []
    return Excluded(
        changed=changed,
        unchanged=len(contents) - len(changed),
        in_current=listed.get(current[0].id, 0) if current else 0,
        refused=[release for release, count in listed.items() if count],
        near_copies=[one for one in seen if one.match == "near-copy"],
        unsearched=sorted(search.unsearched),
    )


def _add(exclusions: Exclusions, contents: list[Content], reason: str) -> list[Exclusion]:
    active = exclusions.active
    # A file tells the pixels that its digest alone did not.
    new = [c for c in contents if c.digest not in active or (c.also and not active[c.digest].also)]
    exclusions.add("exclude", new, reason)
    return [active[content.digest] for content in new]


def _undo(exclusions: Exclusions, contents: list[Content], reason: str) -> list[Exclusion]:
    known, ended = exclusions.by_digest(), dict[str, Exclusion]()
    for one in contents:
        if not (active := known.get(one.digest) or known.get(one.also or "")):
            raise SettingsError(
                f'The {one.kind} {one.digest[:16]} is not excluded. "mm-assets exclude --list" '
                "shows what is."
            )
        ended[active.digest] = active
    exclusions.add("undo", [one.knowing() for one in ended.values()], reason)
    return list(ended.values())


def read_list(file: Path) -> tuple[list[str], list[str]]:
    """The media and the samples in a file with one on each line. Paths count from its folder."""
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"{file} cannot be read as UTF-8 text: {error}.") from None
    images, samples = [], []
    for line in filter(None, map(str.strip, lines)):
        if DIGEST.fullmatch(line.lower()):
            images.append(line)
        elif re.fullmatch(r"[0-9a-f]{24}", line.lower()):
            samples.append(line)
        elif not line.startswith("#"):
            images.append(str(file.parent / line))
    return images, samples


def _find_samples(inventory: Inventory, ids: Set[str], known: Exclusions) -> dict[str, Content]:
    """An id is a place, so it means the row of the current release, or else of the newest."""
    store, current = inventory.store, None
    active = known.active.items()
    found: dict[str, Content] = {d: one for d, one in active if d in ids and one.kind == "sample"}
    # A `content_id` means the same in every table, so a damaged one can be passed over.
    harmless = [Damaged] if all(map(DIGEST.fullmatch, ids)) else []
    with suppress(*harmless):
        current = releases.current_id(store)
    listed = sorted(inventory.releases, key=lambda one: one.id != current)
    searches = [partial(_in_release, Contents(store, r.id), known) for r in listed if r.release]
    searches += [partial(_in_rows, store, file) for file in inventory.tables("rows")]
    for search in searches:
        with suppress(*harmless):
            for id_, content in search(wanted) if (wanted := ids - found.keys()) else ():
                if found.setdefault(id_, content).digest != content.digest:
                    raise StoreError(f"Several samples' ids start with {id_!r}. Give more of it.")
    return found


def _in_release(
    contents: Contents, exclusions: Exclusions, ids: Set[str]
) -> Iterator[tuple[str, Content]]:
    store, tables = contents.store, contents.release.description.tables
    for partition in contents.release.partitions:
        files, in_rows = partition.files, "content_id" in tables["rows"]
        samples = None if in_rows else contents.samples(partition, ["row", "content_id"])
        yield from _in_rows(store, files["rows"], ids, samples)
        for name in files.keys() & {"purged", "row_rejects"}:
            for id_, row in _matches(read_table(store, files[name]), ids):
                if name == "row_rejects":
                    raise StoreError(
                        f"{row['sample_id']} was rejected as {row['reason']}, so the store holds "
                        "none of it. Exclude its pictures with --image, or its clips with --video."
                    )
                if active := exclusions.active.get(row["detail"]):
                    yield id_, active


def _in_rows(
    store: Store, file: FileRef, ids: Set[str], samples: pa.Table | None = None
) -> Iterator[tuple[str, Content]]:
    """`samples` has the `content_id` that a table in format 1 lacks."""
    table = read_table(store, file, ["sample_id", *ID_COLUMNS])
    if samples is not None:
        places = pc.index_in(table["row"], samples["row"])
        table = table.append_column("content_id", samples["content_id"].take(places))
    for id_, row in _matches(table, ids):
        also, *former = fields_ids_of(row)
        own: dict[str, Any] = {"digest": row.get("content_id") or also}
        own |= {"pixels_id": row.get("pixels_id"), "former": tuple(former)}
        yield id_, Content(kind="sample", also=also, **own)


def _matches(table: pa.Table, ids: Set[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The rows that have one of these as their `content_id`, or as the start of their id."""
    for length in set(map(len, ids)):
        if (column := "content_id" if length == 64 else "sample_id") in table.column_names:
            starts = pc.utf8_slice_codeunits(table[column], 0, length)
            for row in table.filter(pc.is_in(starts, pa.array(list(ids)))).to_pylist():
                yield row[column][:length], row
