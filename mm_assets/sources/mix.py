"""Every dataset of the settings, read as one source."""

from collections.abc import Collection, Iterator
from typing import Any

from mm_assets.errors import SettingsError, SourceError
from mm_assets.io.digests import Memo
from mm_assets.settings import Settings
from mm_assets.sources.facts import OverlayFacts, PartitionFacts, Shard
from mm_assets.sources.identity import dataset_of
from mm_assets.sources.layouts.base import Layout
from mm_assets.sources.rows import Row
from mm_assets.sources.source import Source


class Mix:
    def __init__(self, settings: Settings, memo: Memo) -> None:
        self._settings = settings
        self.datasets = {n: Source(settings.of(n), memo, n) for n in settings.dataset_names}

    def of(self, key: str) -> Source:
        """The dataset that a shard or a partition belongs to."""
        if (source := self.datasets.get(dataset_of(key, self.datasets))) is None:
            raise SourceError(f"{key} is in none of the datasets {', '.join(self.datasets)}.")
        return source

    def shards(self) -> list[Shard]:
        found = [shard for source in self.datasets.values() for shard in source.shards()]
        for shard in found:
            other = shard.config if shard.config in self.datasets else shard.dataset
            if {other, dataset_of(shard.path, self.datasets)} != {shard.dataset}:
                raise SettingsError(
                    f"A dataset is named like the start of {shard.path}. Give it another name."
                )
        return sorted(found, key=lambda shard: shard.path)

    @property
    def skipped(self) -> dict[str, str]:
        return {path: why for one in self.datasets.values() for path, why in one.skipped.items()}

    def skipped_rows(self) -> dict[str, tuple[str, int]]:
        return {p: row for one in self.datasets.values() for p, row in one.skipped_rows().items()}

    def pinned(self) -> dict[str, Any]:
        """The settings that name the commits of Hub datasets that are being read."""
        return self._settings.moved({name: one.pinned() for name, one in self.datasets.items()})

    def layout_of(self, path: str) -> Layout | None:
        return self.of(path).layout_of(path)

    def partition_keys(self, path: str, *, read: bool = True) -> list[str] | None:
        return self.of(path).partition_keys(path, read=read)

    def inspect(self, key: str) -> PartitionFacts:
        return self.of(key).inspect(key)

    def overlay_for(self, facts: PartitionFacts) -> OverlayFacts | None:
        return self.of(facts.path).overlay_for(facts)

    def rows(
        self,
        facts: PartitionFacts,
        overlay: OverlayFacts | None,
        only: Collection[int] | None = None,
        *,
        all_pictures: bool = True,
    ) -> Iterator[Row]:
        return self.of(facts.path).rows(facts, overlay, only, all_pictures=all_pictures)

    def changed_at(self, key: str) -> float:
        """0 for a partition whose dataset has left the settings."""
        source = self.datasets.get(dataset_of(key, self.datasets))
        return source.changed_at(key) if source else 0.0
