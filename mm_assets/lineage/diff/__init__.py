"""What differs between two releases: samples, splits, contracts and settings.

Samples are matched by content, and not by where they lie.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from mm_assets.lineage.diff.matching import Matches, match
from mm_assets.lineage.diff.sides import Compared
from mm_assets.settings import Settings
from mm_assets.store.contract import differences
from mm_assets.store.formats.tables import SPLITS
from mm_assets.store.store import Store

T = TypeVar("T")
_MODEL_ASPECTS = {"encoder": "codes", "teacher": "teacher", "reference": "reference"}


@dataclass(frozen=True)
class Presence:
    """A sample that one release has and the other lacks."""

    sample_id: str
    shard: str
    row: int
    place: str
    split: str
    rejected: str | None
    """The reason, if the other release rejects the row or leaves it out."""


@dataclass(frozen=True)
class Change:
    sample_id: str
    shard: str
    row: int
    place: str
    aspects: list[str]
    """Of `text`, `images`, `videos`, `pixels`, `tokens`, a model's aspect, and `recomputed`."""


@dataclass(frozen=True)
class Move:
    sample_id: str
    shard: str
    row: int
    place: str
    old: str
    new: str


@dataclass(frozen=True)
class Difference:
    name: str
    old: Any
    new: Any


class Samples(Sequence[T]):
    """Each is made when it is asked for, since all of a release may have changed."""

    def __init__(
        self,
        numbers: np.ndarray,
        make: Callable[[int], T],
        old_id: Callable[[int], str] | None = None,
    ) -> None:
        self._numbers, self._make, self._old_id = numbers, make, old_id

    def old_ids(self) -> list[str]:
        """What they were called in the older release, if both releases have them."""
        return list(map(self._old_id, map(int, self._numbers))) if self._old_id else []

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        found = self._numbers[index]
        if isinstance(index, slice):
            return Samples(found, self._make, self._old_id)
        return self._make(int(found))

    def __iter__(self) -> Iterator[T]:
        return map(self._make, map(int, self._numbers))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)


@dataclass(frozen=True)
class Diff:
    old: str
    new: str
    added: Samples[Presence]
    removed: Samples[Presence]
    changed: Samples[Change]
    moved: Samples[Move]
    unchanged: int
    """Samples of both that are neither changed nor moved."""
    contracts: list[Difference]
    settings: list[Difference]


def diff(store: str, old: str, new: str) -> Diff:
    """`old` and `new` are each `current`, a release id, or the start of one."""
    opened = Store.existing(store)
    sides = before, after = Compared(opened, old), Compared(opened, new)
    fingerprints = [{kind: c.fingerprint for kind, c in side.contracts.items()} for side in sides]
    replaced = {kind for kind, _, _ in differences(*fingerprints)}
    everywhere = [aspect for kind, aspect in _MODEL_ASPECTS.items() if kind in replaced]
    feature_sets = after.contents.release.description.feature_sets
    comparable = [name for name, one in feature_sets.items() if one.contract not in replaced]
    pairs = match(before, after)
    aspects = _aspects(before, after, pairs, comparable)
    changed = np.any(list(aspects.values()), axis=0) | bool(everywhere)
    moved = before.splits[pairs.old] != after.splits[pairs.new]

    def change(pair: int) -> Change:
        own = [name for name, differs in aspects.items() if differs[pair]]
        return Change(*after.where(pairs.new[pair]), own + everywhere)

    def move(pair: int) -> Move:
        was, now = pairs.old[pair], pairs.new[pair]
        return Move(*after.where(now), SPLITS[before.splits[was]], SPLITS[after.splits[now]])

    def old_id(pair: int) -> str:
        return before.where(pairs.old[pair])[0]

    def only_in(side: Compared, other: Compared, matched: np.ndarray) -> Samples[Presence]:
        def presence(number: int) -> Presence:
            _, shard, *_ = where = side.where(number)
            # A reject has no content id, so it is the same row only where no row has shifted.
            still = shard not in pairs.shifted and side.rows[shard] == other.rows.get(shard)
            reason = other.reason(where[0]) if still else None
            return Presence(*where, SPLITS[side.splits[number]], reason)

        return Samples(side.all_but(matched), presence)

    identities = [{kind: c.identity for kind, c in side.contracts.items()} for side in sides]
    defaults = Settings().model_dump(exclude={"store"})
    settings = [defaults | side.contents.provenance.settings for side in sides]
    return Diff(
        old=before.contents.release.id,
        new=after.contents.release.id,
        added=only_in(after, before, pairs.new),
        removed=only_in(before, after, pairs.old),
        changed=Samples(np.flatnonzero(changed), change, old_id),
        moved=Samples(np.flatnonzero(moved), move, old_id),
        unchanged=int((~changed & ~moved).sum()),
        contracts=[
            Difference(name, *(side.get(name) for side in fingerprints))
            if None in (a, b) and name in replaced
            else Difference(name, a, b)
            for name, a, b in differences(*identities)
        ],
        settings=[Difference(*difference) for difference in differences(*settings)],
    )


def _aspects(
    before: Compared, after: Compared, pairs: Matches, feature_sets: Sequence[str]
) -> dict[str, np.ndarray]:
    """Whether each pair differs in each."""

    def differ(among: np.ndarray, likeness: str) -> np.ndarray:
        found = np.zeros(len(among), np.bool_)
        was, now = (
            side.digests(likeness, numbers[among], feature_sets)
            for side, numbers in ((before, pairs.old), (after, pairs.new))
        )
        found[among] = was != now
        return found

    known: dict[frozenset, int] = {}
    files = [
        np.array([known.setdefault(frozenset(p.files.items()), len(known)) for p in one.partitions])
        for one in (before, after)
    ]
    rebuilt = files[0][before.partition_of(pairs.old)] != files[1][after.partition_of(pairs.new)]
    edited, keyed = map(partial(differ, rebuilt), ("content_id", "content_key"))
    found = {name: differ(edited, name) for name in ("text", "images", "videos")}
    # Each of the later ones follows from those before it, and is news only without them.
    found["pixels"] = differ(keyed & ~found["images"] & ~found["videos"], "pixels")
    found["tokens"] = differ(keyed, "tokens")
    found["recomputed"] = differ(rebuilt & ~np.any(list(found.values()), axis=0), "features")
    return found
