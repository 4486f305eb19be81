"""Finds all that a store still holds of excluded content.

A file is clean only if it can be traced to rows that are, so one that a crash left counts too.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from mm_assets.lineage.catalog import Listed
from mm_assets.lineage.inventory import Inventory, Sweep
from mm_assets.lineage.takedown.blanking import holding_files, holding_purged
from mm_assets.lineage.takedown.scratch import tainted_scratch
from mm_assets.pipeline.draft import UNKNOWN
from mm_assets.pipeline.steps import split_manifest, validated_rows
from mm_assets.pipeline.steps.order import STAGES
from mm_assets.sources.excluded import excluded_rows, listed_excluded
from mm_assets.store.contents import Contents
from mm_assets.store.excluded import excluded_rejects, read_exclusions
from mm_assets.store.exclusions import Exclusions
from mm_assets.store.files.local import TEMPORARY
from mm_assets.store.records import Damaged, FileRef
from mm_assets.store.source import LIST_NAME, LISTS, shard_files
from mm_assets.store.store import DATA, RECEIPTS, Store
from mm_assets.store.upgrade.packs import UNFINISHED
from mm_assets.store.upgrade.tables import requests_name

_TABLES = {"rows": excluded_rows, "reject_signs": excluded_rejects}
"""Those that all else is traced to, each with the way to find its excluded rows."""
_UNFINISHED = (
    UNFINISHED,
    TEMPORARY,
    LISTS,
    *(f"{at}/{split_manifest.NAME}" for at in (DATA, RECEIPTS)),
)


class Remains:
    def __init__(self, store: Store, exclusions: Exclusions, *, purged: bool = False) -> None:
        """Of all exclusions, or only of the `purged` ones."""
        self.inventory = inventory = Inventory(store)
        self.rows: dict[FileRef, Mapping[int, str]] = {}
        """The excluded rows of each of `_TABLES` that can be read."""
        excluded = exclusions.by_sign(purged=purged)
        for name, find in _TABLES.items():
            for file in inventory.tables(name):
                with suppress(Damaged):
                    self.rows[file] = find(store, file, excluded)
        clean = [
            one
            for one in inventory.releases
            if one.release and all(self._is_clean(p.files) for p in one.release.partitions)
        ]
        self.releases = [one for one in inventory.releases if one not in clean]
        receipts = set(self._clean_receipts())
        holding = holding_purged(store, exclusions, inventory.receipts.values())
        within = list(holding_files(store, exclusions.by_digest(purged=purged)))
        self.erasable = {at: one for *_, found in within for at, one in (found or {}).items()}
        """The excluded files in the store's own shards, by their digests."""
        self.unblanked = {file.name for _, file, _ in (*holding, *within)}
        """The store's own shards that are known to hold a purged row, or an excluded file."""
        source = set(self._traced_source(clean, receipts)) - self.unblanked
        self.sweep = Sweep(inventory, clean, receipts, {UNKNOWN}, source)
        self.files = {name for name, dead in self.sweep.dead.items() if dead or self._hides(name)}
        self.scratch = tainted_scratch(store, self.sweep.pages, exclusions.purged())

    @property
    def names(self) -> list[str]:
        return [*sorted(self.files), *self.scratch]

    def of(self, files: Mapping[str, FileRef]) -> dict[int, str]:
        """A partition's excluded rows, rejected ones included."""
        found = (self.rows.get(file, {}) for file in files.values())
        return {row: digest for some in found for row, digest in some.items()}

    def _hides(self, segment: str) -> bool:
        """Whether it is damaged, and so may hold more than its index says."""
        size, sha256 = self.inventory.files[segment].size, PurePosixPath(segment).stem
        return not self.inventory.store.files.holds(FileRef(name=segment, sha256=sha256, size=size))

    def _is_clean(self, files: Mapping[str, FileRef]) -> bool:
        return all(self.rows.get(files[name]) == {} for name in _TABLES if name in files)

    def _traced_source(self, releases: list[Listed], receipts: set[str]) -> Iterator[str]:
        """The lists, which hold no row, and the stored shards whose rows these have validated."""
        inventory = self.inventory
        if not (files := shard_files(inventory.files)):
            return
        yield from filter(LIST_NAME.fullmatch, inventory.files)
        # A release vouches for its shards by any of its receipts, in case one is damaged.
        own = {name for name in receipts if name.startswith(f"{RECEIPTS}/{validated_rows.NAME}/")}
        for name in own.union(*(one.receipts for one in releases)) & inventory.receipts.keys():
            rows = inventory.receipts[name].spec.inputs.get("shard", "")
            yield from (file.name for file in files.get(rows, ()))

    def _clean_receipts(self) -> Iterator[str]:
        """Those that read only what clean ones made. A manifest is kept only by its release."""
        made, order = set[str](), {stage: number for number, stage in enumerate(STAGES)}
        receipts = self.inventory.receipts.items()
        for name, receipt in sorted(receipts, key=lambda one: order.get(one[1].spec.stage, 0)):
            inputs, outputs = receipt.spec.inputs, receipt.outputs
            read = {inputs[n] for n in inputs.keys() & {"rows", "samples", requests_name(inputs)}}
            if (
                receipt.spec.stage != split_manifest.NAME
                and read <= made
                and self._is_clean(outputs)
            ):
                made.update(file.sha256 for file in outputs.values())
                yield name


@dataclass(frozen=True)
class ExclusionAudit:
    exclusions: int
    samples_listed: int
    """That the audited release's manifest still has."""
    releases: list[str]
    files: list[str]
    """That hold excluded content, or cannot be shown not to."""
    despite_purge: list[str]
    """Those of them that hold what has been purged."""


def audit_exclusions(store: Store, release_id: str) -> ExclusionAudit | None:
    if not (exclusions := read_exclusions(store)).active:
        return None
    remains, despite = Remains(store, exclusions), []
    tainted = [one.id for one in remains.releases]
    listed = listed_excluded(Contents(store, release_id), exclusions)
    purged = [one.purged for one in exclusions.active.values()]
    # Without what any build that is running, or was stopped, has yet to account for.
    if remains.names and any(purged) and not store.files.lock_holder():
        of_purged = remains if all(purged) else Remains(store, exclusions, purged=True)
        despite = [name for name in of_purged.names if not name.startswith(_UNFINISHED)]
    return ExclusionAudit(len(exclusions.active), listed, tainted, remains.names, despite)
