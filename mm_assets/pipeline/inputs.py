"""What a build reads: its settings, its store, its source and its model."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

from mm_assets.encoders.family import WORKED_OUT
from mm_assets.encoders.model import Model
from mm_assets.io.listings import Listings
from mm_assets.pipeline.matching.evaluation import EvalSets
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.undecodable import all_notes
from mm_assets.settings import Settings
from mm_assets.sources.credits import credit_of
from mm_assets.sources.facts import OverlayFacts, PartitionFacts, Shard
from mm_assets.sources.identity import parse_partition_key, partition_key
from mm_assets.sources.rows import Row
from mm_assets.sources.source import Source
from mm_assets.store.contract import Contract
from mm_assets.store.description import Credit
from mm_assets.store.excluded import read_exclusions
from mm_assets.store.exclusions import Exclusions
from mm_assets.store.receipts import Receipt
from mm_assets.store.records import FileRef
from mm_assets.store.releases import readable_current
from mm_assets.store.store import Store
from mm_assets.store.upgrade.sources import drawn_shards
from mm_assets.threads import core_count, map_ahead


class Inputs:
    new_rows = True
    """Whether there may be rows to place, whose copies must be looked for in the source."""

    def __init__(
        self,
        settings: Settings,
        *,
        fetch: bool = True,
        store: Store | None = None,
        progress: Progress | None = None,
    ) -> None:
        """Without `fetch`, a contract that needs weights from the Hub is left unknown."""
        self.settings, self.progress = settings, progress or Progress()
        self.store = store or Store(settings.store)
        self.listings = Listings.lent_or_new()
        self.source = Source(settings, self.store.files.memo, self.listings)
        self.model = Model(settings, self.store.files.memo)
        self.eval_sets = EvalSets(settings, self.store.files.memo, self.listings)
        self.chosen: dict[str, Any] = {}
        """The latest selection of samples, by what it was made from."""
        self.clip_notes = cache(partial(all_notes, self.store))
        """On clips that do not decode. They are listed once for all partitions."""
        self._fetch = fetch
        self._contracts: dict[str, Contract | None] = {}

    @cached_property
    def listed_shards(self) -> list[Shard]:
        return self.source.shards()

    @property
    def shards(self) -> list[Shard]:
        return self.listed_shards[: self.settings.max_source_shards]

    @cached_property
    def partitions(self) -> list["PartitionState"]:
        """With no receipts yet. A shard that may be cut is read through, unless it is known."""

        def partitions(shard: Shard) -> list[PartitionState]:
            return [
                PartitionState(shard, n)
                for n in range(len(self.source.partition_keys(shard.path) or ()))
            ]

        found = []
        self.progress.start("reading", len(self.shards), "shards")
        for some in map_ahead(partitions, self.shards, core_count(), 4 * core_count()):
            found += some
            self.progress.advance(1)
            self.progress.tick()
        return found

    @cached_property
    def pinned_settings(self) -> Settings:
        """With Hub names tied to commits and defaults worked out, for another process."""
        defaults = self.model.family.settings.pick(*WORKED_OUT)
        places = self.source.pinned() | self.eval_sets.pinned() | self.model.pinned()
        return self.settings.model_copy(update=places | defaults)

    @cached_property
    def exclusions(self) -> Exclusions:
        return read_exclusions(self.store)

    @cached_property
    def drawn_shards(self) -> set[str]:
        """Those that the current release keeps from being held out by their names."""
        current = readable_current(self.store)
        return drawn_shards(current[0].partitions if current else ())

    @cached_property
    def credits(self) -> dict[str, Credit]:
        sources, memo = self.source.datasets.items(), self.store.files.memo
        return {name: credit_of(self.settings, name, source, memo) for name, source in sources}

    def cut_shards(self, partitions: Sequence["PartitionState"]) -> dict[str, str]:
        """The digest of each shard that has several partitions."""
        paths = (partition.shard.path for partition in partitions if partition.number == 1)
        return {path: self.source.file_digest(path) for path in paths}

    @property
    def contract_kinds(self) -> tuple[str, ...]:
        return ("tokenizer", "encoder", *self.settings.scorers)

    def known_contract(self, kind: str) -> Contract | None:
        if kind not in self._contracts:
            self._contracts[kind] = self.model.contract(kind, self._fetch)
        return self._contracts[kind]

    def contract(self, kind: str) -> Contract:
        contract = self.known_contract(kind)
        assert contract is not None, f"the {kind} contract needs weights that were not fetched"
        return contract


@dataclass(frozen=True)
class PartitionState:
    """The receipts that one partition has so far, by stage."""

    shard: Shard
    number: int = 0
    """Among the shard's partitions."""
    receipts: Mapping[str, Receipt] = field(default_factory=dict)
    left_out: tuple[int, ...] = ()
    """The indexes of the samples that are known to need no features."""

    @classmethod
    def recorded(cls, key: str, receipts: Mapping[str, Receipt]) -> "PartitionState":
        return cls(
            Shard(**receipts["source_shards"].summary), parse_partition_key(key)[1], receipts
        )

    @property
    def key(self) -> str:
        return partition_key(self.shard.path, self.number)

    def extended(self, receipt: Receipt) -> "PartitionState":
        return replace(self, receipts={**self.receipts, receipt.spec.stage: receipt})

    @property
    def facts(self) -> PartitionFacts:
        return PartitionFacts(**self.receipts["source_shards"].summary)

    @property
    def overlay(self) -> OverlayFacts | None:
        summary = self.receipts["graph_overlay"].summary
        return OverlayFacts(**summary) if summary else None

    def files(self) -> Iterator[tuple[str, FileRef]]:
        for receipt in self.receipts.values():
            yield from receipt.outputs.items()

    def rows(self, source: Source, only: Collection[int] | None = None) -> Iterator[Row]:
        return source.rows(self.facts, self.overlay, only)

    def file(self, name: str) -> FileRef:
        return dict(self.files())[name]
