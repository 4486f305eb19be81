"""Takes purged rows out of the shards that a store keeps for `build`.

A blanked row keeps its place and its digest. The exclusion learns that digest first, so that the
row is blanked as it is stored if it is ever given again. A purged file that no sample was made
from, as in a field that is not read, is erased alone.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial

from mm_assets.pipeline.steps import validated_rows
from mm_assets.settings import Settings
from mm_assets.sources.memory.erasing import Eraser, write_erased
from mm_assets.sources.memory.shards import unblanked, write_blanked
from mm_assets.store.excluded import rows_of
from mm_assets.store.exclusions import Exclusion, Exclusions
from mm_assets.store.receipts import Receipt
from mm_assets.store.records import Damaged, FileRef
from mm_assets.store.releases import readable_current
from mm_assets.store.source import SHARDS, keep_shard, shard_files
from mm_assets.store.store import Store


def blank_purged(store: Store, exclusions: Exclusions, receipts: Iterable[Receipt]) -> None:
    """Those that the `receipts` of `validated_rows` list as purged."""
    for rows, file, held in holding_purged(store, exclusions, receipts):
        if held is None:  # Nobody can read it, so nothing else is lost.
            store.files.delete(file.name)
            continue
        exclusions.add_purge(exclusions.active[by].knowing([row]) for row, by in held.items())
        exclusions.save()
        with store.temporary() as path:
            write_blanked(path, store.files.fetch(file), held)
            keep_shard(store, rows, path, [file])


def holding_purged(
    store: Store, exclusions: Exclusions, receipts: Iterable[Receipt]
) -> Iterator[tuple[str, FileRef, dict[str, str] | None]]:
    """Each such shard's digest, its file, and the exclusion of each such row, by the row's digest.

    The last is None for a damaged file.
    """
    purged: dict[str, dict[int, str]] = defaultdict(dict)
    listing = [r for r in receipts if r.spec.stage == validated_rows.NAME and "purged" in r.outputs]
    files = shard_files(store.files.list(SHARDS)) if listing else {}
    for receipt in (one for one in listing if one.spec.inputs["shard"] in files):
        with suppress(Damaged):
            for row in rows_of(store, receipt.outputs, "purged"):
                if (by := exclusions.active.get(row["detail"])) and by.purged:
                    purged[receipt.spec.inputs["shard"]][row["row"]] = by.digest
    for rows, file in [(shard, one) for shard in purged for one in files[shard]]:
        if not store.files.holds(file):
            yield rows, file, None
        elif held := unblanked(store.files.fetch(file), purged[rows]):
            yield rows, file, {digest: purged[rows][number] for number, digest in held.items()}


def erase_purged(store: Store, exclusions: Exclusions) -> None:
    for rows, file, found in holding_files(store, exclusions.by_digest(purged=True)):
        if found:
            with store.temporary() as path:
                write_erased(path, store.files.fetch(file), found, exclusions)
                keep_shard(store, rows, path, [file])


def holding_files(
    store: Store, excluded: Mapping[str, Exclusion]
) -> Iterator[tuple[str, FileRef, dict[str, Exclusion] | None]]:
    """Each shard that has an excluded image or clip in any field, as `holding_purged` gives it."""
    if not (files := shard_files(store.files.list(SHARDS))):
        return
    current = readable_current(store)
    settings = current[1].as_settings(store.location) if current else Settings()
    eraser = Eraser(excluded, settings, store.files.memo)
    for rows, file in [(shard, one) for shard in files for one in files[shard]] if eraser else ():
        if not store.files.holds(file):
            yield rows, file, None
        elif found := eraser.find(file.sha256, partial(store.files.fetch, file)):
            yield rows, file, found
