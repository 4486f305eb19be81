"""The one way from a row of the index to its sample, which checks every byte that it gives out."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from mm_assets.errors import MMAssetsError, StoreError
from mm_assets.reader.maps import Maps
from mm_assets.reader.partition import MappedPartition
from mm_assets.sources.identity import split_score
from mm_assets.store.contract import Contract
from mm_assets.store.formats.index import Index
from mm_assets.store.formats.tables import SPLITS
from mm_assets.store.records import Damaged
from mm_assets.store.releases import Release
from mm_assets.store.store import Store


class CheckedSamples:
    def __init__(
        self,
        store: Store,
        release: Release,
        contracts: Mapping[str, Contract],
        index: Index,
        split: str | None,
    ) -> None:
        self._store, self._release, self._index, self._split = store, release, index, split
        self._maps = Maps(store, release, contracts)

    def item(self, row: int) -> dict[str, Any]:
        with self._naming_damage([row]):
            partition, within, _ = self._find(row)
            item = partition.item(within)
            partition.check_features(within)
            item["split"] = SPLITS[self._index.splits.item(row)]
        item["split_score"] = split_score(item["group_id"])
        return item

    def views(self, rows: Sequence[int]) -> list[dict[str, Any]]:
        with self._naming_damage(rows):
            found = list(map(self._find, rows))
            views = [partition.view(within, sample_id) for partition, within, sample_id in found]
            # Last, when the disk has been asked for the features of the whole batch.
            for partition, within, _ in found:
                partition.check_features(within)
        return views

    def _find(self, row: int) -> tuple[MappedPartition, int, str]:
        """The index was hashed when it was opened. Later damage makes it disagree with the rest."""
        index = self._index
        if self._split and SPLITS[index.splits.item(row)] != self._split:
            raise LookupError(f"Row {row} of the index is not in {self._split}.")
        (number, within), sample_id = index.places[row].tolist(), index.ids.item(row).decode()
        partition = self._maps[number]
        partition.check_tokens(within, sample_id)
        return partition, within, sample_id

    @contextmanager
    def _naming_damage(self, rows: Sequence[int]) -> Iterator[None]:
        """Damage to a header or an offset can raise anything. The digests say whose fault it is."""
        try:
            yield
        except Exception as error:
            if isinstance(error, MMAssetsError) and not isinstance(error, Damaged):
                raise
            if (damage := self._damage(rows, error)) is None:
                raise
            self._maps.close()  # A repair makes a new file, which the old map would not show.
            copied = " If only its local copy was damaged, the next read downloads it again."
            # Not `Damaged` itself, which a loader's worker cannot hand on.
            raise StoreError(
                f"{self._store.location}/{damage.name} is damaged: it {damage.fault}. Run "
                '"mm-assets build" again to repair it, or restore it from a backup.'
                + (copied if self._store.copy else "")
            ) from error

    def _damage(self, rows: Sequence[int], error: Exception) -> Damaged | None:
        """Hashing a damaged file also tells the next build to repair it."""
        known = error if isinstance(error, Damaged) else None
        try:
            if index := self._release.attachments.get("index"):
                self._store.checked(index)
            for number in set(self._index.places[list(rows), 0].tolist()):
                for file in self._release.partitions[number].files.values():
                    if file.name == known.name if known else file.name.endswith(".safetensors"):
                        self._store.checked(file)
        except Damaged as damage:
            return damage
        return known
