"""The append-only ledger of what is excluded, by content, and of what has been purged."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Literal

from mm_assets.io.digests import digest_json
from mm_assets.store.files.interface import Files
from mm_assets.store.journal import Journal
from mm_assets.store.purged import Purged
from mm_assets.store.records import FileRef, WhoAndWhen, seal, unseal
from mm_assets.store.upgrade.row_ids import as_former

FOLDER = "exclusions"
Action = Literal["exclude", "undo", "purge"]


@dataclass(frozen=True, kw_only=True)
class Content:
    kind: Literal["image", "video", "sample"]
    digest: str
    """Of a picture's or a clip's file, or a sample's `content_id`."""
    also: str | None = None
    """Of that file's pixels, or that sample's `fields_id`."""
    pixels_id: str | None = None
    former: tuple[str, ...] = ()
    """That sample's `fields_id` in the releases of an earlier version, if that differs."""
    signs: tuple[str, ...] = ()
    """Of its purged rows' texts and paths, which tell those rows once the picture is gone."""
    names: tuple[str, ...] = ()
    """Of the names of those rows' picture files."""


@dataclass(frozen=True, kw_only=True)
class Exclusion(Content):
    reason: str
    who: str
    when: datetime
    purged: bool = False

    def knowing(self, signs: Iterable[str] = (), names: Iterable[str] = ()) -> "Exclusion":
        return replace(self, signs=tuple(sorted({*signs})), names=tuple(sorted({*names})))

    def __str__(self) -> str:
        """For a release's tables, which are handed on. The reason may name a person."""
        return f"{self.kind} {self.digest[:16]}"


class ExclusionEntry(WhoAndWhen):
    action: Action
    contents: list[Content]
    reason: str


class Exclusions:
    """As they stood when this was made."""

    def __init__(self, files: Files, expected: Iterable[FileRef] = ()) -> None:
        self.active: dict[str, Exclusion] = {}
        self._purges: list[frozenset[str]] = [frozenset()]
        self._unsaved: list[ExclusionEntry] = []

        def take(name: str, data: bytes) -> None:
            self._follow(unseal(ExclusionEntry, data, name))

        self.journal = Journal(files, FOLDER, ".json", expected, "excluded rows could return", take)

    def add(self, action: Action, contents: Sequence[Content], reason: str = "") -> None:
        """Only in memory, until `save`."""
        if contents:
            now = dict(WhoAndWhen.now())
            entry = ExclusionEntry(**now, action=action, contents=list(contents), reason=reason)
            self._unsaved.append(entry)
            self._follow(entry)

    def add_purge(self, learned: Iterable[Content]) -> bool:
        """Marks these as purged. Returns whether any of their signs and names is new."""
        found: dict[str, list[Content]] = {}
        for content in learned:
            found.setdefault(content.digest, []).append(content)
        news = [
            (one := self.active[digest]).knowing(
                {sign for content in some for sign in content.signs}.difference(one.signs),
                {name for content in some for name in content.names}.difference(one.names),
            )
            for digest, some in found.items()
        ]
        self.add("purge", [one for one in news if one.signs or one.names or not one.purged])
        return any(one.signs or one.names for one in news)

    def save(self) -> None:
        while self._unsaved:
            self.journal.append(seal(self._unsaved.pop(0)))

    @cached_property
    def digest(self) -> str:
        return digest_json(
            sorted([f"{x}: {x.reason}", x.digest, x.also] for x in self.active.values())
        )

    def by_digest(self, *, purged: bool = False) -> dict[str, Exclusion]:
        return {
            digest: one
            for one in self.active.values()
            for digest in (one.digest, one.also, one.pixels_id, *as_former(one.former))
            if digest and (one.purged or not purged)
        }

    def by_sign(self, *, purged: bool = False) -> dict[str, Exclusion]:
        """With `by_digest`."""
        signs = {sign: one for one in self.active.values() for sign in one.signs}
        return signs | self.by_digest(purged=purged)

    def purged(self) -> Purged:
        gone = [one for one in self.active.values() if one.purged]
        pictures = {d for one in gone if one.kind != "sample" for d in (one.digest, one.also) if d}
        return Purged(pictures, {name for one in gone for name in one.names})

    def purges(self) -> list[str | None]:
        """A digest of what is purged, then of each earlier state that dropped nothing else."""
        states = (one for one in dict.fromkeys(reversed(self._purges)) if one <= self._purges[-1])
        return [digest_json(sorted(state)) if state else None for state in states]

    def _follow(self, entry: ExclusionEntry) -> None:
        vars(self).pop("digest", None)
        for content in entry.contents:
            known = self.active.get(content.digest)
            if entry.action == "undo":
                self.active.pop(content.digest, None)
            elif entry.action == "exclude":
                facts = entry.model_dump(include={"reason", "who", "when"})
                facts |= {n: getattr(known, n) for n in ("purged", "signs", "names") if known}
                self.active[content.digest] = Exclusion(**vars(content) | facts)
            elif known:
                signs, names = known.signs + content.signs, known.names + content.names
                self.active[content.digest] = replace(known, purged=True, signs=signs, names=names)
        if entry.action != "exclude" or self._purges[-1]:
            self._purges.append(frozenset(self.by_sign(purged=True)))
