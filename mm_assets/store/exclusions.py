"""The append-only record of what is excluded, by content, and of what has been purged."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Literal

from mm_assets.io.digests import digest_json
from mm_assets.store.journal import Journal
from mm_assets.store.records import Deed, FileRef, StoreRecord, seal, unseal
from mm_assets.store.releases import readable_provenances
from mm_assets.store.store import Store

FOLDER = "exclusions"


class Content(StoreRecord):
    kind: Literal["image", "sample"]
    digest: str
    """Of a picture's file, or a sample's `content_id`."""
    also: str | None = None
    """Of that picture's pixels, or that sample's `fields_id`."""
    pixels_id: str | None = None


class ExclusionEntry(Deed):
    action: Literal["exclude", "undo", "purge"]
    contents: list[Content]
    reason: str


@dataclass(frozen=True)
class Exclusion:
    kind: str
    digest: str
    also: str | None
    pixels_id: str | None
    reason: str
    who: str
    when: datetime
    purged: bool = False

    def __str__(self) -> str:
        """For a release's tables, which are handed on. The reason may name a person."""
        return f"{self.kind} {self.digest[:16]}"


class Exclusions:
    """As they stood when this was made."""

    def __init__(self, store: Store, expected: Iterable[FileRef] | None = None) -> None:
        if expected is None:
            expected = [file for one in readable_provenances(store) for file in one.exclusions]
        self.active: dict[str, Exclusion] = {}
        self._purges: list[frozenset[str]] = [frozenset()]

        def take(name: str, data: bytes) -> None:
            self._follow(unseal(ExclusionEntry, data, name))

        self.journal = Journal(store, FOLDER, ".json", expected, "excluded rows could return", take)

    def record(self, action: str, contents: Sequence[Content], reason: str) -> None:
        fields = {"action": action, "contents": contents, "reason": reason}
        entry = ExclusionEntry.model_validate(Deed.now().model_dump() | fields)
        self.journal.append(seal(entry))
        self._follow(entry)
        vars(self).pop("digest", None)

    @cached_property
    def digest(self) -> str:
        return digest_json(sorted([str(one), one.digest, one.also] for one in self.active.values()))

    def by_digest(self, *, purged: bool = False) -> dict[str, Exclusion]:
        chosen = (one for one in self.active.values() if one.purged or not purged)
        return {d: one for one in chosen for d in (one.digest, one.also, one.pixels_id) if d}

    def purges(self) -> Iterator[str | None]:
        """A digest of what is purged, then of each earlier state that dropped nothing else."""
        now = self._purges[-1]
        for state in dict.fromkeys(reversed(self._purges)):
            if state <= now:
                yield digest_json(sorted(state)) if state else None

    def _follow(self, entry: ExclusionEntry) -> None:
        for content in entry.contents:
            known = self.active.get(content.digest)
            if entry.action == "undo":
                self.active.pop(content.digest, None)
            elif entry.action == "exclude":
                facts = entry.model_dump(include={"reason", "who", "when"})
                self.active[content.digest] = Exclusion(
                    **content.model_dump(), **facts, purged=bool(known and known.purged)
                )
            elif known:
                self.active[content.digest] = replace(known, purged=True)
        if entry.action != "exclude" or self._purges[-1]:
            self._purges.append(frozenset(self.by_digest(purged=True)))
