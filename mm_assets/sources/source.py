"""Every dataset of the settings, read as one source: its shards, their partitions and rows."""

import io
from collections.abc import Collection, Iterator
from typing import Any, BinaryIO

from mm_assets.errors import SettingsError, ShardChanged, ShardError, SourceError
from mm_assets.io.digests import Memo
from mm_assets.io.listings import Listings
from mm_assets.settings import Settings
from mm_assets.sources.dataset import Dataset
from mm_assets.sources.facts import OverlayFacts, PartitionFacts, Shard
from mm_assets.sources.identity import dataset_of, parse_partition_key, partition_key
from mm_assets.sources.layouts.base import Layout
from mm_assets.sources.overlay import Overlay, overlay_of
from mm_assets.sources.pictures.files import PictureFiles, open_clip, open_picture
from mm_assets.sources.rows import OpenFile, Row
from mm_assets.sources.shard_file import ShardFile


class Source:
    """Making one touches neither disk nor network. Several threads may share one."""

    def __init__(self, settings: Settings, memo: Memo, listings: Listings | None = None) -> None:
        self._settings = settings
        self.datasets = {
            n: Dataset(n, settings.of(n), memo, listings) for n in settings.dataset_names
        }
        self._failures: dict[str, ShardError] = {}

    def shards(self) -> list[Shard]:
        """In sorted order, with `include` applied and `max_source_shards` not."""
        found = [shard for dataset in self.datasets.values() for shard in dataset.shards()]
        for shard in found:
            other = shard.config if shard.config in self.datasets else shard.dataset
            if {other, dataset_of(shard.path, self.datasets)} != {shard.dataset}:
                raise SettingsError(
                    f"A dataset is named like the start of {shard.path}. Give it another name."
                )
        return sorted(found, key=lambda shard: self.datasets[shard.dataset].rank(shard.path))

    @property
    def skipped(self) -> dict[str, str]:
        """The files that the latest call of `shards` passed over, each with the reason."""
        return {path: why for one in self.datasets.values() for path, why in one.skipped.items()}

    def skipped_rows(self) -> dict[str, tuple[str, int]]:
        """For each file in `skipped`: its config, and its rows if they fit no layout."""
        return {p: one.count(p) for one in self.datasets.values() for p in one.skipped}

    def pinned(self) -> dict[str, Any]:
        """The settings that name the commits of Hub datasets that are being read."""
        return self._settings.moved({name: one.pinned() for name, one in self.datasets.items()})

    def layout_of(self, path: str) -> Layout | None:
        """None for a shard with no rows."""
        return self.file(path).layout()

    def file_digest(self, path: str) -> str:
        return self.file(path).sha256()

    def partition_keys(self, path: str, *, read: bool = True) -> list[str] | None:
        """Without `read`, None for a shard of which any byte would have to be read.

        A shard that cannot be read has one key, under which `inspect` reports it.
        """
        self._failures.pop(path, None)
        try:
            file = self.file(path)
            if not (read or file.is_outlined()):
                return None
            if file.layout():
                self._dataset(path).require_plain_split_name(path)
                self._dataset(path).require_replies(path)
            return [partition_key(path, n) for n in range(len(file.outline().ranges))]
        except ShardError as error:
            # Were it read on a second try, its first partition would pass for all of it.
            self._failures[path] = error
            return [path]

    def inspect(self, key: str) -> PartitionFacts:
        path, number = parse_partition_key(key)
        if failure := self._failures.get(path):
            raise failure
        file = self.file(path)
        layout, outline = file.layout(), file.outline()
        if number >= len(outline.ranges):
            raise ShardChanged(path)
        first_row, rows, _ = outline.ranges[number]
        pictures = file.pictures(number).sha256
        return PartitionFacts(
            **vars(self._dataset(path).shard(path, file.size)),
            sha256=file.partition_digest(number),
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
        return overlay_of(self._dataset(facts.path), facts)

    def verify_overlay(self, facts: PartitionFacts, overlay: OverlayFacts) -> None:
        """Raises `ShardError` unless the two files agree in all three texts on every row."""
        shard, _ = self._same_shard(facts)
        Overlay(self._dataset(facts.path), facts, overlay).require_same_text(shard, facts.rows)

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

        def opener(file: ShardFile, number: int, recorded: str | None) -> OpenFile:
            if not all_pictures:
                root = file.root()

                def open_unchecked(typed: str, as_clip: bool = False) -> BinaryIO:
                    found = root.look([typed])[typed]
                    if as_clip:
                        return open_clip(found, file.name, {})
                    return open_picture(found, file.name)

                return open_unchecked
            pictures = file.pictures(number)
            if pictures.sha256 != recorded:
                raise ShardChanged(f"A picture file of {file.name}")
            checked.append(pictures)
            return pictures.open

        layout, open_file = shard.layout(), opener(shard, number, facts.pictures_sha256)
        records, borrowed = shard.records(numbers), {}
        if overlay:
            extra = Overlay(self._dataset(facts.path), facts, overlay)
            checked.append(extra.file)
            open_extra = opener(extra.file, 0, overlay.pictures_sha256)
            borrowed = dict.fromkeys(overlay.columns, open_extra)
            records = extra.completed(shard, numbers)
        yield from (Row(record, layout, open_file, borrowed) for record in records if layout)
        for one in checked:
            one.check_unchanged()

    def text_rows(self, facts: PartitionFacts, only: Collection[int]) -> Iterator[Row]:
        """As `rows`, but without the columns of bytes, which hold nearly all of a shard."""
        shard, _ = self._same_shard(facts)
        skipped = [name for name, kind in facts.columns.items() if "binary" in kind]
        records, layout = shard.records(sorted(set(only)), skipped), shard.layout()
        return (Row(record, layout, lambda *_: io.BytesIO()) for record in records if layout)

    def changed_at(self, key: str) -> float:
        """When a partition's shard, overlay or a picture last changed or went: epoch seconds.

        It is 0 for a partition whose dataset has left the settings.
        """
        dataset = self.datasets.get(dataset_of(key, self.datasets))
        return dataset.changed_at(key) if dataset else 0.0

    def _dataset(self, path: str) -> Dataset:
        if (dataset := self.datasets.get(dataset_of(path, self.datasets))) is None:
            raise SourceError(f"{path} is in none of the datasets {', '.join(self.datasets)}.")
        return dataset

    def file(self, path: str) -> ShardFile:
        dataset = self._dataset(path)
        return dataset.file(path.removeprefix(dataset.prefix))

    def _same_shard(self, facts: PartitionFacts) -> tuple[ShardFile, int]:
        """The file, and the number that the partition has in it now."""
        file = self.file(facts.path)
        if facts.description_sha256 not in (None, file.description):
            raise ShardChanged(f"The dataset_info.json of {facts.path}")
        for number, (first_row, _, _) in enumerate(file.outline().ranges):
            if first_row == facts.first_row and file.partition_digest(number) == facts.sha256:
                return file, number
        raise ShardChanged(facts.path)
