"""The releases that a store holds, damaged ones included."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from mm_assets.store import releases
from mm_assets.store.records import Damaged
from mm_assets.store.releases import Provenance, Release
from mm_assets.store.store import Store, receipt_name


@dataclass(frozen=True)
class Listed:
    """A record that is damaged is None."""

    id: str
    release: Release | None
    provenance: Provenance | None
    published_at: datetime
    """The last time: a build that goes back to earlier content publishes its release again."""

    @property
    def records(self) -> list[str]:
        return [releases.release_name(self.id), releases.provenance_name(self.id)]

    @property
    def receipts(self) -> set[str]:
        one = self.provenance
        groups = [one.store_receipts, *one.partition_receipts.values()] if one else []
        return {receipt_name(*pair) for group in groups for pair in group.items()}

    @property
    def partial(self) -> bool:
        if self.release:
            return self.release.partial
        return bool(self.provenance and self.provenance.summary["partial"])


@dataclass(frozen=True)
class ReleaseSummary:
    """A figure that only a damaged record holds is None."""

    release: str
    current: bool
    partial: bool
    damaged: bool
    published_at: datetime
    rows: int | None
    rejected: int | None
    shards: int | None
    bytes: int | None
    model: str | None


def newest_first(store: Store) -> list[Listed]:
    entries = store.files.list(releases.RELEASES)
    found = []
    for release_id in releases.release_ids(store):
        release = provenance = None
        with suppress(Damaged, OSError):
            release = releases.read_release(store, release_id)
        with suppress(Damaged, OSError):
            provenance = releases.read_provenance(store, release_id)
        if provenance:
            found.append(Listed(release_id, release, provenance, provenance.run_info.finished_at))
        elif entry := entries.get(releases.release_name(release_id)):
            written = datetime.fromtimestamp(entry.modified, UTC)
            found.append(Listed(release_id, release, None, written))
    return sorted(found, key=lambda listed: listed.published_at, reverse=True)


def list_releases(store: str) -> list[ReleaseSummary]:
    """Newest first."""
    opened, current = Store.existing(store), None
    with suppress(Damaged):
        current = releases.current_id(opened)
    return [_summarise(listed, listed.id == current) for listed in newest_first(opened)]


def _summarise(listed: Listed, current: bool) -> ReleaseSummary:
    release, provenance = listed.release, listed.provenance
    summary = provenance.summary if provenance else {}
    return ReleaseSummary(
        release=listed.id,
        current=current,
        partial=listed.partial,
        damaged=release is None or provenance is None,
        published_at=listed.published_at,
        rows=summary.get("rows"),
        rejected=summary.get("rejected"),
        shards=len({one.shard for one in release.partitions}) if release else None,
        bytes=sum(file.size for file in set(release.files())) if release else None,
        model=provenance.settings["model"] if provenance else None,
    )
