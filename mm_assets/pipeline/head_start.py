"""Validates a first build's rows while that build opens its model.

Importing the libraries, and fetching and hashing the weights, keep one core busy and Python's lock
held. So other processes take partitions meanwhile, and leave receipts for the plan to find.
"""

import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

from mm_assets.errors import MMAssetsError
from mm_assets.libraries import importing
from mm_assets.pipeline.build import Build
from mm_assets.pipeline.draft import read_draft, write_draft
from mm_assets.pipeline.executors.pool import ROWS_PER_PROCESS, LocalPool
from mm_assets.pipeline.executors.tasks import run_stage
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.steps.order import wanted_stages
from mm_assets.pipeline.steps.stage import CpuStage
from mm_assets.pipeline.steps.validated_rows import NAME
from mm_assets.pipeline.worker import Worker
from mm_assets.store.store import RECEIPTS
from mm_assets.threads import core_count

_FEWEST_ROWS = 400
"""Decoding this many pictures takes as long as starting a process."""
_BYTES_OF_A_PICTURE = 10_000


@contextmanager
def head_start(build: Build) -> Iterator[None]:
    """Opens the model at its end. What goes wrong with the rows is left for their stage to tell."""
    inputs, progress = build.inputs, build.progress
    if not (rows := _rows_to_validate(inputs)):
        with importing():
            yield
        return
    write_draft(inputs.store, read_draft(inputs.store).extended(runs=[build.run_id]))
    with closing(LocalPool(inputs, build.run_id, progress, rows, build.idle, apart=True)) as pool:
        progress.start(NAME, rows, "rows")
        tasks = [(one.key, pool.submit(_validate, one)) for one in inputs.partitions]
        with importing():
            yield
        build.require_device()
        inputs.contract("encoder")
        # The stage takes the rest, with this core too. The first task's process has been paid for.
        started = [(key, task) for key, task in reversed(tasks[1:]) if not task.cancel()]
        for key, task in (tasks[0], *started):
            progress.wait_for(task)
            with suppress(MMAssetsError):
                build.built.update((stage, key) for stage in task.result())


def _rows_to_validate(inputs: Inputs) -> int:
    """0 unless a process would pay for its start."""
    if inputs.settings.dask_scheduler or core_count() == 1 or not inputs.partitions:
        return 0
    if any(inputs.store.files.walk(f"{RECEIPTS}/{NAME}")):
        return 0
    with suppress(MMAssetsError):
        outlines = [inputs.source.file(shard.path).outline() for shard in inputs.shards]
        rows = sum(count for outline in outlines for _, count, _ in outline.ranges)
        size = sum(shard.size for shard in inputs.shards)
        first = inputs.source.inspect(inputs.partitions[0].key)
        has_media = first.pictures_sha256 or size > rows * _BYTES_OF_A_PICTURE
        return rows if rows >= (_FEWEST_ROWS if has_media else ROWS_PER_PROCESS) else 0
    return 0


def _validate(worker: Worker, partition: PartitionState) -> list[str]:
    """At a low priority, since the build can go no further until its one busy thread is done."""

    def validate(partition: PartitionState) -> list[str]:
        if sys.platform == "linux":  # Where it is a thread's own, and so ends with this task.
            os.nice(5)
        for stage in wanted_stages(worker.inputs.settings, NAME):
            spec = stage.spec(worker.inputs, partition)
            assert spec
            assert isinstance(stage, CpuStage)
            partition = partition.extended(run_stage(worker, stage, partition, spec))
        return list(partition.receipts)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(validate, partition).result()
