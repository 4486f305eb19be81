"""Hands a stage's shards to workers, largest first, and yields each as it ends."""

import math
import queue
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from mm_assets.errors import ShardError, StoreError
from mm_assets.pipeline.executors.assignment import Assignment, Job, largest_first
from mm_assets.pipeline.executors.tasks import (
    Effort,
    EntryLost,
    assemble_partition,
    compute_entries,
    run_stage,
)
from mm_assets.pipeline.executors.worker import Pool
from mm_assets.pipeline.inputs import Inputs
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.steps.stage import CpuStage, ModelStage
from mm_assets.store.receipts import Receipt

_ASSEMBLIES_QUEUED = 256
_FRUITLESS_ROUNDS = 3


@dataclass(frozen=True)
class Outcome:
    shard: str
    result: Receipt | ShardError
    computed: int = 0
    """Entries that went through a model for it."""


def run_cpu_stage(
    stage: CpuStage, jobs: Sequence[Job], pool: Pool, progress: Progress
) -> Iterator[Outcome]:
    if stage.size:
        progress.start(stage.name, sum(stage.size(partition) for partition, _ in jobs), "rows")
    else:
        progress.start(stage.name, len(jobs), "partitions")
    running = _Running()
    for partition, spec in largest_first(jobs):
        running.add(partition.key, pool.submit(run_stage, stage, partition, spec))
    for shard, future in running.as_they_end(progress):
        progress.advance(0 if stage.size else 1)
        try:
            yield Outcome(shard, future.result())
        except ShardError as error:
            yield Outcome(shard, error)
    progress.tick()


def count_missing(inputs: Inputs, stage: ModelStage, jobs: Sequence[Job]) -> dict[str, int]:
    """How many entries each shard would compute."""
    return {
        share.partition.key: len(share.missing) for share in Assignment(inputs, stage, jobs).shares
    }


def run_model_stage(
    inputs: Inputs, stage: ModelStage, jobs: Sequence[Job], pool: Pool, progress: Progress
) -> Iterator[Outcome]:
    """Goes round again for shards whose entries' owner failed, or whose entries were lost."""
    left = {partition.key: (partition, spec) for partition, spec in jobs}
    efforts: dict[str, list[Effort]] = defaultdict(list)
    fruitless = 0
    while left:
        count = len(left)
        assignment = Assignment(inputs, stage, list(left.values()))
        for shard, result in _run_round(stage, assignment, efforts, pool, progress):
            del left[shard]
            yield Outcome(shard, result, sum(effort.entries for effort in efforts[shard]))
        fruitless = fruitless + 1 if len(left) == count else 0
        if fruitless == _FRUITLESS_ROUNDS:
            raise StoreError(
                f"What {stage.name} writes for {next(iter(left))} does not read back. Check the "
                f"disk under {inputs.store.location}, and that nothing is deleting its files."
            )


def _run_round(
    stage: ModelStage,
    assignment: Assignment,
    efforts: dict[str, list[Effort]],
    pool: Pool,
    progress: Progress,
) -> Iterator[tuple[str, Receipt | ShardError]]:
    running, shares = _Running(), {share.partition.key: share for share in assignment.shares}
    total = sum(len(share.missing) for share in shares.values())
    if total:
        progress.start(stage.name, total, stage.unit)
        devices = pool.device_count()
        for shard, share in shares.items():
            # A shard with more than one device's share of the work is cut up, so none idles.
            parts = min(len(share.missing), math.ceil(len(share.missing) * devices / total))
            for part in range(parts):
                task = (stage, share.partition, share.spec, share.missing[part::parts])
                running.add(shard, pool.submit(compute_entries, *task, on_device=True))
    unassembled = dict(shares)
    failed: set[str] = set()
    waiting: dict[str, list[str]] = defaultdict(list)
    waits = {shard: len(share.waits_for) for shard, share in shares.items()}
    ready: deque[str] = deque()
    assembling: set[Future] = set()

    def check(shard: str) -> None:
        if shard in unassembled and not (running.tasks[shard] or waits[shard]):
            ready.append(unassembled.pop(shard).partition.key)

    def assemble_ready() -> None:
        # Only so many, since each holds the places of all its entries.
        while ready and len(assembling) < _ASSEMBLIES_QUEUED:
            share = shares[shard := ready.popleft()]
            task = (stage, share.partition, share.spec, assignment.extents(share), efforts[shard])
            assembling.add(future := pool.submit(assemble_partition, *task))
            running.add(shard, future)

    names = list(shares)
    for shard, share in shares.items():
        for owner in share.waits_for.tolist():
            waiting[names[owner]].append(shard)
        check(shard)
    assemble_ready()
    for shard, future in running.as_they_end(progress):
        assembling.discard(future)
        assemble_ready()
        try:
            result = future.result()
        except EntryLost:
            continue
        except ShardError as error:
            unassembled.pop(shard, None)
            if shard not in failed:
                failed.add(shard)
                yield shard, error
            continue
        if isinstance(result, Effort):
            efforts[shard].append(result)
            check(shard)
            assemble_ready()
            continue
        if waiting[shard]:
            assignment.note_assembled(result)
        for other in waiting[shard]:
            waits[other] -= 1
            check(other)
        assemble_ready()
        yield shard, result


class _Running:
    """Not `concurrent.futures.wait`, which looks at every future each time that one ends."""

    def __init__(self) -> None:
        self.tasks: Counter[str] = Counter()
        """Unfinished ones, by shard."""
        self._ended: queue.SimpleQueue[tuple[str, Future]] = queue.SimpleQueue()

    def add(self, shard: str, future: Future) -> None:
        self.tasks[shard] += 1
        future.add_done_callback(lambda ended: self._ended.put((shard, ended)))

    def as_they_end(self, progress: Progress) -> Iterator[tuple[str, Future]]:
        """Includes those that are added meanwhile."""
        while self.tasks:
            try:
                shard, future = self._ended.get(timeout=0.5)
            except queue.Empty:
                progress.tick()
                continue
            self.tasks[shard] -= 1
            if not self.tasks[shard]:
                del self.tasks[shard]
            progress.tick()
            yield shard, future
