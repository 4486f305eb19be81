"""Reads all the records of a release and hashes all its files, going on past any damage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from mm_assets.lineage.audit.faults import Faults, blaming
from mm_assets.lineage.catalog import newest_first
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.steps import proof
from mm_assets.store import releases
from mm_assets.store.contract import Contract
from mm_assets.store.formats.tables import read_table
from mm_assets.store.marker import MARKER, marker_bytes
from mm_assets.store.receipts import Receipt
from mm_assets.store.records import FORMAT, FileRef
from mm_assets.store.releases import CURRENT, ContractFile, Provenance, Release
from mm_assets.store.store import Store, receipt_name, references_name
from mm_assets.threads import core_count, map_ahead


@dataclass(frozen=True)
class Evidence:
    """It lacks the receipts and contracts that are damaged, and is then not fit to be checked."""

    store: Store
    release: Release
    provenance: Provenance
    receipts: Mapping[tuple[str, str], Receipt]
    """By stage and key."""
    contracts: Mapping[str, Contract]

    @property
    def proof(self) -> Receipt | None:
        return self.receipts.get((proof.NAME, self.provenance.store_receipts.get(proof.NAME, "")))

    def table(self, file: FileRef, columns: Sequence[str]) -> pa.Table:
        with blaming(file.name):
            # Parquet's reader passes over a column that the file lacks, and `select` does not.
            return read_table(self.store, file, columns).select(columns)


def choose_release(store: Store, wanted: str | None, faults: Faults) -> str | None:
    """Checks `store.json` and `current` on the way. Without `current`, takes the newest release."""
    written = [[marker_bytes(version)] for version in range(1, FORMAT + 1)]
    if (marker := faults.read(MARKER, lambda: [store.read(MARKER)])) and marker not in written:
        faults.add(MARKER, "is missing" if marker == [None] else "is not what a build writes")
    current = faults.read(CURRENT, partial(releases.find_id, store, CURRENT))
    if current:
        records = {releases.release_name(current), releases.provenance_name(current)}
        if records.isdisjoint(store.files.list(releases.RELEASES)):
            faults.add(CURRENT, f"names the release {current}, which the store does not hold")
            current = None
    if wanted in (None, CURRENT, current):
        return current or next((entry.id for entry in newest_first(store)), None)
    return releases.find_id(store, wanted)


def gather(
    store: Store, release_id: str, faults: Faults, progress: Progress | None = None
) -> tuple[Evidence | None, int]:
    """None if one of the release's two records is damaged; and how many files were checked.

    Without `progress` it hashes nothing, and a file is checked only when it is read.
    """
    release = faults.read(
        releases.release_name(release_id), partial(releases.read_release, store, release_id)
    )
    provenance = faults.read(
        releases.provenance_name(release_id), partial(releases.read_provenance, store, release_id)
    )

    def read_receipt(pair: tuple[str, str]) -> Receipt | None:
        return faults.read(receipt_name(*pair), partial(store.receipt, *pair))

    groups = [provenance.store_receipts, *provenance.shard_receipts.values()] if provenance else []
    keys = list({pair for group in groups for pair in group.items()})
    read = zip(keys, map_ahead(read_receipt, keys, _threads(), len(keys)), strict=True)
    receipts = {pair: receipt for pair, receipt in read if receipt}
    checked = 4 + len(keys)  # With `store.json`, `current`, and the two records of the release.
    if progress:
        made = [file for receipt in receipts.values() for file in receipt.outputs.values()]
        ledgers = [*provenance.ledger, *provenance.exclusions] if provenance else []
        files = {*(release.files() if release else made), *ledgers}
        referred, records = referred_files(store, files, faults)
        _hash_files(store, files | referred, faults, progress)
        checked += len(files | referred) + records
    if release is None or provenance is None:
        return None, checked
    contracts = {}
    for kind, file in release.contracts.items():
        if file.name not in faults.offenders:
            with faults.catching(file.name):
                record = store.read_record(ContractFile, file.name)
                contracts[kind] = Contract.model_validate({**record.model_dump(), "details": {}})
    return Evidence(store, release, provenance, receipts, contracts), checked


def referred_files(store: Store, files: set[FileRef], faults: Faults) -> tuple[set[FileRef], int]:
    """What the references of the tables of entries among `files` name; and how many tables."""

    def read(table: FileRef) -> list[FileRef] | None:
        return faults.read(references_name(table), lambda: store.references(table).files())

    tables = [file for file in files if file.name.endswith(".entries.safetensors")]
    found = map_ahead(read, tables, _threads(), len(tables))
    return {file for some in found for file in some or ()}, len(tables)


def _hash_files(store: Store, files: set[FileRef], faults: Faults, progress: Progress) -> None:
    def check(file: FileRef) -> int:
        with faults.catching(file.name):
            digest = store.files.digest(file.name)
            fault = "does not match its digest" if digest else "is missing"
            faults.require(digest == file.sha256, file.name, fault)
        return file.size

    # Largest first, so that no core is left alone with a large file at the end.
    ordered = sorted(files, key=lambda file: -file.size)
    progress.start("audit", sum(file.size for file in ordered), "bytes")
    for size in map_ahead(check, ordered, _threads(), len(ordered)):
        progress.advance(size)
        progress.tick()


def _threads() -> int:
    # More than a few cores' worth, since reads from a bucket mostly wait.
    return max(8, core_count())
