"""Adds to the ledger of exclusions. It takes no lock: builds and readers look at the ledger."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow.compute as pc

from mm_assets.errors import SettingsError, StoreError
from mm_assets.lineage.inventory import Inventory
from mm_assets.lineage.takedown.sightings import DIGEST, Sighting, near_copies, read_pictures
from mm_assets.store import releases
from mm_assets.store.contents import Contents
from mm_assets.store.excluded import ID_COLUMNS, listed_excluded, read_exclusions
from mm_assets.store.exclusions import Content, Exclusion, Exclusions
from mm_assets.store.formats.tables import read_table
from mm_assets.store.records import Damaged, FileRef
from mm_assets.store.rollbacks import read_hold
from mm_assets.store.store import Store
from mm_assets.store.upgrade.row_ids import fields_ids_of

_SAMPLE = re.compile(r"[0-9a-f]{1,24}")


@dataclass(frozen=True)
class Excluded:
    changed: list[Exclusion]
    """Those that were added, or undone."""
    unchanged: int
    in_current: int
    """Samples of the current release that the exclusions now cover."""
    held: bool
    """Whether a rollback holds the automation."""
    refused: list[str]
    """The releases that list excluded samples, and so do not open."""
    near_copies: list[Sighting]
    """Of these pictures, in rows that no exclusion covers."""
    unsearched: list[str]
    """The shards in which near-copies could not be looked for."""


def exclude(
    location: str, images: Sequence[str], samples: Sequence[str], reason: str, *, undo: bool = False
) -> Excluded:
    """Records all or nothing."""
    inventory = Inventory(store := Store.existing(location))
    exclusions, pictures = read_exclusions(store), read_pictures(inventory, images)
    # A bare digest in a list may be either.
    ids = _content_ids(inventory, [one.sha256 for one in pictures if not one.pixels])
    pictures = [one for one in pictures if one.sha256 not in ids]
    contents = [Content(kind="image", digest=one.sha256, also=one.pixels) for one in pictures]
    contents += [_sample(inventory, exclusions, one) for one in (*samples, *ids)]
    contents = list({content.digest: content for content in contents}.values())
    changed = _undo(exclusions, contents, reason) if undo else _add(exclusions, contents, reason)
    exclusions.save()
    listed, current = dict[str, int](), releases.readable_current(store)
    for one in inventory.releases:  # All of them, so that no reader has to search one's rows.
        with suppress(Damaged):
            listed[one.id] = listed_excluded(Contents(store, one.id), exclusions)
    searching = pictures and not undo
    copies, unsearched = near_copies(inventory, pictures, exclusions) if searching else ([], [])
    return Excluded(
        changed=changed,
        unchanged=len(contents) - len(changed),
        in_current=listed.get(current[0].id, 0) if current else 0,
        held=read_hold(store) is not None,
        refused=[release for release, count in listed.items() if count],
        near_copies=copies,
        unsearched=unsearched,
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
    """The pictures and the samples in a file with one on each line. Paths count from its folder."""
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


def _content_ids(inventory: Inventory, digests: Sequence[str]) -> list[str]:
    store = inventory.store
    files = filter(store.files.holds, inventory.tables("rows")) if digests else ()
    tables = (read_table(store, file, ["content_id"]) for file in files)
    own = (t.filter(pc.field("content_id").isin(digests))[0] for t in tables if t.num_columns)
    return sorted({one for some in own for one in some.to_pylist()})


def _sample(inventory: Inventory, exclusions: Exclusions, typed: str) -> Content:
    """An id is a place, so it means the row of the current release, or else of the newest."""
    store, start = inventory.store, typed.strip().lower()
    if active := exclusions.active.get(start):
        return active
    if not (_SAMPLE.fullmatch(start) or DIGEST.fullmatch(start)):
        raise SettingsError(f"{typed!r} is neither a sample's id, its start, nor a content_id.")
    column = "content_id" if DIGEST.fullmatch(start) else "sample_id"
    current = releases.current_id(store)
    listed = sorted(inventory.releases, key=lambda one: one.id != current)
    for contents in (Contents(store, one.id) for one in listed if one.release):
        found = set(_in_release(contents, exclusions, column, start))
        if len({one.digest for one in found}) > 1:
            raise StoreError(f"{len(found):,} samples' ids start with {start!r}. Give more of it.")
        if found:
            return found.pop()
    for file in inventory.tables("rows"):
        for content in _in_rows(store, file, column, start, {}):
            return content
    raise StoreError(f"{store.location} has no sample {typed}. Check the id.")


def _in_release(
    contents: Contents, exclusions: Exclusions, column: str, start: str
) -> Iterator[Content]:
    store = contents.store
    for partition in contents.release.partitions:
        ids: dict[int, str] = {}
        if "content_id" not in contents.release.description.tables["rows"]:
            samples = contents.samples(partition, ["row", "content_id"]).to_pylist()
            ids = {one["row"]: one["content_id"] for one in samples}
        yield from _in_rows(store, partition.files["rows"], column, start, ids)
        for name in partition.files.keys() & {"purged", "row_rejects"}:
            table = read_table(store, partition.files[name])
            for row in table.filter(pc.starts_with(table["sample_id"], start)).to_pylist():
                if name == "row_rejects":
                    raise StoreError(
                        f"{row['sample_id']} was rejected as {row['reason']}, so the store holds "
                        "none of it. Exclude its pictures with --image."
                    )
                if active := exclusions.active.get(row["detail"]):
                    yield active


def _in_rows(
    store: Store, file: FileRef, column: str, start: str, content_ids: dict[int, str]
) -> Iterator[Content]:
    """`content_ids` are for a table that has none."""
    table = read_table(store, file, ["sample_id", *ID_COLUMNS])
    if column in table.column_names:
        table = table.filter(pc.starts_with(table[column], start))
    for row in table.to_pylist():
        also, *former = fields_ids_of(row)
        row = {"content_id": content_ids.get(row["row"]) or also, **row}
        if row[column].startswith(start):
            yield Content(
                kind="sample",
                digest=row["content_id"],
                also=also,
                pixels_id=row.get("pixels_id"),
                former=tuple(former),
            )
