"""A source and its overlay, wherever they lie: the shards, their partitions and their rows."""

import threading
from collections.abc import Collection, Iterator
from typing import Any

from mm_assets.errors import SettingsError, ShardChanged, ShardError, SourceError
from mm_assets.io.digests import Memo
from mm_assets.io.folder import Folder
from mm_assets.io.hub import HubFolder
from mm_assets.io.local import LocalFolder
from mm_assets.io.locations import open_folder
from mm_assets.settings import Settings
from mm_assets.settings.datasets import DATASET
from mm_assets.sources import listing
from mm_assets.sources.captions import CaptionLines
from mm_assets.sources.containers import CAPTIONS
from mm_assets.sources.facts import OverlayFacts, PartitionFacts, Shard
from mm_assets.sources.identity import (
    config_of,
    held_out_split,
    parse_partition_key,
    partition_key,
    prefix_of,
)
from mm_assets.sources.layouts import Layouts
from mm_assets.sources.layouts.base import Layout
from mm_assets.sources.layouts.questions import Questions
from mm_assets.sources.overlay import Overlay
from mm_assets.sources.pictures.files import PictureFiles, pictures_changed_at, read_picture
from mm_assets.sources.pictures.roots import homes_of
from mm_assets.sources.rows import ReadFile, Row
from mm_assets.sources.shard_file import ShardFile
from mm_assets.sources.side_files import Descriptions
from mm_assets.wording import printable


