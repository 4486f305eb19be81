"""Follows one row from its source file to its place in a release."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

import pyarrow.compute as pc

from mm_assets.errors import SettingsError, StoreError
from mm_assets.lineage.catalog import newest_first
from mm_assets.lineage.traced_media import (
    Run,
    TracedImage,
    TracedVideo,
    as_run,
    files_named,
    sample_media,
    unplaced_media,
)
from mm_assets.pipeline.inputs import PartitionState
from mm_assets.pipeline.places import RowPlaces
from mm_assets.pipeline.splits import UNIT_COLUMNS
from mm_assets.sources import identity
from mm_assets.store import releases
from mm_assets.store.contents import Contents
from mm_assets.store.formats.tables import read_table, stream_tables
from mm_assets.store.ledger import NAMED
from mm_assets.store.records import Damaged
from mm_assets.store.references import references_of
from mm_assets.store.releases import Partition, Release
from mm_assets.store.source import SHARDS, is_stored
from mm_assets.store.store import Store, receipt_name


@dataclass(frozen=True)
class Origin:
    """A file of the source or the overlay."""

    location: str | None
    path: str
    sha256: str
    pictures_sha256: str | None
    columns: list[str]


@dataclass(frozen=True)
class TracedSample:
    content_id: str
    split: str
    group_id: str
    split_score: float
    unit: str
    ledger_entry: str | None
    """None in a partial release, whose new placements do not stick."""
    cache_shard: int
    cache_index: int
    sequence_length: int
    supervised_tokens: int
    selected_cap: int | None
    files: dict[str, str]


@dataclass(frozen=True)
class Rejection:
    reason: str
    detail: str


@dataclass(frozen=True)
class TracedContract:
    fingerprint: str
    model: str
    revision: str
    precision: str | None


@dataclass(frozen=True)
class Trace:
    sample_id: str
    release: str
    absent_from: str | None
    """The current release, if the row is only in another one."""
    dataset: str
    config: str
    row: int
    place: str
    layout: str | None
    source: Origin
    overlay: Origin | None
    images: list[TracedImage]
    videos: list[TracedVideo]
    placement: TracedSample | None
    rejected: Rejection | None
    left_out: Rejection | None
    contracts: dict[str, TracedContract]
    runs: list[Run]


def trace(store: str, sample_id: str, release: str | None = None) -> Trace:
    """The start of an id will do. Unless `release` is named, older releases are searched too."""
    opened, start = Store.existing(store), sample_id.strip().lower()
    if not start:
        raise SettingsError("The sample id is empty. Give one from the manifest or the rejects.")
    wanted = releases.find_id(opened, release)
    record = releases.read_release(opened, wanted)
    if row := _find(opened, record, start):
        return _follow(opened, record, row, None)
    for other, row in _elsewhere(opened, wanted, start):
        if release is None:
            return _follow(opened, other, row, wanted)
        raise StoreError(
            f"{sample_id} is not in release {wanted}, but is in {other.id}. "
            f"Pass --release {other.id}."
        )
    raise StoreError(
        f"No release of {opened.location} has a sample or a rejected row with the id {sample_id}. "
        'Check the id; if "mm-assets gc" removed its release, nothing is left of it.'
    )


def id_at(store: str, shard: str, row: int, release: str | None = None) -> str:
    """Of a row of a shard, in that release or else in the newest that has the shard."""
    opened = Store.existing(store)
    wanted = releases.read_release(opened, releases.find_id(opened, release))
    others = [] if release else [one.release for one in newest_first(opened) if one.release]
    own = [part for one in (wanted, *others) for part in one.partitions if part.shard == shard]
    if not own:
        nearest = get_close_matches(shard, {part.shard for part in wanted.partitions}, 1, 0)[0]
        raise StoreError(f"Release {wanted.id} has no shard {shard!r}. Did you mean {nearest!r}?")
    if not 0 <= row < (rows := max(part.first_row + part.rows for part in own)):
        raise StoreError(f"{shard} has {rows:,} rows, counted from 0, and so no row {row}.")
    return identity.sample_id(own[0].config, shard, row)


def _elsewhere(store: Store, skipped: str, start: str) -> Iterator[tuple[Release, dict[str, Any]]]:
    for listed in newest_first(store):
        if listed.release and listed.id != skipped:
            with suppress(Damaged):
                if row := _find(store, listed.release, start):
                    yield listed.release, row


def _find(store: Store, release: Release, start: str) -> dict[str, Any] | None:
    """A row of the manifest, of the rejects or of those left out, with the name of its `table`."""
    files = {"manifest": release.manifest, "rejects": release.rejects, **release.attachments}
    count, found = 0, None
    for name in files.keys() & {"manifest", "rejects", "left_out"}:
        for table in stream_tables(store, files[name]):
            if matches := table.filter(pc.starts_with(table["sample_id"], start)):
                count, found = count + len(matches), {**matches[:1].to_pylist()[0], "table": name}
    if count > 1:
        raise StoreError(
            f"{count:,} ids in release {release.id} start with {start!r}. Give more of it."
        )
    return found


def _follow(store: Store, release: Release, row: dict[str, Any], absent_from: str | None) -> Trace:
    contents = Contents(store, release.id)
    provenance, stages = contents.provenance, [stage.name for stage in release.description.stages]
    own = (part for part in release.partitions if part.shard == row["shard"])
    partition = next(part for part in own if row["row"] < part.first_row + part.rows)
    keys, accepted = provenance.partition_receipts[partition.key], "split" in row
    receipts = {stage: store.receipt(stage, keys[stage]) for stage in stages}
    state = PartitionState.recorded(partition.key, dict(receipts))
    facts = receipts["source_shards"].summary
    sha256 = provenance.shard_digests.get(partition.shard, facts["sha256"])
    places = provenance.settings_of(partition.dataset)
    place = (
        f"{store.location}/{SHARDS}/{sha256}" if is_stored(places["source"]) else places["source"]
    )
    source = _origin(place, {**facts, "sha256": sha256})
    added = receipts["graph_overlay"].summary
    overlay = _origin(places["overlay"], added) if added else None
    borrowed = overlay.columns if overlay else []
    if accepted:
        media = sample_media(contents, partition, row["cache_index"], borrowed)
        kinds, stored = provenance.contracts, provenance.store_receipts
        receipts |= {stage: store.receipt(stage, key) for stage, key in stored.items()}
    else:
        media = unplaced_media(store, partition, row["row"], borrowed)
        # Only a row that passed validation has media, and only such a row met the tokenizer.
        reached = stages.index("tokenized_rows" if media else "validated_rows")
        receipts = {stage: receipts[stage] for stage in stages[: reached + 1]}
        kinds = {"tokenizer": provenance.contracts["tokenizer"]} if media else {}
    clips = [one for one in media if isinstance(one, TracedVideo)]
    if clips and row.get("reason") != "excluded":
        files = files_named(contents, state, row["row"])
        clips = [replace(one, file=files.get(one.column)) for one in clips]
    why = None if accepted else Rejection(row["reason"], row["detail"])
    runs = [as_run(s, receipt_name(s, r.spec.key), r.run_info) for s, r in receipts.items()]
    runs.append(as_run("cache_release", releases.provenance_name(release.id), provenance.run_info))
    return Trace(
        sample_id=row["sample_id"],
        release=release.id,
        absent_from=absent_from,
        dataset=partition.dataset,
        config=partition.config,
        row=row["row"],
        place=RowPlaces.in_release(contents).of(partition.shard, row["row"]),
        layout=partition.layout,
        source=source,
        overlay=overlay,
        images=[one for one in media if not isinstance(one, TracedVideo)],
        videos=clips,
        placement=_placement(contents, partition, row) if accepted else None,
        rejected=why if row["table"] == "rejects" else None,
        left_out=why if row["table"] == "left_out" else None,
        contracts={
            kind: TracedContract(
                made.fingerprint,
                made.details["model"],
                made.details["revision"],
                made.identity.get("precision"),
            )
            for kind, made in kinds.items()
        },
        runs=runs,
    )


def _origin(location: str | None, facts: dict[str, Any]) -> Origin:
    columns = list(facts["columns"])
    return Origin(location, facts["path"], facts["sha256"], facts["pictures_sha256"], columns)


def _placement(contents: Contents, partition: Partition, row: dict[str, Any]) -> TracedSample:
    store, provenance = contents.store, contents.provenance
    columns = UNIT_COLUMNS[provenance.settings["split_unit"]]
    wanted = list({*columns, "prompt_id", "content_id", "sequence_length", "supervised_tokens"})
    (sample,) = contents.samples(partition, wanted).slice(row["cache_index"], 1).to_pylist()
    unit = sample[columns[0]]
    named = (NAMED + sample[name] for name in ("prompt_id", columns[1]))
    placing = pc.field("unit").isin([unit, *named]) & (pc.field("split") == row["split"])
    files = {n: f.name for n, f in partition.files.items() if f.name.endswith(".safetensors")}
    for features in contents.release.description.feature_sets.values():
        if features.table == "samples":
            found = references_of(store, partition, features)
            for column, output in enumerate(found.kind.names):
                files[output] = found.segment_of(row["cache_index"], column).name
    copied = ("split", "group_id", "split_score", "cache_shard", "cache_index", "selected_cap")
    return TracedSample(
        content_id=sample["content_id"],
        **{name: row[name] for name in copied},
        unit=unit,
        ledger_entry=next(
            (
                file.name
                for file in provenance.ledger
                if store.files.holds(file) and read_table(store, file).filter(placing).num_rows
            ),
            None,
        ),
        sequence_length=sample["sequence_length"],
        supervised_tokens=sample["supervised_tokens"],
        files=files,
    )
