"""Where a picture or a clip, or a near-copy of it, is or has been."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, Literal

import pyarrow.compute as pc

from mm_assets.conversation import Media
from mm_assets.errors import MMAssetsError, RowRejected, SettingsError
from mm_assets.io.digests import digest_bytes
from mm_assets.io.local import LocalFolder
from mm_assets.lineage.inventory import Inventory
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.matching.clips import clip_thumbnails, is_of_a_clip
from mm_assets.pipeline.matching.pictures import PictureIndex
from mm_assets.pipeline.matching.stored import pictures_in, stored_pictures
from mm_assets.pipeline.places import RowPlaces
from mm_assets.pipeline.recorded import RecordedInputs, recorded_partitions
from mm_assets.settings import Settings
from mm_assets.sources.carried import carrying_rows
from mm_assets.sources.clips.files import digest_of
from mm_assets.sources.excluded import remembered_rows
from mm_assets.sources.identity import sample_id
from mm_assets.sources.kinds import kind_named
from mm_assets.sources.pictures.decoding import decode_image
from mm_assets.sources.pictures.files import open_clip
from mm_assets.sources.pictures.roots import Home, PictureRoot
from mm_assets.sources.pictures.sketches import pixels_digest, sketch_of, thumbnail_of
from mm_assets.sources.pictures.values import is_clip_name
from mm_assets.store.contents import Contents
from mm_assets.store.excluded import frame_lists, read_exclusions, rows_of
from mm_assets.store.exclusions import Exclusion, Exclusions
from mm_assets.store.formats.tables import stream_rows
from mm_assets.store.records import Damaged
from mm_assets.store.releases import readable_current
from mm_assets.store.store import Store
from mm_assets.store.withdrawals import read_withdrawals

DIGEST = re.compile(r"[0-9a-f]{64}")
Kind = Literal["image", "video"]


@dataclass(frozen=True)
class Sighting:
    sample_id: str
    shard: str
    row: int
    place: str
    sha256: str
    match: str
    """`same file`, `same pixels`, `frame`, `in base64`, `near-copy`, `excluded near-copy` or
    `purged`."""
    releases: dict[str, str] = field(default_factory=dict)
    """In each, the sample's split, or why it is not listed."""


@dataclass(frozen=True)
class Sightings:
    sha256: str
    exclusion: Exclusion | None
    samples: list[Sighting]
    withdrawn: list[str]
    """The releases that were purged because they held it."""
    unsearched: list[str]
    """The shards in which near-copies could not be looked for, or that are damaged."""
    kind: Kind


def find_picture(location: str, named: str, kind: Kind = "image") -> Sightings:
    inventory = Inventory(store := Store.existing(location))
    images, videos = ([], [named]) if kind == "video" else ([named], [])
    search, exclusions = PictureSearch(inventory, images, videos), read_exclusions(store)
    ((sha256, pixels),) = search.pixels.items()
    known, found = exclusions.by_digest(), search.sightings(exclusions)
    exclusion = known.get(sha256) or known.get(pixels or "")
    withdrawn = [
        w.release for w in read_withdrawals(store) if exclusion and exclusion.digest in w.exclusions
    ]
    return Sightings(
        sha256, exclusion, found, withdrawn, sorted(search.unsearched), search.kinds[sha256]
    )


