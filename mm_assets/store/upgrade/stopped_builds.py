"""Formats 1 and 2 had no draft release, so their files must tell whether a build was stopped."""

from contextlib import suppress

from mm_assets.store.last_build import LAST_ATTEMPT, LAST_BUILD
from mm_assets.store.receipts import Receipt
from mm_assets.store.records import Damaged
from mm_assets.store.releases import Provenance, readable_provenances
from mm_assets.store.store import RECEIPTS, Store, receipt_name
from mm_assets.store.upgrade.packs import UNFINISHED


def left_unfinished(store: Store) -> bool:
    """Whether a build may have been stopped since a release of the whole source was published."""
    attempt, published = store.read(LAST_ATTEMPT) or b"", readable_provenances(store)
    if attempt.startswith((b"format = 1", b"format = 2")) and attempt != store.read(LAST_BUILD):
        return True
    ends = (one.run_info.finished_at.timestamp() for one in filter(_is_whole, published))
    since = max(ends, default=0)
    times = [pack.modified for pack in store.files.list(UNFINISHED).values()]
    groups = (
        g for one in published for g in (one.store_receipts, *one.partition_receipts.values())
    )
    released = {receipt_name(*pair) for group in groups for pair in group.items()}
    for name in store.files.list(RECEIPTS).keys() - released:
        with suppress(Damaged):
            times.append(store.read_record(Receipt, name).run_info.finished_at.timestamp())
    return any(when > since for when in times)


def _is_whole(provenance: Provenance) -> bool:
    datasets = [provenance.settings, *provenance.settings.get("datasets", {}).values()]
    return not provenance.summary["partial"] and not any(one.get("include") for one in datasets)
