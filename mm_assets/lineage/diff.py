"""What differs between two releases: samples, splits, contracts and settings.

Samples are matched by content, and not by where they lie.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any

from mm_assets.io.digests import digest_json
from mm_assets.settings import Settings
from mm_assets.store import releases
from mm_assets.store.contents import Contents
from mm_assets.store.contract import differences
from mm_assets.store.formats.packs import open_pack
from mm_assets.store.formats.tables import stream_rows
from mm_assets.store.store import Store

_MODEL_ASPECTS = {"encoder": "codes", "teacher": "teacher", "reference": "reference"}


@dataclass(frozen=True)
class Presence:
    """A sample that one release has and the other lacks."""

    sample_id: str
    shard: str
    row: int
    split: str
    rejected: str | None
    """The reason, if the other release rejects the row or leaves it out."""


@dataclass(frozen=True)
class Change:
    sample_id: str
    shard: str
    row: int
    aspects: list[str]
    """Of `text`, `images`, `pixels`, `tokens`, `codes`, `teacher`, `reference` and `recomputed`."""


@dataclass(frozen=True)
class Move:
    sample_id: str
    shard: str
    row: int
    old: str
    new: str


@dataclass(frozen=True)
class Difference:
    name: str
    old: Any
    new: Any


@dataclass(frozen=True)
class Diff:
    old: str
    new: str
    added: list[Presence]
    removed: list[Presence]
    changed: list[Change]
    moved: list[Move]
    unchanged: int
    """Samples of both that are neither changed nor moved."""
    contracts: list[Difference]
    settings: list[Difference]


@dataclass(frozen=True, eq=False)
class _Listed:
    sample_id: str
    row: int
    content_id: str
    prompt_id: str
    content_key: str
    image_keys: list[str]
    split: str
    partition: int
    index: int


class _Side:
    def __init__(self, store: Store, wanted: str) -> None:
        self.contents = contents = Contents(store, releases.find_id(store, wanted))
        self.partitions, self.contracts = contents.release.partitions, contents.provenance.contracts
        columns = ["sample_id", "row", "content_id", "prompt_id", "content_key", "image_keys"]
        self.samples = [
            _Listed(index=row.pop("cache_index"), **row, partition=number)
            for number, (_, table) in enumerate(contents.listed(columns))
            for row in table.to_pylist()
        ]
        rejects = stream_rows(store, contents.release.rejects, ["sample_id", "reason"])
        absent = [*rejects, *contents.left_out().select(["sample_id", "reason"]).to_pylist()]
        self.reasons = {row["sample_id"]: row["reason"] for row in absent}
        self.rows = {one.shard: one.first_row + one.rows for one in self.partitions}
        self._tokens = lru_cache(16)(lambda number: contents.tokens(self.partitions[number]))
        self._pack = lru_cache(64)(self._checksums)

    def where(self, sample: _Listed) -> tuple[str, str, int]:
        return sample.sample_id, self.partitions[sample.partition].shard, sample.row

    def text(self, sample: _Listed) -> str:
        record = self._tokens(sample.partition).record(sample.index)
        return digest_json([record["messages"], record["rejected_messages"], record["tools"]])

    def images(self, sample: _Listed) -> str:
        record = self._tokens(sample.partition).record(sample.index)
        return " ".join(image["sha256"] for image in record["preprocessing"]["images"])

    def tokens(self, sample: _Listed) -> list[bytes]:
        tokens = self._tokens(sample.partition)
        span, _ = tokens.spans(sample.index)
        arrays = (tokens.input_ids[span], tokens.labels[span], *tokens.rejected(sample.index))
        return [array.tobytes() for array in arrays]

    def features(self, sample: _Listed, name: str) -> list[int | None]:
        """The checksums of its entries in a feature set."""
        features = self.contents.release.description.feature_sets[name]
        keys = sample.image_keys if features.table == "images" else [sample.content_key]
        packs = (
            self._pack(sample.partition, one, features.contract) for one in sorted(features.outputs)
        )
        return [pack.get(bytes.fromhex(key)) for pack in packs for key in keys]

    def _checksums(self, partition: int, output: str, contract: str) -> dict[bytes, int]:
        """Empty for a pack that is lost, as the one before a repair is."""
        name = self.partitions[partition].files[output].name
        pack = open_pack(self.contents.store, name, self.contracts[contract].fingerprint)
        return dict(zip(pack.key_list(), pack.checksums.tolist(), strict=True)) if pack else {}


def diff(store: str, old: str, new: str) -> Diff:
    """`old` and `new` are each `current`, a release id, or the start of one."""
    opened = Store.existing(store)
    sides = before, after = _Side(opened, old), _Side(opened, new)
    fingerprints = [{kind: c.fingerprint for kind, c in side.contracts.items()} for side in sides]
    replaced = {kind for kind, _, _ in differences(*fingerprints)}
    everywhere = [aspect for kind, aspect in _MODEL_ASPECTS.items() if kind in replaced]
    feature_sets = after.contents.release.description.feature_sets
    comparable = [name for name, one in feature_sets.items() if one.contract not in replaced]
    earlier = _match(before, after)

    changed, moved, unchanged, shifted = [], [], 0, set()
    for sample in (sample for sample in after.samples if sample in earlier):
        was, where = earlier[sample], after.where(sample)
        if aspects := _aspects(before, was, after, sample, comparable) + everywhere:
            changed.append(Change(*where, aspects))
        if was.split != sample.split:
            moved.append(Move(*where, was.split, sample.split))
        unchanged += not aspects and was.split == sample.split
        if was.sample_id != sample.sample_id:
            shifted |= {where[1], before.where(was)[1]}

    def only_in(side: _Side, other: _Side, matched: Collection[_Listed]) -> Iterator[Presence]:
        for sample in (sample for sample in side.samples if sample not in matched):
            _, shard, _ = where = side.where(sample)
            # A reject has no content id, so it is the same row only where no row has shifted.
            still = shard not in shifted and side.rows[shard] == other.rows.get(shard)
            yield Presence(*where, sample.split, other.reasons.get(where[0]) if still else None)

    identities = [{kind: c.identity for kind, c in side.contracts.items()} for side in sides]
    defaults = Settings().model_dump(exclude={"store"})
    settings = [defaults | side.contents.provenance.settings for side in sides]
    return Diff(
        old=before.contents.release.id,
        new=after.contents.release.id,
        added=list(only_in(after, before, earlier)),
        removed=list(only_in(before, after, set(earlier.values()))),
        changed=changed,
        moved=moved,
        unchanged=unchanged,
        contracts=[
            Difference(name, *(side.get(name) for side in fingerprints))
            if None in (a, b) and name in replaced
            else Difference(name, a, b)
            for name, a, b in differences(*identities)
        ],
        settings=[Difference(*difference) for difference in differences(*settings)],
    )


def _match(before: _Side, after: _Side) -> dict[_Listed, _Listed]:
    """Each newer sample's older self: one with its content, or else one that it is an edit of.

    An edit keeps the prompt, the pictures or the text, and either keeps its address too or is the
    only candidate.
    """
    earlier: dict[_Listed, _Listed] = {}
    likenesses: list[Callable[[_Side, _Listed], str]] = [
        lambda side, sample: sample.content_id,
        lambda side, sample: sample.prompt_id,
        _Side.images,
        _Side.text,
    ]
    for likeness, by_address in product(likenesses, (True, False)):
        taken = {*earlier, *earlier.values()}
        alike: dict[tuple[str, str], tuple[list, list]] = defaultdict(lambda: ([], []))
        for number, side in enumerate((before, after)):
            for sample in side.samples:
                if sample not in taken and (like := likeness(side, sample)):
                    alike[like, sample.sample_id * by_address][number].append(sample)
        for older, newer in alike.values():
            if likeness is likenesses[0] or len(older) == len(newer) == 1:
                earlier.update(zip(newer, older, strict=False))
    return earlier


def _aspects(
    before: _Side, was: _Listed, after: _Side, now: _Listed, feature_sets: Iterable[str]
) -> list[str]:
    if before.partitions[was.partition].files == after.partitions[now.partition].files:
        return []
    edited = was.content_id != now.content_id
    images = edited and before.images(was) != after.images(now)
    found = {
        "text": edited and before.text(was) != after.text(now),
        "images": images,
        # Each of these follows from those before it, and is news only without them.
        "pixels": not images and was.image_keys != now.image_keys,
        "tokens": before.tokens(was) != after.tokens(now),
    }
    if not any(found.values()):
        found["recomputed"] = any(
            before.features(was, n) != after.features(now, n) for n in feature_sets
        )
    return [aspect for aspect, differs in found.items() if differs]