class Source:
    """Making one touches neither disk nor network. Several threads may share one."""

    def __init__(self, settings: Settings, memo: Memo, dataset: str = DATASET) -> None:
        """`settings` are the dataset's own."""
        if settings.source is None:
            raise SettingsError(
                "No source is set. Pass --source, or set source in mm-assets.toml or the launchpad."
            )
        self._settings, self._memo = settings, memo
        self._dataset, self._prefix = dataset, prefix_of(dataset)
        self._layouts = Layouts(settings)
        self._folder = open_folder(settings.source, memo)
        overlay, self._image_root = (
            open_folder(place, memo) if place else None
            for place in (settings.overlay, settings.image_root)
        )
        self._overlay = Overlay(settings, overlay, self._open)
        self._files: dict[tuple[Folder, str], ShardFile] = {}
        self._descriptions = Descriptions(self._folder)
        self._listing: listing.Listing | None = None
        self._opening = threading.Lock()
        self._failures: dict[str, ShardError] = {}
        self._strays: dict[str, str] = {}

    @property
    def skipped(self) -> dict[str, str]:
        """The files that the latest call of `shards` passed over, each with the reason."""
        return {printable(self._prefix + path): why for path, why in self._strays.items()}

    def shards(self) -> list[Shard]:
        """In sorted order, with `include` applied and `max_source_shards` not."""
        self._descriptions, self._files = Descriptions(self._folder), {}
        found = self._listing = listing.list_source(self._folder, self._settings, self._memo)
        prefix = self._prefix
        strays = listing.strays(found, self._settings, lambda own: self._shard_file(prefix + own))
        self._strays = strays
        captioned = found.captions.keys() - strays.keys()
        sizes = found.sizes | {path: self._shard_file(prefix + path).size for path in captioned}
        if not (paths := sorted(sizes.keys() - strays.keys())):
            raise listing.nothing_to_read(self._settings.source, self.skipped)
        return [
            Shard(
                path=prefix + path,
                config=config_of(prefix + path, self._dataset),
                size=sizes[path],
                dataset=self._dataset,
            )
            for path in paths
        ]

    def skipped_rows(self) -> dict[str, tuple[str, int]]:
        """For each file in `skipped`: its config, and its rows if they fit no layout."""
        found, counts = self._listed(), {}
        for own, why in self._strays.items():
            path = printable(self._prefix + own)
            counted = listing.has_countable_rows(found, own, why)
            rows = self._shard_file(path).rows_without_layout() if counted else 0
            counts[path] = config_of(path, self._dataset), rows
        return counts

    def card(self) -> bytes | None:
        """Its README.md; of a Hub dataset, the repository's."""
        folder = self._folder
        if isinstance(folder, HubFolder):
            folder = HubFolder("/".join(folder.pinned().split("/")[:5]), self._memo)
        try:
            if folder.only_file or (state := folder.entry("README.md")) is None:
                return None
            return folder.read("README.md", 0, state.size) if state.size else None
        except OSError as error:
            raise SourceError(f"The card of {folder.location} cannot be read: {error}.") from error

    def layout_of(self, path: str) -> Layout | None:
        """None for a shard with no rows."""
        return self._shard_file(path).layout()

    def partition_keys(self, path: str, *, read: bool = True) -> list[str] | None:
        """Without `read`, None for a shard of which any byte would have to be read.

        A shard that cannot be read has one key, under which `inspect` reports it.
        """
        self._failures.pop(path, None)
        try:
            file = self._shard_file(path)
            if not (read or file.has_head()):
                return None
            if file.layout():
                self._require_plain_split_name(path)
                if not (read or file.is_outlined()):
                    return None
                return [partition_key(path, n) for n in range(len(file.outline().ranges))]
        except ShardError as error:
            # Were it read on a second try, its first partition would pass for all of it.
            self._failures[path] = error
        return [path]

    def pinned(self) -> dict[str, str]:
        """Each setting that names a Hub dataset, as the URL of the commit that is being read."""
        overlay = self._overlay.folder
        folders = {"source": self._folder, "overlay": overlay, "image_root": self._image_root}
        return {name: f.pinned() for name, f in folders.items() if isinstance(f, HubFolder)}

    def file_digest(self, path: str) -> str:
        return self._shard_file(path).sha256()

    def inspect(self, key: str) -> PartitionFacts:
        path, number = parse_partition_key(key)
        if failure := self._failures.get(path):
            raise failure
        file = self._shard_file(path)
        layout, outline = file.layout(), file.outline()
        if number >= len(outline.ranges):
            raise ShardChanged(path)
        first_row, rows, _ = outline.ranges[number]
        pictures = file.pictures(number).sha256
        return PartitionFacts(
            path=path,
            config=config_of(path, self._dataset),
            dataset=self._dataset,
            size=file.size,
            sha256=_digest(file, number),
            first_row=first_row,
            rows=rows,
            columns=outline.columns,
            layout=layout.name if layout else None,
            picture_root=file.root().name if pictures else None,
            pictures_sha256=pictures,
            description_sha256=file.description,
        )

    def overlay_for(self, facts: PartitionFacts) -> OverlayFacts | None:
        """None for a shard that needs no overlay."""
        return self._overlay.facts_for(facts)

    def verify_overlay(self, facts: PartitionFacts, overlay: OverlayFacts) -> None:
        """Raises `ShardError` unless the two files agree in all three texts on every row."""
        shard, extra = self._same_shard(facts)[0], self._overlay.same_file(facts, overlay)
        self._overlay.require_same_text(shard, extra, facts.rows)

    def rows(
        self,
        facts: PartitionFacts,
        overlay: OverlayFacts | None,
        only: Collection[int] | None = None,
        *,
        all_pictures: bool = True,
    ) -> Iterator[Row]:
        """Rows in order, all from the very bytes that `facts` and `overlay` describe.

        Without `all_pictures`, picture files are neither listed nor checked. That is for a caller
        who wants few of them, and has their digests.
        """
        end = facts.first_row + facts.rows
        numbers = range(facts.first_row, end) if only is None else sorted(set(only))
        shard, number = self._same_shard(facts)
        checked: list[ShardFile | PictureFiles] = [shard]

        def reader(file: ShardFile, number: int, recorded: str | None) -> ReadFile:
            if not all_pictures:
                root = file.root()
                return lambda typed: read_picture(typed, root.look([typed])[typed], file.name)
            pictures = file.pictures(number)
            if pictures.sha256 != recorded:
                raise ShardChanged(f"A picture file of {file.name}")
            checked.append(pictures)
            return pictures.read

        layout, read = shard.layout(), reader(shard, number, facts.pictures_sha256)
        records, borrowed = shard.records(numbers), {}
        if overlay:
            checked.append(extra := self._overlay.same_file(facts, overlay))
            borrowed = dict.fromkeys(overlay.columns, reader(extra, 0, overlay.pictures_sha256))
            records = self._overlay.completed(records, extra.records(numbers), overlay.columns)
        yield from (Row(record, layout, read, borrowed) for record in records if layout)
        for one in checked:
            one.check_unchanged()

    def text_rows(self, facts: PartitionFacts, only: Collection[int]) -> Iterator[Row]:
        """As `rows`, but without the columns of bytes, which hold nearly all of a shard."""
        shard, _ = self._same_shard(facts)
        skipped = [name for name, kind in facts.columns.items() if "binary" in kind]
        records = shard.records(sorted(set(only)), skipped)
        layout = shard.layout()
        return (Row(record, layout, lambda path: b"") for record in records if layout)

    def changed_at(self, key: str) -> float:
        """When a partition's shard, overlay or a picture last changed or went: epoch seconds."""
        path = parse_partition_key(key)[0].removeprefix(self._prefix)
        key = key.removeprefix(self._prefix)
        try:
            state = (self._captions(path) or self._folder).entry(path)
            if state is None:
                folder = self._folder
                return folder.emptied_at(path) if isinstance(folder, LocalFolder) else 0.0
            homes = filter(
                None, {self._image_root, *(h.folder for h in homes_of(self._folder, path))}
            )
            times = [state.changed_at, *(pictures_changed_at(f, key, self._memo) for f in homes)]
            if self._overlay.folder and (its_path := self._overlay.path_for(path)):
                extra = self._overlay.folder.entry(its_path)
                times.append(extra.changed_at if extra else 0.0)
        except OSError as error:
            raise ShardError(f"{path} or its overlay is out of reach: {error}") from error
        return max(times)

    def _listed(self) -> listing.Listing:
        """As at the latest call of `shards`, which a worker never makes."""
        with self._opening:
            if self._listing is None:
                self._listing = listing.list_source(self._folder, self._settings, self._memo)
            return self._listing

    def _captions(self, path: str) -> CaptionLines | None:
        return self._listed().captions.get(path) if path.endswith(CAPTIONS) else None

    def _require_plain_split_name(self, path: str) -> None:
        own, settings = path.removeprefix(self._prefix), self._settings
        if settings.source_splits is not None or settings.layout == Questions.name:
            return
        if (split := held_out_split(own)) and (name := self._listed().doubtful_splits.get(own)):
            raise ShardError(
                f"{path} may or may not be held-out data, going by a word of the name {name!r}. "
                f"Set source_splits=true to send its rows to {split}, or source_splits=false to "
                "ignore all names. Renaming settles it too."
            )

    def _open(self, folder: Folder, path: str, name: str, *more: Any) -> ShardFile:
        """The same object while the file stays the same, so that it is looked at only once."""
        known = self._files.get((folder, path))
        if known and known.is_unchanged():
            return known
        file = ShardFile(folder, path, name, self._settings, self._layouts, self._memo, *more)
        with self._opening:
            if self._files.get((folder, path)) is known:
                self._files[folder, path] = file
            return self._files[folder, path]

    def _shard_file(self, path: str) -> ShardFile:
        own = path.removeprefix(self._prefix)
        more = self._image_root, self._descriptions, self._captions(own)
        return self._open(self._folder, own, path, *more)

    def _same_shard(self, facts: PartitionFacts) -> tuple[ShardFile, int]:
        """The file, and the number that the partition has in it now."""
        file = self._shard_file(facts.path)
        if facts.description_sha256 not in (None, file.description):
            raise ShardChanged(f"The dataset_info.json of {facts.path}")
        for number, (first_row, _, _) in enumerate(file.outline().ranges):
            if first_row == facts.first_row and _digest(file, number) == facts.sha256:
                return file, number
        raise ShardChanged(facts.path)


def _digest(file: ShardFile, number: int) -> str:
    ranges = file.outline().ranges
    return ranges[number][2] if len(ranges) > 1 else file.sha256()
