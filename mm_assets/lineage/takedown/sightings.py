"""Where a picture, or a near-copy of it, is or has been."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from mm_assets.errors import MMAssetsError, RowRejected, SettingsError
from mm_assets.io.digests import digest_bytes
from mm_assets.lineage.catalog import newest_first
from mm_assets.pipeline.inputs import PartitionState
from mm_assets.pipeline.matching.pictures import PictureIndex
from mm_assets.pipeline.matching.stored import pictures_in, sketches_in, thumbnails_in
from mm_assets.pipeline.recorded import RecordedInputs, recorded_partitions
from mm_assets.sources.identity import sample_id
from mm_assets.sources.pictures import sketches
from mm_assets.sources.pictures.decoding import decode_image
from mm_assets.store.contents import Contents
from mm_assets.store.excluded import remembered_rows
from mm_assets.store.exclusions import Exclusion, Exclusions
from mm_assets.store.formats.tables import read_table, stream_rows
from mm_assets.store.records import Damaged
from mm_assets.store.store import Store
from mm_assets.store.withdrawals import read_withdrawals

DIGEST = re.compile(r"[0-9a-f]{64}")
_Seen = tuple[int, str, str]
"""A row, the digest of a picture in it, and how that matches."""


@dataclass(frozen=True)
class Sighting:
    sample_id: str
    shard: str
    row: int
    sha256: str
    match: str
    """`same file`, `same pixels`, `near-copy` or `purged`."""
    releases: dict[str, str]
    """In each, the sample's split, or why it is not listed."""


@dataclass(frozen=True)
class Sightings:
    sha256: str
    exclusion: Exclusion | None
    samples: list[Sighting]
    withdrawn: list[str]
    """The releases that were purged because they held it."""
    unsearched: list[str]
    """The shards in which near-copies could not be looked for."""


def read_picture(named: str) -> tuple[str, bytes | None]:
    """Its digest, and its bytes if a file is named."""
    if DIGEST.fullmatch(named.strip().lower()) and not Path(named).exists():
        return named.strip().lower(), None
    try:
        data = Path(named).expanduser().read_bytes()
    except OSError as error:
        raise SettingsError(
            f"{named} is neither a SHA-256 nor a file that can be read: {error.strerror}."
        ) from None
    return digest_bytes(data), data


def find_picture(location: str, named: str) -> Sightings:
    store = Store.existing(location)
    exclusions = Exclusions(store)
    search = _Search(store, [named])
    ((digest, pixels),) = search.pixels.items()
    excluded = exclusions.by_digest()
    exclusion = excluded.get(digest) or excluded.get(pixels or "")
    withdrawn = [
        w.release for w in read_withdrawals(store) if exclusion and exclusion.digest in w.exclusions
    ]
    found = search.sightings(
        lambda partition: [*search.uses(partition), *_purged(store, partition, exclusion)]
    )
    return Sightings(digest, exclusion, found, withdrawn, list(search.unsearched))


def near_copies(
    store: Store, named: Sequence[str], exclusions: Exclusions
) -> tuple[list[Sighting], list[str]]:
    """Those in rows that are not excluded, and the shards that could not be searched."""
    search = _Search(store, named)

    def left(partition: PartitionState) -> list[_Seen]:
        near = [one for one in search.uses(partition) if one[2] == "near-copy"]
        gone = remembered_rows(store, partition.file("rows"), exclusions) if near else {}
        return [one for one in near if one[0] not in gone]

    return search.sightings(left), list(search.unsearched)


