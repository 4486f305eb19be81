"""Only validation tells whether a new row is purged, so no shard outlasts its call without it."""

from collections.abc import Iterator
from contextlib import contextmanager

from mm_assets.lineage.inventory import Inventory
from mm_assets.lineage.takedown.blanking import blank_purged
from mm_assets.pipeline.build import holder_label
from mm_assets.pipeline.steps import validated_rows
from mm_assets.settings import Settings
from mm_assets.store.excluded import read_exclusions
from mm_assets.store.source import SHARDS, read_list, shard_files
from mm_assets.store.store import Store


@contextmanager
def leaving_none_unchecked(settings: Settings, source: str) -> Iterator[None]:
    """Deletes the shards of `source` that the build did not validate, if anything is purged."""
    store = Store(settings.store)
    if not read_exclusions(store).by_sign(purged=True):
        yield
        return
    try:
        yield
    finally:
        with store.files.lock(holder_label("storing rows"), settings.lock_timeout, lambda _: None):
            receipts = Inventory(store).receipts.values()
            blank_purged(store, read_exclusions(store), receipts)
            own = (one for one in receipts if one.spec.stage == validated_rows.NAME)
            checked = {one.spec.inputs["shard"] for one in own}
            files = shard_files(store.files.list(SHARDS))
            for rows in {rows for _, rows in read_list(store, source).shards} - checked:
                for file in files.get(rows, ()):
                    store.files.delete(file.name)
