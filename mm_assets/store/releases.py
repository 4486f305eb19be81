"""Releases, the provenance kept beside each, and the `current` pointer."""

import re
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from pydantic import Field

from mm_assets.errors import StoreError
from mm_assets.io.digests import digest_json
from mm_assets.settings import Settings
from mm_assets.settings.datasets import DATASET, NOT_INHERITED
from mm_assets.store.contract import Contract
from mm_assets.store.description import Credit, Description
from mm_assets.store.pins import pinned
from mm_assets.store.receipts import RunInfo, TaskSpec
from mm_assets.store.records import FORMAT, Damaged, FileRef, StoreRecord, seal
from mm_assets.store.store import Store
from mm_assets.store.upgrade.format_1 import upgrade_release
from mm_assets.store.upgrade.tables import upgrade_columns
from mm_assets.store.withdrawals import refuse_withdrawn

CURRENT = "current"
RELEASES = "releases"
_ID = re.compile(r"[0-9a-f]{16}")


class ContractFile(StoreRecord):
    kind: str
    identity: dict[str, Any]


class Partition(StoreRecord):
    key: str
    shard: str
    config: str
    dataset: str = DATASET
    layout: str | None
    first_row: int = 0
    rows: int
    """Rejected ones included."""
    source_split: str | None = None
    """The held-out split that its shard's name puts it in."""
    files: dict[str, FileRef]


class Release(StoreRecord):
    """Content alone, so that the same content is the same release."""

    id: str = Field(default="", exclude=True)
    format: int = Field(default=FORMAT, exclude=True)
    """That it was written in. It is read as the newest."""
    partial: bool
    description: Description
    contracts: dict[str, FileRef]
    partitions: list[Partition]
    manifest: FileRef
    rejects: FileRef
    datasets: dict[str, Credit] = {DATASET: Credit()}  # noqa: RUF012 (pydantic copies defaults)
    attachments: dict[str, FileRef] = {}  # noqa: RUF012 (pydantic copies defaults)
    """Further files of the whole release, which the audit hashes and `gc` keeps."""

    def identified(self) -> "Release":
        return self.model_copy(update={"id": _id_of(self.model_dump(mode="json"))})

    def files(self) -> list[FileRef]:
        own = [file for part in self.partitions for file in part.files.values()]
        whole = [self.manifest, self.rejects, *self.attachments.values()]
        return [*self.contracts.values(), *whole, *own]


class Provenance(StoreRecord):
    """The receipt of a release. Reaching the same content by another way writes it anew."""

    release: str
    spec: TaskSpec = Field(validation_alias="work", serialization_alias="work")
    run_info: RunInfo = Field(validation_alias="maker", serialization_alias="maker")
    created_at: datetime
    """When the release was first published; `run_info` has the latest time."""
    settings: dict[str, Any]
    """All of them, with Hub locations pinned to the commits that were read."""
    contracts: dict[str, Contract]
    store_receipts: dict[str, str]
    """Stage to key."""
    partition_receipts: dict[str, dict[str, str]] = Field(
        validation_alias="shard_receipts", serialization_alias="shard_receipts"
    )
    """Partition to stage to key."""
    shard_digests: dict[str, str] = {}  # noqa: RUF012 (pydantic copies defaults)
    """The SHA-256 of each shard that is cut. A partition's receipts hold its rows' digest."""
    ledger: list[FileRef]
    exclusions: list[FileRef] = []  # noqa: RUF012 (pydantic copies defaults)
    summary: dict[str, Any]
    exported_from: str | None = None
    """The id of the release that this is an export of."""

    def settings_of(self, dataset: str) -> dict[str, Any]:
        """As `Settings.of`."""
        fields = Settings.model_fields
        fresh = {name: fields[name].default for name in NOT_INHERITED if dataset != DATASET}
        return self.settings | fresh | self.settings.get("datasets", {}).get(dataset, {})

    def as_settings(self, store: str) -> Settings:
        known = {n: value for n, value in self.settings.items() if n in Settings.model_fields}
        return Settings(**known, store=store)


def _id_of(body: Mapping[str, Any]) -> str:
    """Over the fields that were written, which need not be those that this version knows."""
    return digest_json({name: value for name, value in body.items() if name != "format"})[:16]


