"""Where a picture, or a near-copy of it, is or has been."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from mm_assets.errors import MMAssetsError, RowRejected, SettingsError
from mm_assets.io.digests import digest_bytes
from mm_assets.lineage.inventory import Inventory
from mm_assets.pipeline.inputs import PartitionState
from mm_assets.pipeline.matching.pictures import PictureIndex
from mm_assets.pipeline.matching.stored import pictures_in, stored_pictures
from mm_assets.pipeline.recorded import RecordedInputs, recorded_partitions
from mm_assets.sources.identity import sample_id
from mm_assets.sources.pictures.decoding import decode_image
from mm_assets.sources.pictures.sketches import pixels_digest, sketch_of, thumbnail_of
from mm_assets.store.contents import Contents
from mm_assets.store.excluded import read_exclusions, remembered_rows
from mm_assets.store.exclusions import Exclusion, Exclusions
from mm_assets.store.formats.tables import read_table, stream_rows
from mm_assets.store.records import Damaged
from mm_assets.store.releases import readable_current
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


@dataclass(frozen=True)
class NamedPicture:
    sha256: str
    pixels: str | None = None
    """Their digest. None if only a SHA-256 was given, which no row has."""
    thumbnail: np.ndarray | None = None
    """None if only a SHA-256 was given."""


def read_pictures(inventory: Inventory, named: Sequence[str]) -> list[NamedPicture]:
    """Each is named by its file or its SHA-256."""
    store, current = inventory.store, readable_current(inventory.store)
    found = [_read(name, current[1].settings["decode"] if current else "visual") for name in named]
    unknown, pixels = [one.sha256 for one in found if not one.pixels], dict[str, str]()
    for file in filter(store.files.holds, inventory.tables("rows")) if unknown else ():
        own = pictures_in(store, file).filter(pc.field("sha256").isin(unknown))
        pixels.update(zip(own["sha256"].to_pylist(), own["pixels"].to_pylist(), strict=True))
    return [replace(one, pixels=one.pixels or pixels.get(one.sha256)) for one in found]


def _read(name: str, decode: str) -> NamedPicture:
    if DIGEST.fullmatch(name.strip().lower()) and not Path(name).exists():
        return NamedPicture(name.strip().lower())
    try:
        image = decode_image(data := Path(name).expanduser().read_bytes(), decode)
    except OSError as error:
        raise SettingsError(
            f"{name} is neither a SHA-256 nor a file that can be read: {error.strerror}."
        ) from None
    except RowRejected as rejected:
        raise SettingsError(f"{name} is no picture that can be read: {rejected.detail}.") from None
    return NamedPicture(digest_bytes(data), pixels_digest(image), thumbnail_of(image))


def find_picture(location: str, named: str) -> Sightings:
    inventory = Inventory(store := Store.existing(location))
    (picture,) = read_pictures(inventory, [named])
    search, excluded = _Search(inventory, [picture]), read_exclusions(store).by_digest()
    exclusion = excluded.get(picture.sha256) or excluded.get(picture.pixels or "")
    withdrawn = [
        w.release for w in read_withdrawals(store) if exclusion and exclusion.digest in w.exclusions
    ]
    found = search.sightings(
        lambda partition: [*search.uses(partition), *_purged(store, partition, exclusion)]
    )
    return Sightings(picture.sha256, exclusion, found, withdrawn, list(search.unsearched))


def near_copies(
    inventory: Inventory, pictures: Sequence[NamedPicture], exclusions: Exclusions
) -> tuple[list[Sighting], list[str]]:
    """Those in rows that are not excluded, and the shards that could not be searched."""
    store, search = inventory.store, _Search(inventory, pictures)

    def left(partition: PartitionState) -> list[_Seen]:
        near = [one for one in search.uses(partition) if one[2] == "near-copy"]
        gone = remembered_rows(store, partition.file("rows"), exclusions) if near else {}
        return [one for one in near if one[0] not in gone]

    return search.sightings(left), list(search.unsearched)


class _Search:
    """For several pictures at once, in every release."""

    def __init__(self, inventory: Inventory, pictures: Sequence[NamedPicture]) -> None:
        self._store, self._releases = (store := inventory.store), []
        for one in inventory.releases:
            with suppress(Damaged):
                contents = Contents(store, one.id)
                inputs, partitions = RecordedInputs(contents), recorded_partitions(contents)
                self._releases.append((contents, inputs, partitions))
        # The newest release that has a table is the likeliest to have its source in place.
        self._homes = {
            partition.file("rows").sha256: (inputs, partition)
            for _, inputs, partitions in self._releases[::-1]
            for partition in partitions
        }
        self._pixels = {one.sha256: one.pixels for one in pictures}
        self.unsearched: dict[str, None] = {}
        self._small = {str(p.pixels): p.thumbnail for p in pictures if p.thumbnail is not None}
        for inputs, partition in self._homes.values():
            if lacking := set(filter(None, self._pixels.values())) - self._small.keys():
                own = stored_pictures(inputs, partition)
                with suppress(MMAssetsError):
                    self._small |= own.thumbnails(lacking)
        known = {pixels: sketch_of(small) for pixels, small in self._small.items()}
        self._index = PictureIndex(known, lambda _: self._small)
        self._in_rows = cache(self._search_rows)

    def sightings(self, seen: Callable[[PartitionState], Iterable[_Seen]]) -> list[Sighting]:
        found: dict[tuple[str, str], Sighting] = {}
        for contents, _, partitions in self._releases:
            own = [
                Sighting(sample_id(shard.config, shard.path, row), shard.path, row, sha256, how, {})
                for shard, some in ((one.shard, seen(one)) for one in partitions)
                for row, sha256, how in some
            ]
            states = _states(contents, [one.sample_id for one in own]) if own else {}
            for one in own:
                first = found.setdefault((one.sample_id, one.sha256), one)
                first.releases[contents.release.id] = states.get(one.sample_id, "rejected")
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
        if digest in self._pixels:
            return "same file"
        return "same pixels" if pixels in self._pixels.values() else None

    def _search_rows(self, table: str) -> list[_Seen]:
        (inputs, partition), near = self._homes[table], [*filter(None, self._pixels.values())]
        pictures = (uses := stored_pictures(inputs, partition)).table
        unknown = not self._small.keys() >= set(self._pixels.values())
        if pictures.num_rows and (unknown or pictures["sketch"].null_count):
            self.unsearched[partition.shard.path] = None
        try:
            near += self._index.copies(uses.sketches(), uses.thumbnails)
        except MMAssetsError:
            self.unsearched[partition.shard.path] = None
        files = list(self._pixels)
        wanted = pc.field("pixels").isin([*files, *near]) | pc.field("sha256").isin(files)
        return [
            (one["row"], one["sha256"], self._match(one["sha256"], one["pixels"]) or "near-copy")
            for one in pictures.filter(wanted).to_pylist()
        ]


def _purged(store: Store, partition: PartitionState, exclusion: Exclusion | None) -> list[_Seen]:
    if not (exclusion and (file := dict(partition.files()).get("purged"))):
        return []
    purged = read_table(store, file).filter(pc.field("detail") == exclusion.digest)
    return [(row, exclusion.digest, "purged") for row in purged["row"].to_pylist()]


def _states(contents: Contents, ids: Sequence[str]) -> dict[str, str]:
    """The split of each of these samples, or why it is left out."""
    wanted = pc.field("sample_id").isin(ids)
    listed = contents.manifest(["sample_id", "split"]).filter(wanted).to_pylist()
    left_out = contents.left_out().filter(wanted).to_pylist()
    return {row["sample_id"]: row.get("split") or row["reason"] for row in listed + left_out}
