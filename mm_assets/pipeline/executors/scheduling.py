"""Hands a stage's shards to workers, largest first, and yields each as it ends."""

import math
import queue
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from mm_assets.errors import ShardError, StoreError
from mm_assets.pipeline.executors.reuse import in_checkpoints, in_partitions
from mm_assets.pipeline.executors.tasks import (
    Effort,
    EntryLost,
    assemble_partition,
    compute_entries,
    run_stage,
)
from mm_assets.pipeline.executors.worker import Pool
from mm_assets.pipeline.inputs import Chain, Inputs
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.steps.stage import CpuStage, ModelStage
from mm_assets.store.receipts import Receipt, Work

Job = tuple[Chain, Work]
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
        progress.start(stage.name, sum(stage.size(chain) for chain, _ in jobs), "rows")
    else:
        progress.start(stage.name, len(jobs), "partitions")
    running = _Running()
    for chain, work in _largest_first(jobs):
        running.add(chain.key, pool.submit(run_stage, stage, chain, work))
    for shard, future in running.as_they_end(progress):
        progress.advance(0 if stage.size else 1)
        try:
            yield Outcome(shard, future.result())
        except ShardError as error:
            yield Outcome(shard, error)
    progress.tick()


@dataclass
class Assignment:
    """One shard's share of a model stage."""

    chain: Chain
    work: Work
    missing: list[bytes] = field(default_factory=list)
    """The entries that this shard computes."""
    packs: set[str] = field(default_factory=set)
    """Where the others lie."""
    waits_for: set[str] = field(default_factory=set)
    """Earlier shards that own some of its entries."""


def assign(inputs: Inputs, stage: ModelStage, jobs: Sequence[Job]) -> dict[str, Assignment]:
    """An entry that no partition holds is owned by the first shard to need it."""
    store, kinds = inputs.store, stage.pack_kinds(inputs)
    jobs = _largest_first(jobs)
    entries = [stage.entries(store, chain) for chain, _ in jobs]
    finished = in_partitions(store, stage.name, kinds, {k for e in entries for k, _ in e})
    saved = in_checkpoints(store, kinds)
    owners: dict[bytes, str] = {}
    assignments = {}
    for (chain, work), shard_entries in zip(jobs, entries, strict=True):
        shard = chain.key
        share = assignments[shard] = Assignment(chain, work)
        spare = stage.unneeded(store, chain)
        for key in dict(shard_entries):
            if key in finished:
                share.packs |= finished.packs_with([key])
            elif key in spare:
                share.packs |= saved.packs_with([key] if key in saved else [])
            elif owners.setdefault(key, shard) != shard:
                share.waits_for.add(owners[key])
            elif key in saved:
                share.packs |= saved.packs_with([key])
            else:
                share.missing.append(key)
    return assignments


def run_model_stage(
    inputs: Inputs, stage: ModelStage, jobs: Sequence[Job], pool: Pool, progress: Progress
) -> Iterator[Outcome]:
    """Goes round again for shards whose entries' owner failed, or whose entries were lost."""
    left = {chain.key: (chain, work) for chain, work in jobs}
    efforts: dict[str, list[Effort]] = defaultdict(list)
    fruitless = 0
    while left:
        count = len(left)
        assignments = assign(inputs, stage, list(left.values()))
        for shard, result in _run_round(stage, assignments, efforts, pool, progress):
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
    shares: dict[str, Assignment],
    efforts: dict[str, list[Effort]],
    pool: Pool,
    progress: Progress,
) -> Iterator[tuple[str, Receipt | ShardError]]:
    running = _Running()
    total = sum(len(share.missing) for share in shares.values())
    if total:
        progress.start(stage.name, total, stage.unit)
        devices = pool.device_count()
        for shard, share in shares.items():
            # A shard with more than one device's share of the work is cut up, so none idles.
            parts = min(len(share.missing), math.ceil(len(share.missing) * devices / total))
            for part in range(parts):
                task = (stage, share.chain, share.work, share.missing[part::parts])
                running.add(shard, pool.submit(compute_entries, *task, on_device=True))
    unassembled = dict(shares)
    failed: set[str] = set()
    waiting: dict[str, list[str]] = defaultdict(list)

    def assemble_if_ready(shard: str) -> None:
        if shard in unassembled and not (running.tasks[shard] or shares[shard].waits_for):
            share = unassembled.pop(shard)
            assembly = (stage, share.chain, share.work, sorted(share.packs), efforts[shard])
            running.add(shard, pool.submit(assemble_partition, *assembly))

    for shard, share in shares.items():
        for owner in share.waits_for:
            waiting[owner].append(shard)
        assemble_if_ready(shard)
    for shard, future in running.as_they_end(progress):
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
            assemble_if_ready(shard)
            continue
        for other in waiting[shard]:
            shares[other].waits_for.remove(shard)
            shares[other].packs.update(file.name for file in result.outputs.values())
            assemble_if_ready(other)
        yield shard, result


def _largest_first(jobs: Sequence[Job]) -> list[Job]:
    return sorted(jobs, key=lambda job: (-job[0].shard.size, job[0].shard.path, job[0].number))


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