def release_name(release_id: str) -> str:
    return f"{RELEASES}/{release_id}.json"


def provenance_name(release_id: str) -> str:
    return f"{RELEASES}/{release_id}.provenance.json"


def release_ids(store: Store) -> list[str]:
    stems = (name.removeprefix(f"{RELEASES}/") for name in store.files.list(RELEASES))
    return [stem[:16] for stem in stems if _ID.fullmatch(stem.removesuffix(".json"))]


def current_id(store: Store) -> str | None:
    data = store.read(CURRENT)
    if data is None:
        return None
    if not re.fullmatch(rb"[0-9a-f]{16}\n", data):
        raise Damaged(CURRENT, "does not hold a release id")
    return data.decode().strip()


def find_id(store: Store, wanted: str | None) -> str:
    """The id that None, `current`, a pin, an id or the start of one stands for."""
    if wanted in (None, CURRENT):
        if found := current_id(store):
            return found
        if release_ids(store):
            raise Damaged(CURRENT, "is missing")
        raise StoreError(f'{store.location} has no release yet. Run "mm-assets build".')
    wanted = pinned(store, wanted or "") or wanted
    matches = [known for known in release_ids(store) if wanted and known.startswith(wanted)]
    if wanted and not matches:
        refuse_withdrawn(store, wanted)
    if len(matches) != 1:
        raise StoreError(
            f"{len(matches) or 'No'} releases of {store.location} match {wanted!r}. "
            '"mm-assets releases" lists them.'
        )
    return matches[0]


def read_release(store: Store, release_id: str) -> Release:
    def as_newest(body: dict[str, Any]) -> dict[str, Any]:
        written = {**body, "id": _id_of(body)}
        if body["format"] == 1:
            written = upgrade_release(store, written)
        tables = written["description"]["tables"]
        tables = {name: upgrade_columns(name, columns) for name, columns in tables.items()}
        return {**written, "description": {**written["description"], "tables": tables}}

    release = store.read_record(Release, release_name(release_id), as_newest)
    if release.id != release_id:
        raise Damaged(release_name(release_id), f"is the record of release {release.id}")
    return release


def read_provenance(store: Store, release_id: str) -> Provenance:
    provenance = store.read_record(Provenance, provenance_name(release_id))
    if provenance.release != release_id:
        raise Damaged(provenance_name(release_id), f"belongs to release {provenance.release}")
    return provenance


def readable_provenances(store: Store) -> list[Provenance]:
    """Most recently published first. Damaged ones are left for audit to report."""
    found = []
    for release_id in release_ids(store):
        try:
            found.append(read_provenance(store, release_id))
        except Damaged:
            continue
    return sorted(found, key=lambda provenance: provenance.run_info.finished_at, reverse=True)


def readable_current(store: Store) -> tuple[Release, Provenance] | None:
    try:
        release_id = current_id(store)
        if release_id is None:
            return None
        return read_release(store, release_id), read_provenance(store, release_id)
    except Damaged:
        return None


Gate = Callable[[Store, str], None]
"""Raises `StoreError` unless a release may become current."""


def publish(
    store: Store, release: Release, provenance: Provenance, gate: Gate | None = None
) -> None:
    """`current` moves last, so a crash before then leaves readers on the old release."""
    before = store.read(CURRENT)
    records = {
        name: store.read(name) for name in (release_name(release.id), provenance_name(release.id))
    }
    store.files.write(provenance_name(release.id), seal(provenance))
    # An intact record stays, and with it the locks of those who are reading the release.
    if store.read(release_name(release.id)) != seal(release):
        store.files.write(release_name(release.id), seal(release))
    try:
        if gate:
            gate(store, release.id)
    except StoreError:
        for name, data in records.items():
            store.files.delete(name) if data is None else store.files.write(name, data)
        raise
    if release.partial and before is not None and _may_be_on_a_full_release(store):
        return
    if not store.files.swap(CURRENT, before, f"{release.id}\n".encode()):
        raise StoreError("Another build moved `current` during this one. Build again.")


def _may_be_on_a_full_release(store: Store) -> bool:
    """Where `current` is damaged, any release that is not known to be partial counts."""
    if current := readable_current(store):
        return not current[0].partial
    partial = {p.release for p in readable_provenances(store) if p.summary["partial"]}
    return not partial.issuperset(release_ids(store))
