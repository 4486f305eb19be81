"""Two rows that overlap, side by side. Each is shown only if it is still what was compared."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import pyarrow.compute as pc

from mm_assets.errors import MMAssetsError, RowRejected
from mm_assets.lineage.leaks import Leak
from mm_assets.pipeline.matching.evaluation import EvalSets
from mm_assets.report.clips import evenly, side_by_side, small_frames
from mm_assets.report.entries import Entry, read_entries
from mm_assets.report.listing import Listing
from mm_assets.report.marking import Span, matches, shared
from mm_assets.report.pictures import Budget
from mm_assets.report.subject import Subject
from mm_assets.sources.pictures.decoding import decode_image
from mm_assets.sources.rows import Row
from mm_assets.sources.validation import MediaCheck
from mm_assets.store.formats.tables import read_table
from mm_assets.threads import core_count, map_ahead

_SMALL, _SMALL_BYTES, _FRAMES = (256, 256), 40_000, 3
_CHANGED = (
    "Not shown: an evaluation set is out of reach, or has changed since it was compared, so this "
    'number may now be another row\'s. Run "mm-assets build".'
)


@dataclass(frozen=True)
class Side:
    role: str
    place: str
    entry: Entry | None = None
    """None for an evaluation row."""
    question: str | None = None
    url: str | None = None
    absence: str | None = None
    """Why the question or the picture is not shown."""
    shared: Sequence[Span] = ()

    def others(self, sought: str | None) -> list[tuple[str, str | None]]:
        """The text that a search found this row by."""
        texts = self.entry.glimpse(sought, 1) if self.entry else ()
        return [(name, text) for name, text in texts if matches(text or "", sought)]


class _Excluded(Exception):
    pass


def leak_pairs(listing: Listing, leaks: Sequence[Leak]) -> list[list[Side]]:
    ids = [one for leak in leaks for one in (leak.sample_id, leak.train_sample_id)]
    entries = read_entries(listing, "samples", listing.numbers_of("samples", ids))

    def pair(number: int) -> list[Side]:
        images = leaks[number].image, leaks[number].train_image
        sides = zip(entries[2 * number :], images, strict=False)
        made = [_own(listing.subject, one.facts["split"], one, image) for one, image in sides]
        return _marked(made, leaks[number].image)

    return list(map_ahead(pair, range(len(leaks)), core_count(), len(leaks)))


def overlap_pairs(listing: Listing, entries: Sequence[Entry]) -> list[list[Side]]:
    """Of rows that were left out as `eval_overlap`."""
    subject = listing.subject
    # Made anew, since a long-lived one would vouch for files that have changed since it looked.
    sets, digest = EvalSets(subject.inputs.settings, subject.store.files.memo), None
    with suppress(MMAssetsError):
        digest = sets.digest() if entries else None

    def pair(entry: Entry) -> list[Side]:
        receipt = entry.partition.receipts["eval_overlap"]
        table = read_table(subject.store, receipt.outputs["overlaps"])
        if not (table := table.filter(pc.field("row") == entry.row)):  # As in an export.
            theirs = Side("evaluation set", "", absence=entry.absence)
            return [_own(subject, "left out", entry, None), theirs]
        (found,) = table.to_pylist()
        number, shard, row = found["eval_set"], found["eval_shard"], found["eval_row"]
        role = f"evaluation set {number + 1} · {sets.location(number)}"
        theirs = Side(role, f"{shard}, row {row}", absence=_CHANGED)
        if entry.absence:
            theirs = replace(theirs, absence=entry.absence)
        elif digest == receipt.spec.inputs["eval_sets"]:
            with suppress(MMAssetsError, RowRejected):
                theirs = _evaluated(
                    subject, theirs, sets.row(number, shard, row), found["eval_image"]
                )
        return _marked([_own(subject, "left out", entry, found["image"]), theirs], found["image"])

    return list(map_ahead(pair, entries, core_count(), len(entries)))


def _marked(sides: list[Side], image: str | None) -> list[Side]:
    if image is not None:
        return sides
    spans = shared(sides[0].question or "", sides[1].question or "")
    return [replace(side, shared=own) for side, own in zip(sides, spans, strict=True)]


def _own(subject: Subject, role: str, entry: Entry, image: str | None) -> Side:
    if entry.absence:
        return Side(role, entry.place, absence=entry.absence)
    side = Side(f"{role} · {entry.sample_id}", entry.place, entry, entry.question)
    if image is None:
        return side
    recorded = next(one["sha256"] for one in entry.media if one["key"] == image)
    if row := subject.rows(entry.partition, [entry.row]).get(entry.row):
        with suppress(MMAssetsError, RowRejected, _Excluded):
            if url := _picture(subject, row, image, recorded):
                return replace(side, url=url)
    return replace(side, absence=f"{image} is out of reach in the source, or has changed.")


def _evaluated(subject: Subject, side: Side, row: Row, image: str | None) -> Side:
    messages = row.conversation().messages
    asked = " ".join(text for one in messages if one.role == "user" for text in one.texts)
    try:
        return replace(side, question=asked, url=_picture(subject, row, image), absence=None)
    except _Excluded:
        return replace(side, absence="Not shown, since its picture or clip is excluded.")


def _picture(subject: Subject, row: Row, key: str | None, sha256: str | None = None) -> str | None:
    """None if the row has no such file, or one with another digest."""
    settings = subject.inputs.settings
    for media in (one for one in row.conversation().media if one.key == key):
        # Copies are found by whole files.
        facts = MediaCheck(settings).describe(row, replace(media, start=None, end=None))
        digests = {facts.sha256, facts.pixels_sha256, *facts.frame_ids.split()}
        if subject.inputs.exclusions.by_digest().keys() & digests:
            raise _Excluded
        if sha256 not in (None, facts.sha256):
            return None
        if media.kind == "video":
            numbers, read = evenly(facts.frames, _FRAMES), {"decode": settings.decode}
            picture = side_by_side(small_frames(row.open(media), read, numbers))
        else:
            picture = decode_image(row.open(media).read(), settings.decode)
            picture.thumbnail(_SMALL)
        return Budget(_SMALL_BYTES).data_url(picture)
    return None
