"""A few rows of a listing, read with their words."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mm_assets.errors import MMAssetsError
from mm_assets.pipeline.inputs import PartitionState
from mm_assets.report.listing import Kind, Listing
from mm_assets.report.marking import matches
from mm_assets.report.texts import source_fields, stored_rows

_HIDDEN = "Its text is not shown, since it is excluded or could be."
_UNREACHED = "Its text is not shown: the shard is out of reach, or has changed."
_NOT_EXPORTED = "An export does not hold this row."
_UNPARSED = "The row cannot be parsed, so it has no text."


@dataclass(frozen=True)
class Entry:
    kind: Kind
    number: int
    facts: Mapping[str, Any]
    """Its row in the table of its kind."""
    partition: PartitionState
    place: str
    texts: Sequence[tuple[str, str | None]] = ()
    media: Sequence[Mapping[str, Any]] = ()
    absence: str | None = None
    """Why it has no `texts`."""

    @property
    def sample_id(self) -> str:
        return self.facts["sample_id"]

    @property
    def row(self) -> int:
        return self.facts["row"]

    @property
    def question(self) -> str:
        return " ".join(text for role, text in self.texts if role == "user" and text)

    def glimpse(self, sought: str | None, most: int) -> list[tuple[str, str | None]]:
        """A few of its texts in their order, with those that say `sought` among them."""

        def rank(place: int) -> tuple[bool, bool]:
            name, text = self.texts[place]
            return not matches(text or "", sought), name == "system"

        return [self.texts[n] for n in sorted(sorted(range(len(self.texts)), key=rank)[:most])]


def read_entries(listing: Listing, kind: Kind, numbers: Iterable[int]) -> list[Entry]:
    numbers, by_partition, found = list(map(int, numbers)), defaultdict(list), {}
    for number, facts in zip(numbers, listing.facts(kind, numbers), strict=True):
        own = listing.partition_at(position := listing.positions[kind][number])
        partition = listing.partitions[own]
        place = listing.places.of(partition.shard.path, facts["row"])
        found[number] = Entry(kind, number, facts, partition, place, absence=_HIDDEN)
        if not listing.hidden[position]:
            by_partition[own].append(found[number])
    for some in listing.each(lambda own: _with_texts(listing, by_partition[own]), by_partition):
        found |= {entry.number: entry for entry in some}
    return [found[number] for number in numbers]


def _with_texts(listing: Listing, entries: list[Entry]) -> list[Entry]:
    subject, partition, rows = listing.subject, entries[0].partition, {one.row for one in entries}
    if entries[0].kind != "samples" and subject.provenance and subject.provenance.exported_from:
        return [replace(entry, absence=_NOT_EXPORTED) for entry in entries]
    read, absence = stored_rows(subject.store, partition, rows), _UNPARSED
    if lacking := rows - read.keys():
        try:
            fields = source_fields(subject, partition, lacking)
            read |= {row: {"texts": texts} for row, texts in fields.items()}
        except MMAssetsError:
            absence = _UNREACHED
    return [
        replace(entry, **read[entry.row], absence=None)
        if entry.row in read and entry.facts.get("reason") != "broken_line"
        else replace(entry, absence=absence)
        for entry in entries
    ]


def originals(listing: Listing, entries: Iterable[Entry]) -> dict[str, Entry]:
    """By the id of each row that is left out as a duplicate, the sample that it repeats."""
    repeated = {
        entry.sample_id: copies[0]
        for entry in entries
        if entry.facts.get("reason") == "duplicate" and not entry.absence
        if len(copies := listing.copies(entry.partition, entry.row))
    }
    return dict(zip(repeated, read_entries(listing, "samples", repeated.values()), strict=True))
