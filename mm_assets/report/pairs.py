"""Two rows that overlap, side by side."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.errors import MMAssetsError, RowRejected
from mm_assets.lineage.leaks import Leak
from mm_assets.pipeline.inputs import PartitionState
from mm_assets.report.clips import evenly, side_by_side, small_frames
from mm_assets.report.pictures import Budget
from mm_assets.report.subject import Subject
from mm_assets.sources.pictures.decoding import decode_image
from mm_assets.sources.rows import Row
from mm_assets.sources.validation import MediaCheck
from mm_assets.store.formats.tables import read_table

_SMALL, _SMALL_BYTES, _FRAMES = (256, 256), 40_000, 3


@dataclass(frozen=True)
class Side:
    role: str
    place: str
    question: str | None = None
    """None where the row is out of reach, or excluded."""
    url: str | None = None


def leak_pairs(subject: Subject, samples: pa.Table, leaks: Sequence[Leak]) -> list[list[Side]]:
    ids = [one for leak in leaks for one in (leak.sample_id, leak.train_sample_id)]
    found = samples.filter(pc.is_in(samples["sample_id"], pa.array(ids, pa.string())))
    by_id = {one["sample_id"]: one for one in found.to_pylist()}

    def side(sample_id: str, image: str | None) -> Side:
        sample = by_id[sample_id]
        role = f"{sample['split']} · {sample_id}"
        return _own(subject, role, subject.partitions[sample["partition"]], sample["row"], image)

    return [[side(k.sample_id, k.image), side(k.train_sample_id, k.train_image)] for k in leaks]


def overlap_pairs(subject: Subject, left_out: Sequence[dict]) -> Iterator[list[Side]]:
    """Of rows that were left out as `eval_overlap`."""
    for row in left_out:
        partition = subject.partition_of(row["shard"], row["row"])
        table = read_table(subject.store, partition.file("overlaps"))
        (pair,) = table.filter(pc.field("row") == row["row"]).to_pylist()
        number, shard, theirs = pair["eval_set"], pair["eval_shard"], None
        with suppress(MMAssetsError):
            theirs = subject.inputs.eval_sets.row(number, shard, pair["eval_row"])
        place = f"{shard}, row {pair['eval_row']}"
        yield [
            _own(subject, f"left out · {row['sample_id']}", partition, row["row"], pair["image"]),
            _side(subject, f"evaluation set {number + 1}", place, theirs, pair["eval_image"]),
        ]


def _own(
    subject: Subject, role: str, partition: PartitionState, number: int, image: str | None
) -> Side:
    row = subject.rows(partition, [number]).get(number)
    return _side(subject, role, f"{partition.shard.path}, row {number}", row, image)


def _side(subject: Subject, role: str, place: str, row: Row | None, image: str | None) -> Side:
    if row is None:
        return Side(role, place)
    try:
        asked = (text for m in row.conversation().messages if m.role == "user" for text in m.texts)
        url, settings = None, subject.inputs.settings
        for media in (one for one in row.conversation().media if one.key == image):
            # Copies are found by whole files.
            facts = MediaCheck(settings).describe(row, replace(media, start=None, end=None))
            digests = {facts.sha256, facts.pixels_sha256, *facts.frame_ids.split()}
            if subject.inputs.exclusions.by_digest().keys() & digests:
                return Side(role, place)
            if media.kind == "video":
                numbers, read = evenly(facts.frames, _FRAMES), {"decode": settings.decode}
                picture = side_by_side(small_frames(row.open(media), read, numbers))
            else:
                picture = decode_image(row.open(media).read(), settings.decode)
                picture.thumbnail(_SMALL)
            url = Budget(_SMALL_BYTES).data_url(picture)
        return Side(role, place, " ".join(asked), url)
    except (MMAssetsError, RowRejected):
        return Side(role, place)
