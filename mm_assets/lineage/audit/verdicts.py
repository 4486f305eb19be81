"""The last audit's outcome, left in `scratch/` for Dagster to show."""

from contextlib import suppress

from mm_assets.errors import StoreError
from mm_assets.store.records import WhoAndWhen, seal
from mm_assets.store.store import Store

_NAME = "scratch/audit.json"


class AuditVerdict(WhoAndWhen):
    release: str
    files: int
    count: int
    faults: list[tuple[str, str]]
    """The first of them."""


def leave_verdict(store: Store, verdict: AuditVerdict) -> None:
    with suppress(OSError, StoreError):  # A read-only store is audited all the same.
        store.files.write(_NAME, seal(verdict))


def last_verdict(store: Store) -> AuditVerdict | None:
    with suppress(StoreError):
        return store.read_record(AuditVerdict, _NAME)
    return None
