"""Moves `current` to another release, and holds the automation there."""

from itertools import product

from mm_assets.errors import StoreError
from mm_assets.lineage.inventory import alone
from mm_assets.sources.excluded import listed_excluded
from mm_assets.store import releases
from mm_assets.store.contents import Contents
from mm_assets.store.excluded import read_exclusions
from mm_assets.store.records import WhoAndWhen
from mm_assets.store.references import feature_files
from mm_assets.store.rollbacks import Rollback, record_rollback
from mm_assets.store.store import Store
from mm_assets.wording import counted


def roll_back(
    location: str, wanted: str, reason: str | None = None, *, force: bool = False
) -> Rollback:
    store = Store.existing(location)
    with alone(store, "rollback", True):
        contents = Contents(store, releases.find_id(store, wanted))
        release, pointer = contents.release, store.read(releases.CURRENT)
        sets = product(release.partitions, release.description.feature_sets.values())
        features = (file for pair in sets for file in feature_files(store, *pair))
        for file in dict.fromkeys([*release.files(), *features, *contents.provenance.ledger]):
            if not store.files.holds(file):
                raise StoreError(
                    f"Release {release.id} is not whole: {file.name} is missing or damaged. Choose "
                    "another."
                )
        if not force and release.partial:
            raise StoreError(f"Release {release.id} is a trial. Pass --force to use it anyway.")
        if not force and (count := listed_excluded(contents, read_exclusions(store))):
            raise StoreError(
                f"Release {release.id} has {counted(count, 'sample')} that have been excluded "
                "since, so it does not open. Undo the exclusion, or pass --force."
            )
        current = releases.readable_current(store)
        previous = current[0].id if current else None
        done = Rollback(
            **dict(WhoAndWhen.now()), previous=previous, release=release.id, reason=reason
        )
        # The hold comes first, or after a kill the sensor could undo the move.
        record_rollback(store, done)
        if not store.files.swap(releases.CURRENT, pointer, f"{release.id}\n".encode()):
            raise StoreError("A build moved `current` meanwhile. Roll back again.")
    return done
