"""Validates a first build's first partition while that build opens its model.

Importing the libraries, and fetching and hashing the weights, keep one core busy and Python's lock
held. So a second process decodes media meanwhile, and leaves receipts for the plan to find.
"""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from mm_assets.errors import MMAssetsError
from mm_assets.pipeline.build import Build
from mm_assets.pipeline.draft import read_draft, write_draft
from mm_assets.pipeline.executors.pool import LocalPool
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
        yield
        return
    write_draft(inputs.store, read_draft(inputs.store).extended(runs=[build.run_id]))
    with closing(LocalPool(inputs, build.run_id, progress, apart=True)) as pool:
        progress.start(NAME, rows, "rows")
        validating = pool.submit(_validate, inputs.partitions[0])
        yield
        build.require_device()
        inputs.contract("encoder")
        progress.wait_for(validating)
    with suppress(MMAssetsError):
        build.built.update((stage, inputs.partitions[0].key) for stage in validating.result())


def _rows_to_validate(inputs: Inputs) -> int:
    """0 unless a process would pay for its start."""
    if inputs.settings.dask_scheduler or core_count() == 1 or not inputs.partitions:
        return 0
    if any(inputs.store.files.walk(f"{RECEIPTS}/{NAME}")):
        return 0
    with suppress(MMAssetsError):
        facts = inputs.source.inspect(inputs.partitions[0].key)
        rows = facts.rows * sum(one.shard == inputs.shards[0] for one in inputs.partitions)
        has_media = facts.pictures_sha256 or facts.size > rows * _BYTES_OF_A_PICTURE
        return facts.rows if has_media and facts.rows >= _FEWEST_ROWS else 0
    return 0


def _validate(worker: Worker, partition: PartitionState) -> list[str]:
    os.nice(5)  # The build can go no further until its one busy thread is done.
    for stage in wanted_stages(worker.inputs.settings, NAME):
        spec = stage.spec(worker.inputs, partition)
        assert spec
        assert isinstance(stage, CpuStage)
        partition = partition.extended(run_stage(worker, stage, partition, spec))
    return list(partition.receipts)
