"""What a card says. It is made to be passed on, so it names no folder and no person."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

from mm_assets.pipeline.inputs import PartitionState
from mm_assets.pipeline.recorded import recorded_partitions
from mm_assets.pipeline.rejects import all_reasons
from mm_assets.store.contents import Contents
from mm_assets.store.description import Credit
from mm_assets.store.formats.tables import SPLITS
from mm_assets.store.releases import Provenance, Release
from mm_assets.store.store import Store

_UNKNOWN = ("unknown", "other")
_NON_COMMERCIAL = re.compile(
    r"(?<![a-z])nc(?![a-z])|non[-_ ]?commercial|research|academic", re.IGNORECASE
)


@dataclass(frozen=True)
class DatasetFacts:
    name: str
    credit: Credit
    origin: str
    revision: str | None
    files: dict[str, tuple[int, str]]
    """The rows and the SHA-256 of each shard, and of each overlay file."""
    counts: dict[str, int]
    """Of source rows, and of what became of them."""


@dataclass(frozen=True)
class CardFacts:
    release: Release
    provenance: Provenance
    datasets: list[DatasetFacts]
    absent: list[tuple[str, str, int]]
    """For each reason of leaving out or rejecting: its name, what is said of it, and its rows."""
    contracts: list[tuple[str, str, str, str]]
    """The kind, model, revision and fingerprint of each."""

    @property
    def licenses(self) -> list[str]:
        return list(dict.fromkeys(one.credit.license or "unknown" for one in self.datasets))

    @property
    def warnings(self) -> list[str]:
        return [warning for one in self.datasets for warning in _warnings(one.name, one.credit)]


def gather_facts(store: Store, release_id: str) -> CardFacts:
    contents = Contents(store, release_id)
    release, provenance = contents.release, contents.provenance
    partitions = recorded_partitions(contents)
    datasets = [
        _dataset(provenance, name, credit, [one for one in partitions if one.shard.dataset == name])
        for name, credit in release.datasets.items()
    ]
    sets = (_short(one["source"]) for one in provenance.settings.get("eval_sets", ()))
    conditions = filter(None, (provenance.settings_of(n).get("where") for n in release.datasets))
    said = {
        "where": f"fails {'; or '.join(dict.fromkeys(conditions))}",
        "eval_overlap": f"overlaps {', '.join(sets)}",
        "duplicate": "repeats an earlier sample",
        "excluded": "left out",  # A count alone: why, and of what, may tell of a person.
    }
    absent = [(why, said[why], n) for why, n in provenance.summary.get("left_out", {}).items()]
    absent += [
        (why, "rejected", n) for why, n in all_reasons(provenance.summary["configs"]).items()
    ]
    contracts = [
        (kind, _short(one.details["model"]), one.details["revision"], one.fingerprint)
        for kind, one in provenance.contracts.items()
    ]
    return CardFacts(release, provenance, datasets, absent, contracts)


def _dataset(
    provenance: Provenance, name: str, credit: Credit, partitions: list[PartitionState]
) -> DatasetFacts:
    files = {}
    for facts, overlay in ((one.facts, one.overlay) for one in partitions):
        rows = facts.first_row + facts.rows
        files[facts.own_path] = rows, provenance.shard_digests.get(facts.path, facts.sha256)
        if overlay:
            files[f"the overlay of {facts.own_path}"] = rows, overlay.sha256
    configs = [provenance.summary["configs"][c] for c in {one.shard.config for one in partitions}]
    counts = {"source rows": sum(one.facts.rows for one in partitions)}
    for fate in ("rejected", "left_out", *SPLITS):
        counts[fate.replace("_", " ")] = sum(config.get(fate, 0) for config in configs)
    origin = provenance.settings_of(name)["source"]
    commit = re.search(r"(?:@|/snapshots/)([0-9a-f]{40})\b", origin)
    return DatasetFacts(name, credit, _short(origin), commit[1] if commit else None, files, counts)


def _short(place: str) -> str:
    return PurePath(place).name if place.startswith("/") else place


def _warnings(name: str, credit: Credit) -> Iterator[str]:
    if credit.license is None or credit.license.lower() in _UNKNOWN:
        way_out = f"Set license under [datasets.{name}], and build."
        yield f"Dataset {name} has no known licence. {way_out}"
    elif _NON_COMMERCIAL.search(credit.license):
        yield f"Dataset {name} has a non-commercial licence, {credit.license}."
