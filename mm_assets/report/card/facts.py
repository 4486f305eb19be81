"""What a card says. It is made to be passed on, so it names no folder and no person."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath

import pyarrow.compute as pc

from mm_assets.pipeline.recorded import recorded_partitions
from mm_assets.pipeline.rejects import all_reasons
from mm_assets.settings import is_url
from mm_assets.store.contents import Contents
from mm_assets.store.description import Credit
from mm_assets.store.formats.tables import SPLITS, stream_rows, tally
from mm_assets.store.releases import Provenance, Release
from mm_assets.store.store import Store

_UNKNOWN = ("unknown", "other")
_NON_COMMERCIAL = re.compile(
    r"(?<![a-z])nc(?![a-z])|non[-_ ]?commercial|research|academic", re.IGNORECASE
)


@dataclass(frozen=True)
class SourceFile:
    path: str
    sha256: str
    rows: int
    overlay_sha256: str | None


@dataclass(frozen=True)
class DatasetFacts:
    name: str
    credit: Credit
    origin: str
    revision: str | None
    files: list[SourceFile]
    splits: Mapping[str, int]


@dataclass(frozen=True)
class CardFacts:
    release: Release
    provenance: Provenance
    datasets: list[DatasetFacts]
    rejected: Mapping[str, int]
    left_out: Mapping[tuple[str, str], int]
    """By reason, and what is said of it."""
    warnings: list[str]

    @property
    def licenses(self) -> list[str]:
        return list(dict.fromkeys(one.credit.license or "unknown" for one in self.datasets))


def short(place: str) -> str:
    return PurePath(place).name if place.startswith("/") else place


def gather_facts(store: Store, release_id: str) -> CardFacts:
    contents = Contents(store, release_id)
    release, provenance, partitions = (
        contents.release,
        contents.provenance,
        recorded_partitions(contents),
    )
    manifest, datasets = contents.manifest(["dataset", "split"]), []
    for name, credit in release.datasets.items():
        files: dict[str, SourceFile] = {}
        for partition in (partition for partition in partitions if partition.shard.dataset == name):
            facts, overlay = partition.facts, partition.overlay
            digest = provenance.shard_digests.get(facts.path, facts.sha256)
            rows = facts.first_row + facts.rows
            files[facts.path] = SourceFile(
                facts.own_path, digest, rows, overlay.sha256 if overlay else None
            )
        origin = provenance.settings_of(name)["source"]
        commit = re.search(r"(?:@|/snapshots/)([0-9a-f]{40})\b", origin)
        splits = tally(manifest.filter(pc.field("dataset") == name)["split"])
        splits = {split: splits.get(split, 0) for split in SPLITS}
        origin = origin if is_url(origin) else short(origin)
        datasets.append(
            DatasetFacts(
                name, credit, origin, commit[1] if commit else None, list(files.values()), splits
            )
        )
    sets = ", ".join(short(one["source"]) for one in provenance.settings.get("eval_sets", ()))
    said = {
        "eval_overlap": f"overlaps {sets}",
        "duplicate": "repeats an earlier sample",
        "excluded": "",  # A count alone: why, and of what, may tell of a person.
    }
    left_out: Counter[tuple[str, str]] = Counter()
    file = release.attachments.get("left_out")
    for row in stream_rows(store, file, ["reason", "detail"]) if file else ():
        reason, detail = row["reason"], row["detail"]
        left_out[reason, said.get(reason, detail)] += 1
    rejected = all_reasons(provenance.summary["configs"])
    warnings = list(filter(None, map(_warning, datasets)))
    return CardFacts(release, provenance, datasets, rejected, left_out, warnings)


def _warning(dataset: DatasetFacts) -> str | None:
    name, named = dataset.name, dataset.credit.license
    if named is None or named.lower() in _UNKNOWN:
        return (
            f"Dataset {name} has no known licence. Set license under [datasets.{name}], and build."
        )
    if _NON_COMMERCIAL.search(named):
        return f"Dataset {name} has a non-commercial licence, {named}."
    return None
