"""Finds all that a store still holds of excluded content.

A file is clean only if it can be traced to rows that are, so one that a crash left counts too.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.io.folder import Entry
from mm_assets.lineage.catalog import Listed, newest_first
from mm_assets.lineage.gc import names_of, own_files
from mm_assets.lineage.takedown.scratch import tainted_scratch
from mm_assets.lineage.unreleased import read_receipts
from mm_assets.pipeline.steps import split_manifest
from mm_assets.pipeline.steps.order import MODEL_STAGES, STAGES
from mm_assets.store.contents import Contents
from mm_assets.store.excluded import count_listed, excluded_rows
from mm_assets.store.exclusions import Exclusions
from mm_assets.store.formats.digests import SHORT, as_digests, distinct, joined
from mm_assets.store.formats.packs import CHECKPOINTS, open_pack
from mm_assets.store.formats.tables import read_table
from mm_assets.store.receipts import Receipt
from mm_assets.store.records import Damaged, FileRef
from mm_assets.store.store import DATA, Store

PACK_FOLDERS = (CHECKPOINTS, *(f"{DATA}/{stage.name}" for stage in MODEL_STAGES))


@dataclass(frozen=True)
class Remains:
    rows: Mapping[str, Mapping[int, str] | None]
    """For each table of rows, by digest, its excluded rows. None for one that cannot be read."""
    releases: list[Listed]
    groups: list[Mapping[str, Entry]]
    """Every file that a build writes, in the order of deleting."""
    files: set[str]
    scratch: list[str]
    allowed: np.ndarray
    """The sorted keys of the entries that a sample which is not excluded has."""


@dataclass(frozen=True)
class Standing:
    exclusions: int
    samples_listed: int
    """That the audited release's manifest still has."""
    releases: list[str]
    files: list[str]
    """That hold excluded content, or cannot be shown not to."""


def standing(store: Store, release_id: str) -> Standing | None:
    if not (exclusions := Exclusions(store)).active:
        return None
    remains = find_remains(store, exclusions)
    tainted, listed = [one.id for one in remains.releases], 0
    if release_id in tainted:
        contents = Contents(store, release_id)
        tables = (one.files["rows"].sha256 for one in contents.release.partitions)
        listed = count_listed(contents, (remains.rows[table] or () for table in tables))
    files = [*sorted(remains.files), *remains.scratch]
    return Standing(len(exclusions.active), listed, tainted, files)


def salvage_folder(exclusions: Exclusions) -> str:
    """For packs that a purge has cleared of these, and whose tables it removes."""
    return f"{CHECKPOINTS}/{exclusions.digest}"


def rows_files(store: Store) -> list[FileRef]:
    """Of every release, and of work that is in none."""
    return _rows_files(read_receipts(store), newest_first(store))


def find_remains(store: Store, exclusions: Exclusions) -> Remains:
    receipts, listed, groups = read_receipts(store), newest_first(store), own_files(store)
    excluded, rows = exclusions.by_digest(), dict[str, Mapping[int, str] | None]()
    for file in _rows_files(receipts, listed):
        rows[file.sha256] = None
        with suppress(Damaged):
            rows[file.sha256] = excluded_rows(store, file, excluded)
    clean = {digest for digest, found in rows.items() if found == {}}
    tainted = [
        one
        for one in listed
        if not (
            one.release and all(p.files["rows"].sha256 in clean for p in one.release.partitions)
        )
    ]
    keeping = {name for one in listed if one not in tainted for name in names_of(store, one)}
    for name, receipt in _clean_receipts(receipts, clean):
        keeping |= {name, *(file.name for file in receipt.outputs.values())}
    traceable = _allowed(store, (receipts[name] for name in keeping & receipts.keys()), rows)
    others = _allowed(store, (receipts[name] for name in receipts.keys() - keeping), rows)
    named = (name for group in groups for name in group)
    files = {name for name in named if not name.startswith(salvage_folder(exclusions))} - keeping
    for name in [name for name in files if name.startswith(PACK_FOLDERS)]:
        if (pack := open_pack(store, name)) and (pack.places_among(traceable) >= 0).all():
            files.remove(name)
    scratch = tainted_scratch(store, {PurePosixPath(name).stem for name in keeping})
    allowed = distinct(np.concatenate([traceable, others]))
    return Remains(rows, tainted, groups, files, scratch, allowed)


def _rows_files(receipts: Mapping[str, Receipt], listed: list[Listed]) -> list[FileRef]:
    made = (receipt.outputs.get("rows") for receipt in receipts.values())
    released = (p.files["rows"] for one in listed if one.release for p in one.release.partitions)
    return list(dict.fromkeys(filter(None, [*released, *made])))


def _clean_receipts(
    receipts: Mapping[str, Receipt], clean_rows: set[str]
) -> Iterator[tuple[str, Receipt]]:
    """A manifest is kept only by its release, since it is quickly made again."""
    clean, order = set(clean_rows), list(STAGES)
    of_partitions = {name: one for name, one in receipts.items() if one.work.stage in STAGES}
    for name, receipt in sorted(
        of_partitions.items(), key=lambda one: order.index(one[1].work.stage)
    ):
        read = [receipt.work.inputs.get(table) for table in STAGES[receipt.work.stage].takes]
        read += [file.sha256 for output, file in receipt.outputs.items() if output == "rows"]
        if clean.issuperset(read):
            clean.update(file.sha256 for file in receipt.outputs.values())
            yield name, receipt
    for name, receipt in receipts.items():
        if receipt.work.stage not in (*STAGES, split_manifest.NAME):
            yield name, receipt


def _allowed(
    store: Store, receipts: Iterable[Receipt], rows: Mapping[str, Mapping[int, str] | None]
) -> np.ndarray:
    def keys_of(receipt: Receipt) -> Iterator[np.ndarray]:
        excluded = rows.get(receipt.work.inputs.get("rows", ""))
        if "samples" in receipt.outputs and excluded is not None:
            with suppress(Damaged):
                columns = ["row", "content_key", "image_keys"]
                table = read_table(store, receipt.outputs["samples"], columns)
                gone = pc.is_in(table["row"], pa.array(excluded, pa.int64()))
                table = table.filter(pc.invert(gone))
                yield as_digests(table["content_key"])
                yield as_digests(pc.list_flatten(table["image_keys"]))

    return distinct(joined((keys for receipt in receipts for keys in keys_of(receipt)), SHORT))
