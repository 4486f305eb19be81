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
from mm_assets.store.excluded import count_listed, excluded_rejects, excluded_rows
from mm_assets.store.exclusions import Exclusions
from mm_assets.store.files.local import TEMPORARY
from mm_assets.store.formats.digests import SHORT, as_digests, distinct, joined
from mm_assets.store.formats.packs import CHECKPOINTS, open_pack
from mm_assets.store.formats.tables import read_table
from mm_assets.store.receipts import Receipt
from mm_assets.store.records import Damaged, FileRef
from mm_assets.store.store import DATA, RECEIPTS, Store

PACK_FOLDERS = (CHECKPOINTS, *(f"{DATA}/{stage.name}" for stage in MODEL_STAGES))
TABLES = {"rows": excluded_rows, "reject_signs": excluded_rejects}
"""Those that all else is traced to, each with the way to find its excluded rows."""
_UNFINISHED = (CHECKPOINTS, TEMPORARY, *(f"{at}/{split_manifest.NAME}" for at in (DATA, RECEIPTS)))


@dataclass(frozen=True)
class Remains:
    rows: Mapping[str, Mapping[int, str] | None]
    """For each table of rows or of rejects' signs, by digest, its excluded rows.

    None for one that cannot be read.
    """
    releases: list[Listed]
    groups: list[Mapping[str, Entry]]
    """Every file that a build writes, in the order of deleting."""
    files: set[str]
    scratch: list[str]
    allowed: np.ndarray
    """The sorted keys of the entries that a sample which is not excluded has."""

    def of(self, files: Mapping[str, FileRef]) -> dict[int, str]:
        """A partition's excluded rows, rejected ones included."""
        found = (self.rows[table] or {} for table in sorted(traced_to(files)))
        return {row: digest for some in found for row, digest in some.items()}


@dataclass(frozen=True)
class Standing:
    exclusions: int
    samples_listed: int
    """That the audited release's manifest still has."""
    releases: list[str]
    files: list[str]
    """That hold excluded content, or cannot be shown not to."""
    despite_purge: list[str]
    """Those of them that hold what has been purged."""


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
    despite = _despite_purge(store, exclusions, remains) if files else []
    return Standing(len(exclusions.active), listed, tainted, files, despite)


def _despite_purge(store: Store, exclusions: Exclusions, remains: Remains) -> list[str]:
    """Without what any build that is running, or was stopped, has yet to account for."""
    purged = [one.purged for one in exclusions.active.values()]
    if not any(purged) or store.files.lock_holder():
        return []
    remains = remains if all(purged) else find_remains(store, exclusions, purged=True)
    names = [*sorted(remains.files), *remains.scratch]
    return [name for name in names if not name.startswith(_UNFINISHED)]


def salvage_folder(exclusions: Exclusions) -> str:
    """For packs that a purge has cleared of these, and whose tables it removes."""
    return f"{CHECKPOINTS}/{exclusions.digest}"


def rows_files(store: Store) -> list[FileRef]:
    """Of every release, and of work that is in none."""
    return _tables("rows", read_receipts(store), newest_first(store))


def find_remains(store: Store, exclusions: Exclusions, *, purged: bool = False) -> Remains:
    """Of all exclusions, or only of the `purged` ones."""
    receipts, listed, groups = read_receipts(store), newest_first(store), own_files(store)
    excluded, rows = exclusions.by_sign(purged=purged), dict[str, Mapping[int, str] | None]()
    for name, find in TABLES.items():
        for file in _tables(name, receipts, listed):
            rows[file.sha256] = None
            with suppress(Damaged):
                rows[file.sha256] = find(store, file, excluded)
    clean = {digest for digest, found in rows.items() if found == {}}
    tainted = [
        one
        for one in listed
        if not (one.release and all(clean >= traced_to(p.files) for p in one.release.partitions))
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
    scratch = tainted_scratch(
        store, {PurePosixPath(name).stem for name in keeping}, exclusions.purged()
    )
    allowed = distinct(np.concatenate([traceable, others]))
    return Remains(rows, tainted, groups, files, scratch, allowed)


def traced_to(files: Mapping[str, FileRef]) -> set[str]:
    return {file.sha256 for name, file in files.items() if name in TABLES}


def _tables(name: str, receipts: Mapping[str, Receipt], listed: list[Listed]) -> list[FileRef]:
    made = (receipt.outputs.get(name) for receipt in receipts.values())
    released = (p.files.get(name) for one in listed if one.release for p in one.release.partitions)
    return list(dict.fromkeys(filter(None, [*released, *made])))


def _clean_receipts(
    receipts: Mapping[str, Receipt], clean_rows: set[str]
) -> Iterator[tuple[str, Receipt]]:
    """A manifest is kept only by its release, since it is quickly made again."""
    clean, order = set(clean_rows), list(STAGES)
    of_partitions = {name: one for name, one in receipts.items() if one.spec.stage in STAGES}
    for name, receipt in sorted(
        of_partitions.items(), key=lambda one: order.index(one[1].spec.stage)
    ):
        read = [receipt.spec.inputs.get(table) for table in STAGES[receipt.spec.stage].takes]
        read += traced_to(receipt.outputs)
        if clean.issuperset(read):
            clean.update(file.sha256 for file in receipt.outputs.values())
            yield name, receipt
    for name, receipt in receipts.items():
        if receipt.spec.stage not in (*STAGES, split_manifest.NAME):
            yield name, receipt


def _allowed(
    store: Store, receipts: Iterable[Receipt], rows: Mapping[str, Mapping[int, str] | None]
) -> np.ndarray:
    def keys_of(receipt: Receipt) -> Iterator[np.ndarray]:
        excluded = rows.get(receipt.spec.inputs.get("rows", ""))
        if "samples" in receipt.outputs and excluded is not None:
            with suppress(Damaged):
                columns = ["row", "content_key", "feature_keys"]
                table = read_table(store, receipt.outputs["samples"], columns)
                gone = pc.is_in(table["row"], pa.array(excluded, pa.int64()))
                table = table.filter(pc.invert(gone))
                yield as_digests(table["content_key"])
                yield as_digests(pc.list_flatten(table["feature_keys"]))

    return distinct(joined((keys for receipt in receipts for keys in keys_of(receipt)), SHORT))
