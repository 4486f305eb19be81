"""What a trace tells of a row's pictures and clips, and of the runs that encoded them."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

import pyarrow.compute as pc

from mm_assets.errors import MMAssetsError, RowRejected
from mm_assets.pipeline.inputs import PartitionState
from mm_assets.pipeline.recorded import RecordedInputs
from mm_assets.store.contents import Contents
from mm_assets.store.formats.segments import made_by
from mm_assets.store.formats.tables import read_table
from mm_assets.store.formats.tokens import position_counts
from mm_assets.store.receipts import RunInfo
from mm_assets.store.recorded_media import recorded_clips
from mm_assets.store.references import references_of
from mm_assets.store.releases import Partition
from mm_assets.store.store import Store


@dataclass(frozen=True)
class Run:
    stage: str
    receipt: str
    run_id: str
    finished_at: datetime
    host: str
    device: str
    versions: dict[str, str]


@dataclass(frozen=True)
class TracedOutput:
    segment: str
    offset: int
    length: int
    """Both in bytes."""


@dataclass(frozen=True)
class TracedImage:
    column: str
    role: str
    from_overlay: bool
    sha256: str
    sizes: dict[str, list[int]]
    """Width and height after each stage."""
    grid: list[int] | None = None
    positions: int | None = None
    entry: int | None = None
    """Among the partition's entries. A row that is no sample has nothing from `grid` on."""
    features: dict[str, TracedOutput] | None = None
    encoded_by: Run | None = None
    """As its segment says. None for features that format 1 or 2 stored."""


@dataclass(frozen=True, kw_only=True)
class TracedVideo(TracedImage):
    file: str | None = None
    """As the row names it. None for bytes or a list of frames, or if the source is out of reach."""
    start: float | None
    end: float | None
    frames: list[int] | None = None
    seconds: list[float] | None = None
    """The chosen frames and their times, from the start of the range."""
    decoder: str | None = None
    """That of the run which encoded it."""


def files_named(contents: Contents, partition: PartitionState, number: int) -> dict[str, str]:
    """By key. They come from the source, since a store keeps no name of a file."""
    with suppress(MMAssetsError, RowRejected):
        source = RecordedInputs(contents).source
        for row in source.rows(partition.facts, partition.overlay, [number], all_pictures=False):
            media = row.conversation().media
            return {one.key: one.content for one in media if isinstance(one.content, str)}
    return {}


def sample_media(
    contents: Contents, partition: Partition, index: int, borrowed: list[str]
) -> list[TracedImage]:
    tokens = contents.tokens(partition)
    record, (_, span) = tokens.record(index), tokens.spans(index)
    features = contents.release.description.feature_sets["encoder"]
    references = references_of(contents.store, partition, features)
    counts, images = position_counts(record), list[TracedImage]()
    clips = recorded_clips(record)
    for place, entry in enumerate(tokens.entries[span].tolist()):
        image, segment = record["preprocessing"]["images"][place], references.segment_of(entry)
        offsets, lengths = references.offsets[entry].tolist(), references.lengths()[entry].tolist()
        made = made_by(contents.store, segment)
        traced = TracedImage(
            column=image["key"],
            role=record["image_roles"][place],
            from_overlay=image["key"] in borrowed,
            sha256=image["sha256"],
            sizes=image["sizes"],
            grid=tokens.grids[span][place].tolist(),
            positions=counts[place],
            entry=entry,
            features={
                name: TracedOutput(references.segment_of(entry, n).name, offsets[n], lengths[n])
                for n, name in enumerate(references.kind.names)
            },
            encoded_by=as_run(features.stage, segment.name, made) if made else None,
        )
        if clip := clips.get(place):
            chosen = {name: getattr(clip, name) for name in ("start", "end", "frames", "seconds")}
            decoder = f"PyAV {made.versions['av']}" if made else None
            traced = TracedVideo(**vars(traced), **chosen, decoder=decoder)
        images.append(traced)
    return images


def unplaced_media(
    store: Store, partition: Partition, number: int, borrowed: list[str]
) -> list[TracedImage]:
    table = read_table(store, partition.files["rows"], ["row", "media"])
    rows = table.filter(pc.equal(table["row"], number)).to_pylist()
    found = []
    for one in (one for row in rows for one in row["media"]):
        traced = TracedImage(
            column=one["key"],
            role="generated_state" if one["generated"] else "observation",
            from_overlay=one["key"] in borrowed,
            sha256=one["sha256"],
            sizes={"decoded": [one["width"], one["height"]]},
        )
        if one.get("kind") == "video":
            traced = TracedVideo(**vars(traced), start=one["start"], end=one["end"])
        found.append(traced)
    return found


def as_run(stage: str, name: str, run_info: RunInfo) -> Run:
    return Run(stage, name, **run_info.model_dump(exclude={"seconds"}))
