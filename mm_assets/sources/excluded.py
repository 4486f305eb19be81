"""Which stored rows hold excluded content, and which releases still list them."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import pyarrow.compute as pc

from mm_assets.errors import StoreError
from mm_assets.sources.carried import carried_ids, carrying_rows
from mm_assets.store.contents import Contents
from mm_assets.store.excluded import ID_COLUMNS, frame_lists
from mm_assets.store.exclusions import Exclusion, Exclusions
from mm_assets.store.formats.tables import read_table, stream_rows
from mm_assets.store.records import FileRef
from mm_assets.store.store import Store
from mm_assets.store.upgrade.row_ids import FORMAT_1_FIELDS, FORMER, fields_digests
from mm_assets.wording import counted


def exclusion_of(row: Mapping[str, Any], excluded: Mapping[str, Exclusion]) -> Exclusion | None:
    pictures = (image[name] for image in row["media"] for name in ("sha256", "pixels_sha256"))
    digests = (*pictures, row.get("content_id", ""), row.get("pixels_id", ""), *fields_digests(row))
    frames = (row.get("frame_ids") or "").split()
    every = chain(digests, frames, chain.from_iterable(carried_ids(row.get("conversation", ""))))
    return next((excluded[one] for one in every if one in excluded), None)


def excluded_rows(store: Store, rows: FileRef, excluded: Mapping[str, Exclusion]) -> dict[int, str]:
    """The digest that each is excluded by."""
    found: dict[int, str] = {}
    if any(one.kind != "sample" for one in excluded.values()):
        for row, ids in carrying_rows(store, rows):
            found.update((row, excluded[one].digest) for one in ids if one in excluded)
    return dict(sorted((found | _by_ids(store, rows, excluded)).items()))


def _by_ids(store: Store, rows: FileRef, excluded: Mapping[str, Exclusion]) -> dict[int, str]:
    table = read_table(store, rows, [name for name in ID_COLUMNS if name not in FORMAT_1_FIELDS])
    if "fields_id" in table.column_names:  # Most partitions have none, and columns show that fast.
        columns = [table[name] for name in ("content_id", "pixels_id")]
        columns.append(pc.list_flatten(pc.split_pattern(table["fields_id"], " ")))
        columns += pc.list_flatten(table["media"]).flatten()
        digests = {digest.removeprefix(FORMER) for digest in excluded}
        frames = (frames for _, _, frames in frame_lists(store, rows))
        if all(map(digests.isdisjoint, chain((one.to_numpy() for one in columns), frames))):
            return {}
    stored = stream_rows(store, rows, [*ID_COLUMNS, "frame_ids"])
    found = ((row, exclusion_of(row, excluded)) for row in stored)
    return {row["row"]: one.digest for row, one in found if one}


def remembered_rows(store: Store, rows: FileRef, exclusions: Exclusions) -> dict[int, str]:
    """As `excluded_rows`. Releases share most of their tables, and each is read once."""
    if not exclusions.active:
        return {}
    found = store.files.memo.remember(
        ["excluded 2", rows.sha256, exclusions.digest],
        lambda: list(excluded_rows(store, rows, exclusions.by_digest()).items()),
    )
    return dict(found)


def listed_excluded(contents: Contents, exclusions: Exclusions) -> int:
    """How many samples of a release are excluded. `exclude` leaves the answer for readers."""
    store, release = contents.store, contents.release

    def count() -> int:
        rows = [remembered_rows(store, one.files["rows"], exclusions) for one in release.partitions]
        if not any(rows):
            return 0
        numbers, listed = (one.to_numpy() for one in contents.manifest(["cache_shard", "row"]))
        parts = np.split(listed, numbers.searchsorted(range(1, len(rows))))
        return sum(
            int(np.isin(part, list(own)).sum()) for part, own in zip(parts, rows, strict=True)
        )

    key = ["listed 2", release.id, exclusions.digest]
    return store.files.memo.remember(key, count) if exclusions.active else 0


def refuse_excluded(contents: Contents) -> None:
    exclusions = Exclusions(contents.store.files)
    if (
        not exclusions.active
        or contents.provenance.spec.inputs.get("exclusions") == exclusions.digest
    ):
        return
    if count := listed_excluded(contents, exclusions):
        raise StoreError(
            f"Release {contents.release.id} has {counted(count, 'excluded sample')}, so it does "
            'not open. Run "mm-assets build", and open the release that it publishes; or end the '
            'exclusion with "mm-assets exclude --undo".'
        )
