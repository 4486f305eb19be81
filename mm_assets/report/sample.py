"""One sample as the model sees it, for `mm-assets show`."""

from dataclasses import dataclass
from typing import Any

import pyarrow.compute as pc

from mm_assets.errors import SettingsError, StoreError
from mm_assets.pipeline.places import RowPlaces
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.rejects import merged_rejects
from mm_assets.report import transcript
from mm_assets.report.subject import find_subject
from mm_assets.report.transcript import Piece
from mm_assets.store.contents import Contents
from mm_assets.store.formats.tables import read_table
from mm_assets.store.recorded_media import RecordedClip, recorded_clips
from mm_assets.store.store import Store


@dataclass(frozen=True)
class ShownSample:
    sample_id: str
    content_id: str
    release: str | None
    """None for unreleased work."""
    shard: str
    row: int
    place: str
    tokens: int
    taught_tokens: int
    metadata: dict[str, Any]
    turns: list[list[Piece]]
    rejected: list[list[Piece]]
    """The other reply of a preference pair."""
    note: str | None
    """Why the turns are the stored text, and not the decoded ids."""
    videos: list[RecordedClip]


def find_sample(store: str, sample_id: str, release: str | None, progress: Progress) -> ShownSample:
    """The start of an id will do. Without `release`, it looks in what the last build made."""
    if not (start := sample_id.strip().lower()):
        raise SettingsError("The sample id is empty. Give one from the manifest or the report.")
    subject = find_subject(Store.existing(store), release, progress)
    subject.require_tokenized()
    columns = ["sample_id", "row", "sequence_length", "supervised_tokens"]
    matches, places = [], RowPlaces.in_work(subject.inputs, subject.partitions)
    for partition in subject.partitions:
        table = read_table(subject.store, partition.file("samples"), columns)
        found = pc.indices_nonzero(pc.starts_with(table[0], start).combine_chunks()).to_pylist()
        matches += [(partition, index, table.slice(index, 1).to_pylist()[0]) for index in found]
    if len(matches) > 1:
        raise StoreError(f"{len(matches):,} ids start with {start!r}. Give more of it.")
    if not matches:
        rejects = merged_rejects(subject.store, subject.partitions)
        for row in rejects.filter(pc.starts_with(rejects["sample_id"], start)).to_pylist()[:1]:
            where = places.of(row["shard"], row["row"])
            raise StoreError(f"{where} was rejected as {row['reason']}: {row['detail']}")
        raise StoreError(
            f'No sample has the id {sample_id}. "mm-assets trace" also searches older releases.'
        )
    ((partition, index, facts),) = matches
    if facts["row"] in subject.excluded(partition):
        raise StoreError(f'{facts["sample_id"]} is excluded. "mm-assets exclude --list" says why.')
    if subject.provenance:
        left_out = Contents(subject.store, subject.provenance.release).left_out()
        for row in left_out.filter(pc.field("sample_id") == facts["sample_id"]).to_pylist():
            where = places.of(row["shard"], row["row"])
            raise StoreError(f"{where} is left out as {row['reason']}: {row['detail']}")
    tokens, (vocabulary, problem) = subject.tokens(partition), subject.vocabulary()
    record = tokens.record(index)
    return ShownSample(
        facts["sample_id"],
        record["content_id"],
        subject.release,
        partition.shard.path,
        record["row"],
        places.of(partition.shard.path, record["row"]),
        facts["sequence_length"],
        facts["supervised_tokens"],
        record["metadata"],
        *transcript.read(tokens, index, vocabulary),
        note=problem,
        videos=list(recorded_clips(record).values()),
    )
