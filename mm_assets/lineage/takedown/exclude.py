"""Adds to the record of exclusions. It takes no lock: builds and readers look at the record."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow.compute as pc

from mm_assets.errors import RowRejected, SettingsError, StoreError
from mm_assets.lineage.catalog import newest_first
from mm_assets.lineage.takedown.remains import rows_files
from mm_assets.lineage.takedown.sightings import DIGEST, Sighting, near_copies, read_picture
from mm_assets.pipeline.matching.stored import pictures_in
from mm_assets.store import releases
from mm_assets.store.contents import Contents
from mm_assets.store.excluded import ID_COLUMNS, fields_ids_of, listed_excluded
from mm_assets.store.exclusions import Content, Exclusion, Exclusions
from mm_assets.store.formats.tables import read_table
from mm_assets.store.records import Damaged, FileRef
from mm_assets.store.rollbacks import read_hold
from mm_assets.store.store import Store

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
    store = Store.existing(location)
    exclusions = Exclusions(store)
    known = exclusions.by_digest()
    pictures = list(_pictures(store, images))
    # A bare digest in a list may be either.
    ids = _content_ids(store, [one.digest for one in pictures if not one.also])
    contents = [one for one in pictures if one.digest not in ids]
    contents += [_sample(store, exclusions, one) for one in (*samples, *ids)]
    contents = list({content.digest: content for content in contents}.values())
    if undo:
        found = [(one, known.get(one.digest) or known.get(one.also or "")) for one in contents]
        if absent := [content for content, active in found if active is None]:
            raise SettingsError(
                f'The {absent[0].kind} {absent[0].digest[:16]} is not excluded. "mm-assets exclude '
                '--list" shows what is.'
            )
        changed = list(dict.fromkeys(active for _, active in found if active))
        exclusions.record("undo", [one.content() for one in changed], reason)
    else:
        new = [
            content
            for content in contents
            if not (active := exclusions.active.get(content.digest))
            # A file tells the pixels that its digest alone did not.
            or (content.also and not active.also)
        ]
        if new:
            exclusions.record("exclude", new, reason)
        changed = [exclusions.active[content.digest] for content in new]
    listed, current = _listed(store, exclusions), releases.readable_current(store)
    named = [] if undo else [name for name in images if name.strip().lower() not in ids]
    copies, unsearched = near_copies(store, named, exclusions) if named else ([], [])
    return Excluded(
        changed=changed,
        unchanged=len(contents) - len(changed),
        in_current=listed.get(current[0].id, 0) if current else 0,
        held=read_hold(store) is not None,
        refused=[release for release, count in listed.items() if count],
        near_copies=copies,
        unsearched=unsearched,
    )


def _listed(store: Store, exclusions: Exclusions) -> dict[str, int]:
    """Of every release, so that no reader has to search one's rows."""
    found = {}
    for one in newest_first(store):
        with suppress(Damaged):
            found[one.id] = listed_excluded(Contents(store, one.id), exclusions)
    return found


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


def _pictures(store: Store, named: Sequence[str]) -> Iterator[Content]:
    from mm_assets.sources.pictures.decoding import decode_image
    from mm_assets.sources.pictures.sketches import pixels_digest

    current, pixels = releases.readable_current(store), dict[str, str | None]()
    decode = current[1].settings["decode"] if current else "visual"
    for name in named:
        digest, data = read_picture(name)
        try:
            pixels[digest] = pixels_digest(decode_image(data, decode)) if data is not None else None
        except RowRejected as rejected:
            raise SettingsError(
                f"{name} is no picture that can be read: {rejected.detail}."
            ) from None
    unknown = [digest for digest, known in pixels.items() if known is None]
    for file in filter(store.files.holds, rows_files(store)) if unknown else ():
        for one in pictures_in(store, file).filter(pc.field("sha256").isin(unknown)).to_pylist():
            pixels[one["sha256"]] = one["pixels"]
    yield from (Content(kind="image", digest=digest, also=also) for digest, also in pixels.items())


def _content_ids(store: Store, digests: Sequence[str]) -> list[str]:
    files = filter(store.files.holds, rows_files(store)) if digests else ()
    tables = (read_table(store, file, ["content_id"]) for file in files)
    own = (t.filter(pc.field("content_id").isin(digests))[0] for t in tables if t.num_columns)
    return sorted({one for some in own for one in some.to_pylist()})


def _sample(store: Store, exclusions: Exclusions, typed: str) -> Content:
    """An id is a place, so it means the row of the current release, or else of the newest."""
    start = typed.strip().lower()
    if active := exclusions.active.get(start):
        return active.content()
    if not (_SAMPLE.fullmatch(start) or DIGEST.fullmatch(start)):
        raise SettingsError(f"{typed!r} is neither a sample's id, its start, nor a content_id.")
    column = "content_id" if DIGEST.fullmatch(start) else "sample_id"
    current = releases.current_id(store)
    listed = sorted(
        (one for one in newest_first(store) if one.release), key=lambda r: r.id != current
    )
    for contents in (Contents(store, one.id) for one in listed):
        found = set(_in_release(contents, exclusions, column, start))
        if len({one.digest for one in found}) > 1:
            raise StoreError(f"{len(found):,} samples' ids start with {start!r}. Give more of it.")
        if found:
            return found.pop()
    for file in rows_files(store):
        for content in _in_rows(store, file, column, start, {}):
            return content
    raise StoreError(f"{store.location} has no sample {typed}. Check the id.")


def _in_release(
    contents: Contents, exclusions: Exclusions, column: str, start: str
) -> Iterator[Content]:
    store = contents.store
    for partition in contents.release.partitions:
        ids: dict[int, str] = {}
        if contents.release.format == 1:
            ids = dict(
                zip(
                    *contents.samples(partition, ["row", "content_id"]).to_pydict().values(),
                    strict=True,
                )
            )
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
                    yield active.content()


def _in_rows(
    store: Store, file: FileRef, column: str, start: str, content_ids: dict[int, str]
) -> Iterator[Content]:
    """`content_ids` are for format 1, whose rows have none."""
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
