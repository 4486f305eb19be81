"""Reads all the records of a release and hashes all its files, going on past any damage."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import pyarrow as pa

from mm_assets.lineage.audit.faults import Faults, blaming
from mm_assets.lineage.catalog import newest_first
from mm_assets.pipeline.progress import Progress
from mm_assets.settings.datasets import DATASET
from mm_assets.store import releases
from mm_assets.store.formats.tables import read_table
from mm_assets.store.marker import MARKER, export_state, marker_bytes
from mm_assets.store.receipts import Receipt
from mm_assets.store.records import FORMAT, FileRef
from mm_assets.store.releases import CURRENT, Provenance, Release, provenance_name, release_name
from mm_assets.store.source import SHARDS, SOURCE, is_stored, list_name, read_list, shard_files
from mm_assets.store.store import Store, receipt_name, references_name
from mm_assets.threads import core_count, map_ahead

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Evidence:
    """A release's records and tables. Reading one that is damaged raises `Damaged`."""

    store: Store
    release: Release
    provenance: Provenance
    receipts: dict[tuple[str, str], Receipt] = field(default_factory=dict)
    """Those that have been read, by stage and key."""

    def receipt(self, stage: str, partition: str | None = None) -> Receipt:
        """Of that partition, or else of the whole store."""
        made = self.provenance
        key = (made.partition_receipts[partition] if partition else made.store_receipts)[stage]
        if (stage, key) not in self.receipts:
            with blaming(receipt_name(stage, key)):
                self.receipts[stage, key] = self.store.receipt(stage, key)
        return self.receipts[stage, key]

    def table(self, file: FileRef, columns: Sequence[str]) -> pa.Table:
        with blaming(file.name):
            # Parquet's reader passes over a column that the file lacks, and `select` does not.
            return read_table(self.store, file, columns).select(columns)


def each(
    work: Callable[[T], R], items: Collection[T], name: Callable[[T], str], faults: Faults
) -> Iterator[R]:
    """The results, but for items whose work ends in a fault, by default of the file `name`."""

    def attempt(item: T) -> list[R]:
        with faults.catching(name(item)):
            return [work(item)]
        return []

    # More than a few cores' worth, since reads from a bucket mostly wait.
    for results in map_ahead(attempt, items, max(8, core_count()), len(items)):
        yield from results


def choose_release(store: Store, wanted: str | None, faults: Faults) -> str | None:
    """Checks `store.json` and `current` on the way. Without `current`, takes the newest release."""
    with faults.catching(MARKER):
        marker = store.read(MARKER)
        if marker not in {*map(marker_bytes, range(1, FORMAT + 1))} and not export_state(marker):
            faults.add(MARKER, "is missing" if marker is None else "is not what a build writes")
    current = None
    with faults.catching(CURRENT):
        named = releases.find_id(store, CURRENT)
        held = {release_name(named), provenance_name(named)} & {
            *store.files.list(releases.RELEASES)
        }
        fault = f"names the release {named}, which the store does not hold"
        current = named if faults.require(held, CURRENT, fault) else None
    if wanted in (None, CURRENT, current):
        return current or next((entry.id for entry in newest_first(store)), None)
    return releases.find_id(store, wanted)


def gather(
    store: Store, release_id: str, faults: Faults, progress: Progress
) -> tuple[Evidence | None, int]:
    """None if one of the release's two records is damaged; and how many files were checked."""
    release = provenance = None
    with faults.catching(release_name(release_id)):
        release = releases.read_release(store, release_id)
    with faults.catching(provenance_name(release_id)):
        provenance = releases.read_provenance(store, release_id)
    groups = (
        [provenance.store_receipts, *provenance.partition_receipts.values()] if provenance else []
    )
    keys = {pair for group in groups for pair in group.items()}
    read = each(lambda key: (key, store.receipt(*key)), keys, lambda k: receipt_name(*k), faults)
    receipts = dict(read)
    made = [file for receipt in receipts.values() for file in receipt.outputs.values()]
    ledgers = [*provenance.ledger, *provenance.exclusions] if provenance else []
    files = {*(release.files() if release else made), *ledgers}
    files.update(_stored_shards(store, provenance, receipts.values(), faults) if provenance else ())
    referred, records = referred_files(store, files, faults)
    _hash_files(store, files | referred, faults, progress)
    # With `store.json`, `current`, and the two records of the release.
    checked = 4 + len(keys) + len(files | referred) + records
    evidence = Evidence(store, release, provenance, receipts) if release and provenance else None
    return evidence, checked


def _stored_shards(
    store: Store, provenance: Provenance, receipts: Iterable[Receipt], faults: Faults
) -> Iterator[FileRef]:
    """Of rows that came from memory. A store that is handed on has none, and is sound."""
    source = provenance.settings["source"]
    if not is_stored(source) or not (listing := store.files.list(SOURCE)):
        return
    with faults.catching(list_name(source)):
        read_list(store, source)
    files = shard_files(listing)
    for facts in (one.summary for one in receipts if one.spec.stage == "source_shards"):
        if facts["dataset"] == DATASET:
            faults.require(facts["sha256"] in files, f"{SHARDS}/{facts['sha256']}", "is missing")
            yield from files.get(facts["sha256"], ())


def referred_files(store: Store, files: set[FileRef], faults: Faults) -> tuple[set[FileRef], int]:
    """What the references of the tables of entries among `files` name; and how many tables."""
    tables = [file for file in files if file.name.endswith(".entries.safetensors")]
    records = each(store.references, tables, references_name, faults)
    return {file for record in records for file in record.files()}, len(tables)


def _hash_files(store: Store, files: set[FileRef], faults: Faults, progress: Progress) -> None:
    def check(file: FileRef) -> int:
        digest = store.files.digest(file.name)
        fault = "does not match its digest" if digest else "is missing"
        faults.require(digest == file.sha256, file.name, fault)
        return file.size

    # Largest first, so that no core is left alone with a large file at the end.
    ordered = sorted(files, key=lambda file: -file.size)
    progress.start("audit", sum(file.size for file in ordered), "bytes")
    for size in each(check, ordered, lambda file: file.name, faults):
        progress.advance(size)
        progress.tick()
