"""Reads all the records of a release and hashes all its files, going on past any damage."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from mm_assets.lineage.audit.faults import Faults
from mm_assets.lineage.catalog import newest_first
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.steps import proof
from mm_assets.store import releases
from mm_assets.store.contract import Contract
from mm_assets.store.marker import MARKER, marker_bytes
from mm_assets.store.receipts import Receipt
from mm_assets.store.records import FORMAT, FileRef
from mm_assets.store.releases import CURRENT, ContractFile, Provenance, Release
from mm_assets.store.store import Store, receipt_name
from mm_assets.threads import core_count, map_ahead


@dataclass(frozen=True)
class Evidence:
    """What is damaged is None or left out, and has been reported: later checks pass over it."""

    store: Store
    release_id: str
    release: Release | None
    provenance: Provenance | None
    receipts: Mapping[tuple[str, str], Receipt]
    """By stage and key."""
    contracts: Mapping[str, Contract]
    intact: frozenset[FileRef]
    files_checked: int

    @property
    def proof(self) -> Receipt | None:
        """Format 1 has none."""
        return next((one for (stage, _), one in self.receipts.items() if stage == proof.NAME), None)

    def has(self, *files: FileRef) -> bool:
        return self.intact.issuperset(files)


def receipt_keys(provenance: Provenance) -> list[tuple[str, str]]:
    groups = [provenance.store_receipts, *provenance.shard_receipts.values()]
    return list(dict.fromkeys(pair for group in groups for pair in group.items()))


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


def gather(store: Store, release_id: str, faults: Faults, progress: Progress | None) -> Evidence:
    """Without `progress` it hashes nothing, and a file is checked only when it is read."""
    release = faults.read(
        releases.release_name(release_id), partial(releases.read_release, store, release_id)
    )
    provenance = faults.read(
        releases.provenance_name(release_id), partial(releases.read_provenance, store, release_id)
    )

    def read_receipt(pair: tuple[str, str]) -> Receipt | None:
        return faults.read(receipt_name(*pair), partial(store.receipt, *pair))

    keys = receipt_keys(provenance) if provenance else []
    read = zip(keys, map_ahead(read_receipt, keys, _threads(), len(keys)), strict=True)
    receipts = {pair: receipt for pair, receipt in read if receipt}
    made = [file for receipt in receipts.values() for file in receipt.outputs.values()]
    ledgers = [*provenance.ledger, *provenance.exclusions] if provenance else []
    files = {*(release.files() if release else made), *ledgers}
    intact = _hash_files(store, files, faults, progress) if progress else frozenset(files)
    contracts = {}
    for kind, file in release.contracts.items() if release else ():
        reader = partial(store.read_record, ContractFile, file.name)
        if file in intact and (record := faults.read(file.name, reader)):
            with faults.parsing(file.name):
                contracts[kind] = Contract.model_validate({**record.model_dump(), "details": {}})
    # `store.json`, `current`, and the two records of the release.
    checked = 4 + len(keys) + len(files)
    return Evidence(store, release_id, release, provenance, receipts, contracts, intact, checked)


def _hash_files(
    store: Store, files: Iterable[FileRef], faults: Faults, progress: Progress
) -> frozenset[FileRef]:
    def is_intact(file: FileRef) -> bool:
        digest = store.files.digest(file.name)
        fault = "does not match its digest" if digest else "is missing"
        return faults.require(digest == file.sha256, file.name, fault)

    def check(file: FileRef) -> bool | None:
        return faults.read(file.name, partial(is_intact, file))

    # Largest first, so that no core is left alone with a large file at the end.
    ordered = sorted(files, key=lambda file: -file.size)
    intact = set()
    progress.start("audit", sum(file.size for file in ordered), "bytes")
    verdicts = map_ahead(check, ordered, _threads(), len(ordered))
    for file, verdict in zip(ordered, verdicts, strict=True):
        if verdict:
            intact.add(file)
        progress.advance(file.size)
        progress.tick()
    return frozenset(intact)


def _threads() -> int:
    # More than a few cores' worth, since reads from a bucket mostly wait.
    return max(8, core_count())
