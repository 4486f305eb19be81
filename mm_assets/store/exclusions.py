"""The append-only record of what is excluded, by content, and of what has been purged."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Literal

from mm_assets.io.digests import digest_json
from mm_assets.store.journal import Journal
from mm_assets.store.purged import Purged
from mm_assets.store.records import FileRef, StoreRecord, WhoAndWhen, seal, unseal
from mm_assets.store.releases import readable_provenances
from mm_assets.store.store import Store

FOLDER = "exclusions"
FORMER = "former "
"""Marks a digest that counts only for a row with no other `fields_id`."""


class Content(StoreRecord):
    kind: Literal["image", "sample"]
    digest: str
    """Of a picture's file, or a sample's `content_id`."""
    also: str | None = None
    """Of that picture's pixels, or that sample's `fields_id`."""
    pixels_id: str | None = None
    former: tuple[str, ...] = ()
    """That sample's `fields_id` in the releases of an earlier version, if that differs."""
    signs: tuple[str, ...] = ()
    """Of its purged rows' texts and paths, which tell those rows once the picture is gone."""
    names: tuple[str, ...] = ()
    """Of the names of those rows' picture files."""


class ExclusionEntry(WhoAndWhen):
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
    former: tuple[str, ...] = ()
    signs: tuple[str, ...] = ()
    names: tuple[str, ...] = ()

    @property
    def digests(self) -> list[str]:
        former = (FORMER + digest for digest in self.former)
        return list(filter(None, (self.digest, self.also, self.pixels_id, *former)))

    def content(self, signs: Iterable[str] = (), names: Iterable[str] = ()) -> Content:
        return Content.model_validate(vars(self) | {"signs": (*signs,), "names": (*names,)})

    def __str__(self) -> str:
        """For a release's tables, which are handed on. The reason may name a person."""
        return f"{self.kind} {self.digest[:16]}"


class Exclusions:
    """As they stood when this was made."""

    def __init__(self, store: Store, expected: Iterable[FileRef] | None = None) -> None:
        if expected is None:
            expected = [file for one in readable_provenances(store) for file in one.exclusions]
        self._store = store
        self.active: dict[str, Exclusion] = {}
        self._purges: list[frozenset[str]] = [frozenset()]

        def take(name: str, data: bytes) -> None:
            self._follow(unseal(ExclusionEntry, data, name))

        self.journal = Journal(store, FOLDER, ".json", expected, "excluded rows could return", take)

    def record(self, action: str, contents: Sequence[Content], reason: str) -> None:
        self.journal.append(seal(entry := _entry(action, contents, reason)))
        self._follow(entry)
        if isinstance(self._store, Store):
            self._store.purged = self.purged()

    def assume_purged(self, contents: Sequence[Content]) -> None:
        """Records nothing."""
        self._follow(_entry("purge", contents, ""))

    def news(self, contents: Iterable[Content]) -> list[Content]:
        """What a purge of these would add to the record."""
        signs, names = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
        for content in contents:
            signs[content.digest].update(content.signs)
            names[content.digest].update(content.names)
        found = (
            one.content(
                sorted(signs[d].difference(one.signs)), sorted(names[d].difference(one.names))
            )
            for d, one in self.active.items()
            if d in signs
        )
        return [
            new for new in found if new.signs or new.names or not self.active[new.digest].purged
        ]

    @cached_property
    def digest(self) -> str:
        return digest_json(
            sorted([f"{x}: {x.reason}", x.digest, x.also] for x in self.active.values())
        )

    def by_digest(self, *, purged: bool = False) -> dict[str, Exclusion]:
        chosen = (one for one in self.active.values() if one.purged or not purged)
        return {digest: one for one in chosen for digest in one.digests}

    def by_sign(self, *, purged: bool = False) -> dict[str, Exclusion]:
        """With `by_digest`."""
        signs = {sign: one for one in self.active.values() for sign in one.signs}
        return signs | self.by_digest(purged=purged)

    def purged(self) -> Purged:
        gone = [one for one in self.active.values() if one.purged]
        pictures = {d for one in gone if one.kind == "image" for d in (one.digest, one.also) if d}
        return Purged(pictures, {name for one in gone for name in one.names})

    def purges(self) -> Iterator[str | None]:
        """A digest of what is purged, then of each earlier state that dropped nothing else."""
        now = self._purges[-1]
        for state in dict.fromkeys(reversed(self._purges)):
            if state <= now:
                yield digest_json(sorted(state)) if state else None

    def _follow(self, entry: ExclusionEntry) -> None:
        vars(self).pop("digest", None)
        for content in entry.contents:
            known = self.active.get(content.digest)
            if entry.action == "undo":
                self.active.pop(content.digest, None)
            elif entry.action == "exclude":
                facts = entry.model_dump(include={"reason", "who", "when"})
                facts |= {n: getattr(known, n) for n in ("purged", "signs", "names") if known}
                self.active[content.digest] = Exclusion(**content.model_dump() | facts)
            elif known:
                signs, names = known.signs + content.signs, known.names + content.names
                self.active[content.digest] = replace(known, purged=True, signs=signs, names=names)
        if entry.action != "exclude" or self._purges[-1]:
            self._purges.append(frozenset(self.by_sign(purged=True)))


def _entry(action: str, contents: Sequence[Content], reason: str) -> ExclusionEntry:
    fields = {"action": action, "contents": contents, "reason": reason}
    return ExclusionEntry.model_validate(WhoAndWhen.now().model_dump() | fields)
