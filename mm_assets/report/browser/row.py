"""One row at its own address, and its thumbnail."""

import io
import shlex
import threading
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow.compute as pc
from PIL import Image
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from mm_assets.errors import MMAssetsError, RowRejected
from mm_assets.pipeline.rejects import WAYS_OUT
from mm_assets.report.browser.links import Links
from mm_assets.report.browser.shelf import Shelf
from mm_assets.report.clips import small_frames
from mm_assets.report.entries import Entry, read_entries
from mm_assets.report.gallery import make_gallery
from mm_assets.report.listing import Listing
from mm_assets.report.pairs import overlap_pairs
from mm_assets.report.rendering import render
from mm_assets.report.searching import Found
from mm_assets.report.subject import Subject
from mm_assets.report.texts import spelled
from mm_assets.sources.pictures.decoding import decode_image
from mm_assets.store.formats.tables import read_table
from mm_assets.threads import core_count

_COPIES_SHOWN, _THUMBNAIL = 20, (160, 160)
_READING = threading.Semaphore(min(core_count(), 4))
"""A page asks for all its thumbnails at once, and each may take a Parquet row group's memory."""


def whole(shelf: Shelf, request: Request) -> Response:
    subject, search = shelf.open(request.path_params["release"])
    listing, links = search.listing, Links.of(request, subject)
    entry, found = _entry(listing, request), search.find(links.choice())
    reason, sought = entry.facts.get("reason"), links.search.get("text")
    page = render(
        "row.html",
        **_as_sample(listing, entry, sought),
        subject=subject,
        links=links,
        tab=entry.kind,
        counts=search.counts(found),
        sought=sought,
        entry=entry,
        source=subject.inputs.settings.of(entry.partition.shard.dataset).source,
        file_sha256=_file_digest(subject, entry),
        way_out=WAYS_OUT.get(reason or ""),
        pairs=overlap_pairs(listing, [entry] * (reason == "eval_overlap")),
        neighbours=_neighbours(listing, found, entry),
        exclude=f"mm-assets exclude --store {shlex.quote(subject.store.location)}",
    )
    return HTMLResponse(page)


def thumbnail(shelf: Shelf, request: Request) -> Response:
    subject, search = shelf.open(request.path_params["release"])
    with _READING:
        picture = _first_picture(subject, _entry(search.listing, request))
    if picture is None:
        return Response(status_code=204)
    picture.thumbnail(_THUMBNAIL)
    picture.info.clear()
    picture.save(buffer := io.BytesIO(), "jpeg", quality=85)
    return Response(buffer.getvalue(), media_type="image/jpeg")


def _entry(listing: Listing, request: Request) -> Entry:
    """The start of an id will do."""
    start = request.path_params["id"].strip().lower()
    found = [
        (kind, number)
        for kind, table in listing.tables.items()
        for number in pc.starts_with(table["sample_id"], start).to_numpy().nonzero()[0][:2]
    ]
    if len(found) != 1:
        several = f"Several ids start with {start!r}. Give more of it."
        raise HTTPException(404, several if found else f"No row here has the id {start}.")
    ((kind, number),) = found
    if listing.excluded[listing.positions[kind][number]]:
        raise HTTPException(410, 'This row is excluded. "mm-assets exclude --list" says why.')
    return read_entries(listing, kind, [number])[0]


def _as_sample(listing: Listing, entry: Entry, sought: str | None) -> dict[str, Any]:
    """A left-out row has been tokenized too."""
    if entry.kind == "rejects" or entry.absence:
        return {"gallery": None, "record": None}
    subject = listing.subject
    columns = ["row", "sequence_length", "supervised_tokens", "visual_positions"]
    table = read_table(subject.store, entry.partition.file("samples"), columns)
    index = pc.index(table["row"], entry.row).as_py()
    facts = {**table.slice(index, 1).to_pylist()[0], "index": index}
    record = subject.tokens(entry.partition).record(index)
    copies = listing.copies(entry.partition, entry.row)
    is_other = copies != (entry.number if entry.kind == "samples" else -1)
    return {
        "gallery": make_gallery(
            subject, [replace(entry, facts={**entry.facts, **facts})], sought, True
        ),
        "record": record,
        "metadata": [(name, spelled(value)) for name, value in record["metadata"].items()],
        "copies": read_entries(listing, "samples", copies[is_other][:_COPIES_SHOWN]),
        "copy_count": int(is_other.sum()),
        "is_repeat": bool(len(copies) and is_other[0]),
    }


def _file_digest(subject: Subject, entry: Entry) -> str | None:
    """A partition of a shard that is cut knows only its own rows' digest."""
    facts = entry.partition.facts
    every = subject.partitions if subject.provenance else subject.inputs.partitions
    if not any(one.number and one.shard.path == facts.path for one in every):
        return facts.sha256
    return subject.provenance.shard_digests.get(facts.path) if subject.provenance else None


def _neighbours(listing: Listing, found: Found, entry: Entry) -> dict[str, str]:
    """The ids of the rows before and after it, among those that fit the search."""
    numbers, ids = found.numbers[entry.kind], listing.tables[entry.kind]["sample_id"]
    sides = {"prev": numbers[numbers < entry.number][-1:], "next": numbers[numbers > entry.number]}
    return {name: ids[int(some[0])].as_py() for name, some in sides.items() if len(some)}


def _first_picture(subject: Subject, entry: Entry) -> Image.Image | None:
    if not entry.media:
        return None
    media, row = entry.media[0], subject.rows(entry.partition, [entry.row]).get(entry.row)
    decode = subject.inputs.settings.decode
    with suppress(MMAssetsError, RowRejected):
        if row and (file := row.open_recorded(media["key"], media["sha256"])):
            if media.get("kind") != "video":
                return decode_image(file.read(), decode)
            read = {"decode": decode, "range": (media["start"], media["end"]), "fps": media["fps"]}
            return small_frames(file, read, [0])[0]
    return None
