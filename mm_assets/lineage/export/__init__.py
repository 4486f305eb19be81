"""Writes one release as a store of its own, which holds nothing but that release's samples.

    destination.py   claims the place, and marks the export as whole at the end
    partitions.py    writes each partition's tables and features without the other rows
    records.py       writes the manifest, the ledger and the release, without places and hosts

The store that is read takes no lock and no write. A second run finds what the first has finished.
"""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass

from mm_assets.errors import StoreError
from mm_assets.io.digests import digest_json
from mm_assets.lineage import checks
from mm_assets.lineage.export.destination import Destination
from mm_assets.lineage.export.partitions import export_features, export_rows
from mm_assets.lineage.export.records import publish_export, without_places
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.recorded import RecordedInputs, recorded_partitions
from mm_assets.sources.excluded import excluded_rows
from mm_assets.store.contents import Contents
from mm_assets.store.excluded import read_exclusions
from mm_assets.store.exclusions import Exclusions
from mm_assets.store.files.readers import hold_release
from mm_assets.store.releases import find_id
from mm_assets.store.store import Store

Card = Callable[[Store, str], Mapping[str, str]]
"""Gives the text of each file that describes a release."""


@dataclass(frozen=True)
class Export:
    destination: str
    release: str
    """The id that it has there."""
    exported_from: str
    samples: int
    excluded_since: int
    """Samples that the original lists, and that have been excluded since it was published."""
    files: int
    bytes: int


def export(
    store: str, destination: str, release: str | None, card: Card, progress: Progress | None = None
) -> Export:
    origin, progress = Store.existing(store), progress or Progress()
    contents = Contents(origin, find_id(origin, release))
    hold_release(origin, contents.release.id, contents)
    exclusions = read_exclusions(origin)
    excluded, key = _excluded(contents, exclusions)
    if (count := sum(map(len, excluded))) == contents.provenance.summary["rows"]:
        raise StoreError(
            f"Every sample of release {contents.release.id} has been excluded, so there is "
            "nothing to export."
        )
    target = Destination(destination, origin, key)
    if target.is_whole:
        _require_intact(Store(destination))
    else:
        with target.writing(progress):
            exported = _write(contents, target.store, excluded, key, progress)
            for name, text in card(target.store, exported).items():
                target.store.files.write(name, text.encode())
            latest = read_exclusions(origin)
            if latest.digest != exclusions.digest and _excluded(contents, latest)[1] != key:
                raise StoreError(
                    f"The exclusions changed during the export, so {destination} was left "
                    "unfinished. Delete it, and export again."
                )
    made = Contents(target.store, find_id(target.store, None)).provenance
    sizes = [entry.size for entry in target.store.files.list("").values()]
    return Export(
        destination=target.store.location,
        release=made.release,
        exported_from=str(made.exported_from),
        samples=made.summary["rows"],
        excluded_since=count,
        files=len(sizes),
        bytes=sum(sizes),
    )


def _require_intact(store: Store) -> None:
    if (verdict := checks.audit(checks.Published(store, find_id(store, None)))).offenders:
        raise StoreError(
            f"{store.location} holds this export, but {verdict.summary} Export to a new place."
        )


def _excluded(contents: Contents, exclusions: Exclusions) -> tuple[list[list[int]], str]:
    """Each partition's listed rows that are excluded now; and a key for the export without them."""
    found: list[list[int]] = [[] for _ in contents.release.partitions]
    for number, (partition, listed) in enumerate(
        contents.listed(["row"]) if exclusions.active else ()
    ):
        rows = excluded_rows(contents.store, partition.files["rows"], exclusions.by_digest())
        found[number] = sorted(rows.keys() & listed["row"].to_pylist())
    return found, digest_json([contents.release.id, found])


def _write(
    contents: Contents, store: Store, excluded: list[list[int]], key: str, progress: Progress
) -> str:
    there = copy(contents)
    there.store, there.provenance = store, without_places(contents.provenance)
    inputs = RecordedInputs(there)
    partitions, splits = export_rows(contents, store, excluded, progress)
    partitions = export_features(
        contents, inputs, partitions, recorded_partitions(contents), progress
    )
    return publish_export(contents, there.provenance, inputs, partitions, splits, key)