class PictureSearch:
    """For several pictures and clips at once, each named by its file or its SHA-256."""

    def __init__(self, inventory: Inventory, images: Sequence[str], videos: Sequence[str]) -> None:
        self._inventory, self._store = inventory, (store := inventory.store)
        self.pixels: dict[str, str | None] = {}
        """By the digest of its file. None if only that was given, and no row has it."""
        self.unsearched: set[str] = set()
        self.kinds: dict[str, Kind] = {}
        self._thumbnails: dict[str, Any] = {}
        self._clip_sketches: dict[str, str | None] = {}
        self._frames: set[str] = set()
        """The `frame_ids` of those that are lists of frames."""
        self._unreadable: dict[str, str] = {}
        """What is wrong with each clip that does not decode, by its digest."""
        self._seen: dict[str, list[Sighting]] = {}
        """By the receipt of a partition's rows, since releases share most of theirs."""
        current = readable_current(store)
        settings = current[1].as_settings(store.location) if current else Settings()
        for name in images:
            self._read(name, "image", settings)
        for name in videos:
            self._read(name, "video", settings)
        unknown = {sha256 for sha256, pixels in self.pixels.items() if not pixels}
        for file in filter(store.files.holds, inventory.tables("rows")) if unknown else ():
            own = pictures_in(store, file).filter(pc.field("sha256").isin(list(unknown)))
            for one in own.to_pylist():
                self.pixels[one["sha256"]] = one["pixels"]
                self.kinds[one["sha256"]] = "video" if is_of_a_clip(one["sketch"]) else "image"
                if is_of_a_clip(one["sketch"]):
                    self._clip_sketches[one["pixels"]] = one["sketch"]
            for _, clip, frames in frame_lists(store, file):
                self._frames.update(frames if clip in unknown else ())
                pixels = dict(zip(frames[::2], frames[1::2], strict=True))
                self.pixels |= {one: pixels[one] for one in pixels.keys() & unknown}

        self._require_known({one for one in self._unreadable if not self.pixels[one]})

    def _require_known(self, digests: set[str]) -> None:
        """A broken download of a clip would otherwise be excluded in its place."""
        for file in self._inventory.tables("reject_signs") if digests else ():
            with suppress(Damaged):
                digests -= {one for row in stream_rows(self._store, file) for one in row["signs"]}
        if digests and (strange := digests - read_exclusions(self._store).active.keys()):
            raise SettingsError(
                f"{self._unreadable[min(strange)]}. No row of the store names these bytes. Give "
                f"the file that was built from, or to go on anyway, {min(strange)}."
            )

    def sightings(self, exclusions: Exclusions) -> list[Sighting]:
        """In every release. The newest comes first, and is the likeliest to have its source."""
        found: dict[tuple[str, str], Sighting] = {}
        for release in (one.release for one in self._inventory.releases if one.release):
            try:
                for one, state in self._in_release(Contents(self._store, release.id), exclusions):
                    found.setdefault((one.sample_id, one.sha256), one).releases[release.id] = state
            except Damaged:
                self.unsearched.update(one.shard for one in release.partitions)
        return list(found.values())

    def _in_release(
        self, contents: Contents, exclusions: Exclusions
    ) -> Iterator[tuple[Sighting, str]]:
        """Each with its split, or why it is not listed."""
        inputs, partitions = RecordedInputs(contents), recorded_partitions(contents)
        own = {one.receipts["validated_rows"].spec.key: one for one in partitions}
        new = {key: one for key, one in own.items() if key not in self._seen}
        index, places = self._index(inputs, new.values()), RowPlaces.in_release(contents)
        for key, partition in new.items():
            self._seen[key] = list(self._in(inputs, partition, index, exclusions, places))
        if here := [one for key in own for one in self._seen[key]]:
            wanted = pc.field("sample_id").isin([one.sample_id for one in here])
            tables = contents.manifest(["sample_id", "split"]), contents.left_out()
            rows = (row for table in tables for row in table.filter(wanted).to_pylist())
            states = {row["sample_id"]: row.get("split") or row["reason"] for row in rows}
            yield from ((one, states.get(one.sample_id, "rejected")) for one in here)

    def _read(self, name: str, kind: Kind, settings: Settings) -> None:
        if DIGEST.fullmatch(digest := name.strip().lower()) and not Path(name).exists():
            self.pixels.setdefault(digest)
            self.kinds.setdefault(digest, kind)
            return None
        path = Path(name).expanduser()
        try:
            if kind == "video" or is_clip_name(name) or path.is_dir():
                return self._read_clip(path, settings)
            image = decode_image(data := path.read_bytes(), settings.decode)
        except OSError as error:
            raise SettingsError(
                f"{name} is neither a SHA-256 nor a file that can be read: {error.strerror}."
            ) from None
        except RowRejected as fault:
            raise SettingsError(f"{name} is no picture that can be read: {fault.detail}.") from None
        self.pixels[digest_bytes(data)] = pixels = pixels_digest(image)
        self._thumbnails[pixels], self.kinds[digest_bytes(data)] = thumbnail_of(image), "image"
        return None

    def _read_clip(self, path: Path, settings: Settings) -> None:
        """One that does not decode is known by its digest, as the rows that it spoilt know it."""
        with _frames_in(path.resolve()) if path.is_dir() else path.open("rb") as file:
            clip = Media("", kind="video", sha256=digest_of(file))
            self.pixels[clip.sha256], self.kinds[clip.sha256] = None, "video"
            try:
                clip = kind_named("video").describe(file, clip, settings)
            except RowRejected as why:
                self._unreadable[clip.sha256] = f"{path} is no clip that can be read: {why.detail}"
            else:
                self.pixels[clip.sha256] = pixels = str(clip.pixels_sha256)
                self._thumbnails[pixels] = clip_thumbnails(file, clip, settings.decode)
                self._clip_sketches[pixels] = clip.sketch
                self._frames.update(clip.frame_ids.split())

    def _index(self, inputs: Inputs, partitions: Iterable[PartitionState]) -> PictureIndex:
        """A picture that was named by its digest is fetched from the source, if that has it."""
        for partition in partitions:
            if lacking := set(filter(None, self.pixels.values())) - self._thumbnails.keys():
                own = stored_pictures(inputs, partition)
                with suppress(MMAssetsError):
                    self._thumbnails |= own.thumbnails(lacking)
        sketches = {
            pixels: self._clip_sketches.get(pixels) or sketch_of(small)
            for pixels, small in self._thumbnails.items()
        }
        return PictureIndex(sketches, lambda _: self._thumbnails)

    def _in(
        self,
        inputs: Inputs,
        partition: PartitionState,
        index: PictureIndex,
        exclusions: Exclusions,
        places: RowPlaces,
    ) -> Iterator[Sighting]:
        store, files, shard = self._store, dict(partition.files()), partition.shard
        stored, same = stored_pictures(inputs, partition), set(self.pixels.values())
        pictures, near = stored.table, [*self.pixels, *filter(None, same)]
        if pictures.num_rows and (same - self._thumbnails.keys() or pictures["sketch"].null_count):
            self.unsearched.add(shard.path)
        try:
            near += index.nearest(stored.sketches(), stored.thumbnails)
        except MMAssetsError:
            self.unsearched.add(shard.path)

        def sighting(row: int, sha256: str, match: str) -> Sighting:
            id_ = sample_id(shard.config, shard.path, row)
            return Sighting(id_, shard.path, row, places.of(shard.path, row), sha256, match)

        def exactly(sha256: str, pixels: str) -> str | None:
            return (
                "same file" if sha256 in self.pixels else "same pixels" if pixels in same else None
            )

        holders, sought = set(), {*self.pixels, *same}
        for _, clip, frames in frame_lists(store, files["rows"]):
            if not sought.isdisjoint(frames):
                holders.add(clip)
            elif not self._frames.isdisjoint(frames):  # Which may be no more than a black one.
                near.append(clip)
        near += [*holders, *self._frames]
        uses = pictures.filter(pc.field("pixels").isin(near) | pc.field("sha256").isin(near))
        gone = remembered_rows(store, files["rows"], exclusions) if uses else {}
        for one in uses.to_pylist():
            copy = "excluded near-copy" if one["row"] in gone else "near-copy"
            copy = "frame" if one["sha256"] in holders else copy
            yield sighting(one["row"], one["sha256"], exactly(one["sha256"], one["pixels"]) or copy)
        for row, ids in carrying_rows(store, files["rows"]):
            if not sought.isdisjoint(ids):
                yield sighting(row, ids[0], "in base64")
        for one in rows_of(store, files, "reject_signs"):
            # A picture's pixels follow its file.
            for sha256, pixels in pairwise([*one["signs"], ""]):
                if match := exactly(sha256, pixels):
                    yield sighting(one["row"], sha256, match)
        for one in rows_of(store, files, "purged"):
            if (why := exclusions.active.get(one["detail"])) and exactly(
                why.digest, why.also or ""
            ):
                yield sighting(one["row"], why.digest, "purged")


def _frames_in(folder: Path) -> BinaryIO:
    """As a row that names this folder has it."""
    parent, name = str(folder.parent), folder.name
    found = PictureRoot([Home(LocalFolder(parent))], parent, parent, "").look([name])[name]
    try:
        return open_clip(found, name, {})
    except RowRejected as fault:
        raise SettingsError(f"{folder} is no folder of frames: {fault.detail}.") from None
