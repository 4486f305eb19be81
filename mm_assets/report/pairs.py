"""Two rows that overlap, side by side."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow.compute as pc

from mm_assets.errors import MMAssetsError, RowRejected
from mm_assets.io.digests import digest_bytes
from mm_assets.lineage.leaks import Leak
from mm_assets.pipeline.inputs import PartitionState
from mm_assets.report.census import Census, with_ids
from mm_assets.report.pictures import small_url
from mm_assets.report.subject import Subject
from mm_assets.report.wording import clipped
from mm_assets.sources.pictures.decoding import decode_image
from mm_assets.sources.pictures.sketches import pixels_digest
from mm_assets.sources.rows import Row
from mm_assets.store.formats.tables import read_table

_CHARACTERS = 400


@dataclass(frozen=True)
class Side:
    role: str
    place: str
    question: str | None = None
    """None where the row is out of reach, or excluded."""
    url: str | None = None


def leak_pairs(subject: Subject, census: Census, leaks: Sequence[Leak]) -> list[tuple[Side, Side]]:
    ids = [one for leak in leaks for one in (leak.sample_id, leak.train_sample_id)]
    samples = {one["sample_id"]: one for one in with_ids(census.samples, ids).to_pylist()}

    def side(sample_id: str, image: str | None) -> Side:
        sample = samples[sample_id]
        role = f"{sample['split']} · {sample_id}"
        return _own(subject, role, subject.partitions[sample["partition"]], sample["row"], image)

    return [(side(k.sample_id, k.image), side(k.train_sample_id, k.train_image)) for k in leaks]


def overlap_pairs(subject: Subject, left_out: Sequence[dict]) -> Iterator[tuple[Side, Side]]:
    """Of rows that were left out as `eval_overlap`."""
    sets = subject.inputs.eval_sets
    for row in left_out:
        own = (
            partition for partition in subject.partitions if partition.shard.path == row["shard"]
        )
        partition = next(c for c in own if row["row"] < c.facts.first_row + c.facts.rows)
        table = read_table(subject.store, partition.file("overlaps"))
        (pair,) = table.filter(pc.field("row") == row["row"]).to_pylist()
        number, shard, theirs = pair["eval_set"], pair["eval_shard"], pair["eval_row"]
        place, read = f"{shard}, row {theirs}", partial(sets.row, number, shard, theirs)
        yield (
            _own(subject, f"left out · {row['sample_id']}", partition, row["row"], pair["image"]),
            _side(subject, f"evaluation set {number + 1}", place, read, pair["eval_image"]),
        )


def _own(
    subject: Subject, role: str, partition: PartitionState, number: int, image: str | None
) -> Side:
    def read() -> Row:
        (row,) = subject.inputs.source.rows(
            partition.facts, partition.overlay, [number], all_pictures=False
        )
        return row

    place = f"{partition.shard.path}, row {number}"
    if number in subject.excluded(partition):
        return Side(role, place)
    return _side(subject, role, place, read, image)


def _side(
    subject: Subject, role: str, place: str, read: Callable[[], Row], image: str | None
) -> Side:
    try:
        row, url = read(), None
        asked = (text for m in row.conversation().messages if m.role == "user" for text in m.texts)
        if image and (data := row.image_bytes(image)):
            picture = decode_image(data, subject.inputs.settings.decode)
            excluded = subject.inputs.exclusions.by_digest().keys()
            if excluded and excluded & {digest_bytes(data), pixels_digest(picture)}:
                return Side(role, place)
            url = small_url(picture)
        return Side(role, place, clipped(" ".join(asked), _CHARACTERS), url)
    except (MMAssetsError, RowRejected):
        return Side(role, place)
