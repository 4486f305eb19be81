"""The last audit's outcome, left in `scratch/` for Dagster to show."""

from collections.abc import Sequence
from contextlib import suppress

from mm_assets.errors import StoreError
from mm_assets.lineage.audit.faults import Fault
from mm_assets.store.records import WhoAndWhen, seal
from mm_assets.store.store import Store

_NAME = "scratch/audit.json"
_KEPT = 200


class AuditVerdict(WhoAndWhen):
    release: str
    files: int
    count: int
    faults: list[tuple[str, str]]
    """The first of them."""


def verdict_of(release: str, files: int, faults: Sequence[Fault]) -> AuditVerdict:
    first = [(one.name, one.fault) for one in faults[:_KEPT]]
    return AuditVerdict(
        **dict(WhoAndWhen.now()), release=release, files=files, count=len(faults), faults=first
    )


def leave_verdict(store: Store, verdict: AuditVerdict) -> None:
    with suppress(OSError, StoreError):  # A read-only store is audited all the same.
        store.files.write(_NAME, seal(verdict))


def last_verdict(store: Store) -> AuditVerdict | None:
    with suppress(StoreError):
        return store.read_record(AuditVerdict, _NAME)
    return None
