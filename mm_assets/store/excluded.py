"""Which stored rows hold excluded content, and which releases still list them."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.errors import StoreError
from mm_assets.store.contents import Contents
from mm_assets.store.exclusions import Exclusion, Exclusions
from mm_assets.store.formats.tables import read_table, stream_rows, stream_tables
from mm_assets.store.records import FileRef
from mm_assets.store.releases import readable_provenances
from mm_assets.store.store import Store
from mm_assets.store.upgrade.row_ids import FORMAT_1_FIELDS, FORMER, fields_digests
from mm_assets.wording import counted

_LEAVES = [f"media.list.element.{name}" for name in ("sha256", "pixels_sha256")]
ID_COLUMNS = ["row", "content_id", "fields_id", "pixels_id", *FORMAT_1_FIELDS, *_LEAVES]
"""What `exclusion_of` needs of a table of rows, in any format, besides the long `frame_ids`."""
REJECT_SIGNS = pa.schema(
    {"row": pa.int64(), "signs": pa.list_(pa.string()), "lost": pa.bool_()},
    metadata={"mm_assets_format": "2"},
)
"""For each row that validation rejects, the digests that an exclusion of it could have."""


def read_exclusions(store: Store) -> Exclusions:
    """Refuses a ledger that lacks an entry which a release names."""
    named = [file for one in readable_provenances(store) for file in one.exclusions]
    return Exclusions(store.files, named)


def rows_of(store: Store, files: Mapping[str, FileRef], table: str) -> Iterable[dict[str, Any]]:
    """For the tables that only some partitions have, such as `purged`."""
    return stream_rows(store, files[table]) if table in files else ()


def exclusion_of(row: Mapping[str, Any], excluded: Mapping[str, Exclusion]) -> Exclusion | None:
    pictures = (image[name] for image in row["media"] for name in ("sha256", "pixels_sha256"))
    digests = (*pictures, row.get("content_id", ""), row.get("pixels_id", ""), *fields_digests(row))
    frames = (row.get("frame_ids") or "").split()
    return next((excluded[one] for one in (*digests, *frames) if one in excluded), None)


def frame_lists(store: Store, rows: FileRef) -> Iterator[tuple[int, str, list[str]]]:
    """The row, the digest and the `frame_ids` of each clip that is a list of frames."""
    for table in stream_tables(store, rows, ["row", "frame_ids"]):
        for row in table.drop_null().to_pylist() if "frame_ids" in table.column_names else ():
            for clip, *frames in map(str.split, row["frame_ids"].splitlines()):
                yield row["row"], clip, frames


def excluded_rows(store: Store, rows: FileRef, excluded: Mapping[str, Exclusion]) -> dict[int, str]:
    """The digest that each is excluded by."""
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


def excluded_rejects(
    store: Store, signs: FileRef, excluded: Mapping[str, Exclusion]
) -> dict[int, str]:
    """As `excluded_rows`, from a table of `REJECT_SIGNS`."""
    rows = stream_rows(store, signs)
    return {
        r["row"]: excluded[sign].digest for r in rows for sign in r["signs"] if sign in excluded
    }


def remembered_rows(store: Store, rows: FileRef, exclusions: Exclusions) -> dict[int, str]:
    """As `excluded_rows`. Releases share most of their tables, and each is read once."""
    if not exclusions.active:
        return {}
    found = store.files.memo.remember(
        ["excluded", rows.sha256, exclusions.digest],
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

    key = ["listed", release.id, exclusions.digest]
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
