"""Checks a release against its digests."""

from dataclasses import dataclass

from mm_assets.corpus.threads import core_count, map_ahead
from mm_assets.store import releases
from mm_assets.store.records import Damaged
from mm_assets.store.store import Store


@dataclass(frozen=True)
class Fault:
    name: str
    fault: str


@dataclass(frozen=True)
class AuditReport:
    release: str | None
    faults: tuple[Fault, ...]
    files_checked: int
    source: str
    model: str

    @property
    def passed(self) -> bool:
        return not self.faults


def audit(store: str, release: str | None = None, *, deep: bool = False) -> AuditReport:
    """Raises `StoreError` only if there is no such store or release. Damage is in the report."""
    opened = Store.existing(store)
    try:
        release_id = releases.find_id(opened, release)
        files = releases.read_release(opened, release_id).files()
    except Damaged as damage:
        return AuditReport(None, (Fault(damage.name, damage.fault),), 0, "unknown", "unknown")
    digests = map_ahead(opened.files.digest, [f.name for f in files], core_count(), len(files))
    faults = [
        Fault(file.name, "does not match its digest" if digest else "is missing")
        for file, digest in zip(files, digests, strict=True)
        if digest != file.sha256
    ]
    if deep:
        faults.append(Fault("deep", "could not be run"))
    return AuditReport(release_id, tuple(faults), len(files), "unknown", "unknown")
