"""Finds in the source the media that a partition's requests are for."""

from collections import defaultdict
from collections.abc import Generator, Set
from dataclasses import replace
from functools import partial

from mm_assets.conversation import Request
from mm_assets.errors import ShardChanged
from mm_assets.pipeline import undecodable
from mm_assets.pipeline.inputs import PartitionState
from mm_assets.pipeline.worker import Worker
from mm_assets.sources.kinds import MediaJob, kind_named
from mm_assets.sources.rows import Row
from mm_assets.store.formats.tables import stream_rows


def media_jobs(worker: Worker, partition: PartitionState, keys: Set[bytes]) -> Generator[MediaJob]:
    """A job for each of `keys`, in the order in which the source first shows their media."""
    inputs = worker.inputs
    wanted = {
        row["key"]: Request.from_stored(row)
        for row in stream_rows(inputs.store, partition.file("requests"))
        if bytes.fromhex(row["key"]) in keys
    }
    first_uses: dict[int, list[tuple[str, Request]]] = defaultdict(list)
    columns = ["row", "media_names", "feature_keys"]
    for sample in stream_rows(inputs.store, partition.file("samples"), columns):
        for name, key in zip(sample["media_names"], sample["feature_keys"], strict=True):
            if key in wanted:
                first_uses[sample["row"]].append((name, wanted.pop(key)))
    for row in partition.rows(inputs.source, first_uses.keys()):
        for name, request in first_uses[row.number]:
            job = media_job(row, name, request, f"{partition.shard.path}, row {row.number}, {name}")
            yield noting_damage(worker, job)


def noting_damage(worker: Worker, job: MediaJob) -> MediaJob:
    """A clip that does not decode is then passed over, and a build rejects its rows."""
    if job.request.kind != "video":
        return job
    note = (lambda *_: None) if worker.only_checks else undecodable.note
    return replace(job, on_reject=partial(note, worker.inputs.store, job.request))


def media_job(row: Row, name: str, request: Request, place: str) -> MediaJob:
    # Features outlive a failed build, so their input is checked before they are filed by key.
    if (file := row.open_recorded(name, request.input_digest)) is None:
        raise ShardChanged(place)
    load = partial(kind_named(request.kind).load, file, request.parameters)
    return MediaJob(request, load, place)