class _Search:
    """For several pictures at once, in every release."""

    def __init__(self, store: Store, named: Sequence[str]) -> None:
        self._store, self._releases = store, []
        for one in newest_first(store):
            with suppress(Damaged):
                contents = Contents(store, one.id)
                self._releases.append(
                    (contents, RecordedInputs(contents), recorded_partitions(contents))
                )
        # The newest release that has a table is the likeliest to have its source in place.
        self._homes = {
            partition.file("rows").sha256: (inputs, partition)
            for _, inputs, partitions in self._releases[::-1]
            for partition in partitions
        }
        self.pixels: dict[str, str | None] = {}
        """By the digest of the file."""
        self.unsearched: dict[str, None] = {}
        self._small: dict[str, np.ndarray] = {}
        for name in named:
            digest, data = read_picture(name)
            self.pixels[digest] = self.pixels.get(digest) if data is None else self._add(name, data)
        self._add_from_source()
        known = {pixels: sketches.sketch_of(small) for pixels, small in self._small.items()}
        self._index = PictureIndex(known, lambda _: self._small)
        self._in_rows = cache(self._search_rows)

    def sightings(self, seen: Callable[[PartitionState], Iterable[_Seen]]) -> list[Sighting]:
        found: dict[tuple[str, str], Sighting] = {}
        for contents, _, partitions in self._releases:
            for partition in partitions:
                for row, sha256, match in seen(partition):
                    id_ = sample_id(partition.shard.config, partition.shard.path, row)
                    new = Sighting(id_, partition.shard.path, row, sha256, match, {})
                    found.setdefault((id_, sha256), new).releases[contents.release.id] = "rejected"
            _fill_in_states(contents, found.values())
        return list(found.values())

    def uses(self, partition: PartitionState) -> Iterator[_Seen]:
        yield from self._in_rows(partition.file("rows").sha256)
        file = dict(partition.files()).get("reject_signs")
        for row in stream_rows(self._store, file) if file else ():
            # A picture's pixels follow its file.
            for digest, following in pairwise([*row["signs"], ""]):
                if match := self._match(digest, following):
                    yield row["row"], digest, match

    def _match(self, digest: str, pixels: str) -> str | None:
        if digest in self.pixels:
            return "same file"
        return "same pixels" if pixels in self.pixels.values() else None

    def _search_rows(self, table: str) -> list[_Seen]:
        (inputs, partition), near = self._homes[table], [*filter(None, self.pixels.values())]
        pictures = pictures_in(self._store, partition.file("rows"))
        unknown = not self._small.keys() >= set(self.pixels.values())
        if pictures.num_rows and (unknown or pictures["sketch"].null_count):
            self.unsearched[partition.shard.path] = None
        try:
            read = partial(thumbnails_in, inputs, partition, pictures)
            near += self._index.copies(sketches_in(pictures), read)
        except MMAssetsError:
            self.unsearched[partition.shard.path] = None
        files = list(self.pixels)
        wanted = pc.field("pixels").isin([*files, *near]) | pc.field("sha256").isin(files)
        return [
            (one["row"], one["sha256"], self._match(one["sha256"], one["pixels"]) or "near-copy")
            for one in pictures.filter(wanted).to_pylist()
        ]

    def _add(self, name: str, data: bytes) -> str:
        try:
            image = decode_image(data, "visual")
        except RowRejected as rejected:
            raise SettingsError(
                f"{name} is no picture that can be read: {rejected.detail}."
            ) from None
        self._small[pixels := sketches.pixels_digest(image)] = sketches.thumbnail_of(image)
        return pixels

    def _add_from_source(self) -> None:
        """The pictures that were named by their digests."""
        for inputs, partition in self._homes.values():
            if not (
                lacking := [d for d, pixels in self.pixels.items() if pixels not in self._small]
            ):
                return
            own = pictures_in(self._store, partition.file("rows"))
            own = own.filter(pc.field("sha256").isin(lacking))
            found = dict(zip(own["sha256"].to_pylist(), own["pixels"].to_pylist(), strict=True))
            self.pixels |= found
            with suppress(MMAssetsError):
                self._small |= thumbnails_in(inputs, partition, own, set(found.values()))


def _purged(store: Store, partition: PartitionState, exclusion: Exclusion | None) -> list[_Seen]:
    if not (exclusion and (file := dict(partition.files()).get("purged"))):
        return []
    purged = read_table(store, file).filter(pc.field("detail") == exclusion.digest)
    return [(row, exclusion.digest, "purged") for row in purged["row"].to_pylist()]


def _fill_in_states(contents: Contents, sightings: Collection[Sighting]) -> None:
    own = [one for one in sightings if contents.release.id in one.releases]
    states: dict[str, str] = {}
    tables = (
        (
            contents.manifest(["sample_id", "split"]),
            contents.left_out().select(["sample_id", "reason"]),
        )
        if own
        else ()
    )
    for table in tables:
        listed = table.filter(pc.field("sample_id").isin([one.sample_id for one in own]))
        states.update(zip(*listed.to_pydict().values(), strict=True))
    for one in own:
        one.releases[contents.release.id] = states.get(one.sample_id, "rejected")
