"""Hands a stage's work to a pool, all at once, and yields each partition as it is done."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from mm_assets.errors import ShardError, StoreError
from mm_assets.pipeline.executors.tasks import (
    CHUNK_NOTES,
    NO_DEVICE,
    ChunkResult,
    run_chunk,
    run_stage,
)
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.run_info import run_info
from mm_assets.pipeline.steps.stage import CpuStage, ModelStage
from mm_assets.pipeline.undecodable import ClipsRejected, has_new_notes
from mm_assets.pipeline.worker import Pool
from mm_assets.store.features import READ_THREADS, Features, repair
from mm_assets.store.formats.digests import SHORT, joined
from mm_assets.store.formats.segments import FeatureKind, References
from mm_assets.store.receipts import Receipt, TaskSpec
from mm_assets.store.records import FileRef
from mm_assets.store.references import write_references
from mm_assets.threads import map_ahead

Job = tuple[PartitionState, TaskSpec]

_CHUNKS_FOR_A_DEVICE, _CHUNK_ENTRIES = 4, 8192
_FRUITLESS_ROUNDS = 3


@dataclass(frozen=True)
class Outcome:
    partition_key: str
    result: Receipt | ShardError
    computed: int = 0
    """Entries that went through a model for it."""
    clips: int = 0
    """Among those."""


def run_cpu_stage(
    stage: CpuStage, jobs: Sequence[Job], pool: Pool, progress: Progress
) -> Iterator[Outcome]:
    if stage.size:
        progress.start(stage.name, sum(stage.size(partition) for partition, _ in jobs), "rows")
    else:
        progress.start(stage.name, len(jobs), "partitions")
    largest_first = sorted(jobs, key=lambda job: -job[0].shard.size)
    running = [(job[0].key, pool.submit(run_stage, stage, *job)) for job in largest_first]
    for key, future in running:
        progress.wait_for(future)
        progress.advance(0 if stage.size else 1)
        try:
            yield Outcome(key, future.result())
        except ShardError as error:
            yield Outcome(key, error)
    progress.tick()


def run_model_stage(
    inputs: Inputs,
    stage: ModelStage,
    jobs: Sequence[Job],
    pool: Pool,
    progress: Progress,
    run_id: str,
    results: dict[str, list[ChunkResult]] | None = None,
) -> Iterator[Outcome]:
    """Goes round again for partitions that lost entries, or share some with one that failed.

    `results` keeps the work done for a partition that ends in `ClipsRejected`, for the next call.
    """
    store, left = inputs.store, {partition.key: (partition, spec) for partition, spec in jobs}
    results = defaultdict(list) if results is None else results
    damaged: set[FileRef] = set()
    fruitless = 0
    while count := len(left):
        needs = _Needs(inputs, stage, list(left.values()), run_id, results)
        if found := needs.features.damaged:
            damaged |= found
            repair(store, stage.name, found)
            needs = replace(needs)  # Which searches again.
        ended = needs.meet(pool, progress)
        # In a bucket, the time goes in waiting for answers.
        for one in map_ahead(needs.record, ended, READ_THREADS, READ_THREADS if store.copy else 1):
            del left[one.partition_key]
            yield one
        fruitless = fruitless + 1 if len(left) == count else 0
        if fruitless == _FRUITLESS_ROUNDS:
            raise StoreError(
                f"What {stage.name} writes for {next(iter(left))} does not read back. Check the "
                f"disk under {store.location}, and that nothing is deleting its files."
            )
    if damaged:  # For other releases, since the entries that were hit have been made again.
        repair(store, stage.name, damaged)
    list(map_ahead(store.files.delete, store.files.list(CHUNK_NOTES), READ_THREADS, READ_THREADS))


def count_missing(
    inputs: Inputs, stage: ModelStage, jobs: Sequence[Job]
) -> dict[str, tuple[int, int]]:
    """How many pictures and how many clips would go through the model for each partition."""
    needs = _Needs(inputs, stage, jobs)
    found = ((job[0], len(new), needs.clips(job[0], new)) for job, new, _ in needs.missing())
    return {partition.key: (count - clips, clips) for partition, count, clips in found}


def record_entries(
    inputs: Inputs, stage: ModelStage, jobs: Sequence[Job], run_id: str
) -> dict[str, Receipt]:
    """The receipts of those partitions for which the store has every entry. It needs no model."""
    needs = _Needs(inputs, stage, jobs, run_id)
    found = ((job, needs.references(job[0])) for job in jobs)
    return {job[0].key: needs.commit(job, one) for job, one in found if one is not None}


@dataclass(frozen=True)
class _Needs:
    """The entries that some partitions need, against those that the store has."""

    inputs: Inputs
    stage: ModelStage
    jobs: Sequence[Job]
    run_id: str = ""
    results: dict[str, list[ChunkResult]] = field(default_factory=lambda: defaultdict(list))

    @cached_property
    def features(self) -> Features:
        return self._search(self.stage.kind(self.inputs))

    @cached_property
    def origins(self) -> Features | None:
        derivation = self.stage.derivation(self.inputs)
        return self._search(derivation.kind) if derivation else None

    def _search(self, kind: FeatureKind) -> Features:
        keys = joined((self._keys(partition) for partition, _ in self.jobs), SHORT)
        return Features(self.inputs.store, kind, keys).search(self.stage.name)

    def _keys(self, partition: PartitionState) -> np.ndarray:
        return self.stage.keys(self.inputs.store, partition)

    def clips(self, partition: PartitionState, numbers: np.ndarray) -> int:
        return int(self.stage.clips(self.inputs.store, partition)[numbers].sum())

    def missing(self) -> Iterator[tuple[Job, np.ndarray, np.ndarray]]:
        """The entries that each partition is the first to lack: to compute, and to derive."""
        features, origins = self.features, self.origins
        claimed = np.zeros(len(features), np.bool_)
        for partition, spec in self.jobs:
            numbers = self.stage.needed(self.inputs.store, partition)
            keys = self._keys(partition)[numbers]
            own = features.missing(keys) & ~claimed[features.slots(keys)]
            claimed[features.slots(keys)] = True
            new = own & origins.missing(keys) if origins else own
            yield (partition, spec), numbers[new], numbers[own & ~new]

    def meet(self, pool: Pool, progress: Progress) -> Iterator[tuple[Job, References | ShardError]]:
        """A partition's entries are in its own chunks or in earlier ones, so they end in order."""
        running = self._submit(pool, progress)
        for partition, spec in self.jobs:
            failure = None
            for future in running.pop(partition.key, ()):
                progress.wait_for(future)
                try:
                    result = future.result()
                except ShardError as error:
                    failure = error
                    continue
                while result.segments:
                    self.features.add(result.segments.pop())
                self.results[partition.key].append(result)
            if (found := failure or self.references(partition)) is not None:
                yield (partition, spec), found
            elif has_new_notes(self.inputs.store, partition):
                yield (partition, spec), ClipsRejected()

    def _submit(self, pool: Pool, progress: Progress) -> dict[str, list[Future]]:
        """Cuts what is missing into even chunks. Each has one partition, whose rows it reads."""
        missing, size, running = list(self.missing()), _CHUNK_ENTRIES, defaultdict(list)
        if total := sum(len(new) for _, new, _ in missing):
            clips = sum(self.clips(job[0], new) for job, new, _ in missing if len(new))
            units = [self.stage.unit] * (clips < total) + ["clips"] * (clips > 0)
            progress.start(self.stage.name, total, " and ".join(units))
            # A device idles at the start of a chunk, so one that is alone gets as few as can be.
            if (devices := pool.device_count()) > 1:
                size = min(size, math.ceil(total / (devices * _CHUNKS_FOR_A_DEVICE)))
        for (partition, spec), new, derivable in missing:
            submit = partial(pool.submit, run_chunk, self.stage, partition, spec)
            for numbers in _even_parts(new, size):
                running[partition.key].append(submit(numbers, on_device=True))
            for numbers in _even_parts(derivable, _CHUNK_ENTRIES):
                assert self.origins
                origins = self.origins.references(self._keys(partition)[numbers])
                running[partition.key].append(submit(numbers, origins))
        return running

    def references(self, partition: PartitionState) -> References | None:
        """None unless every entry that is needed lies in a sound segment."""
        found = self.features.references(self._keys(partition))
        whole = found.filled()[self.stage.needed(self.inputs.store, partition)].all()
        return found if whole and self.features.damaged.isdisjoint(found.segments) else None

    def record(self, ended: tuple[Job, References | ShardError]) -> Outcome:
        job, found = ended
        if isinstance(found, ClipsRejected):
            return Outcome(job[0].key, found)
        result = found if isinstance(found, ShardError) else self.commit(job, found)
        chunks = self.results.pop(job[0].key, ())
        computed, clips = sum(one.computed for one in chunks), sum(one.clips for one in chunks)
        return Outcome(job[0].key, result, computed, clips)

    def commit(self, job: Job, references: References) -> Receipt:
        (partition, spec), stage, store = job, self.stage, self.inputs.store
        rows, filled = stage.rows(store, partition), references.filled()
        assert stage.is_ragged(self.inputs) or (references.rows == rows[:, None])[filled].all()
        results = [one for one in self.results[partition.key] if one.computed]
        computed, seconds = sum(r.computed for r in results), sum(r.seconds for r in results)
        summary = {
            "entries": len(references),
            "computed": computed,
            "reused": len(stage.needed(store, partition)) - computed,
            "positions": int(rows.sum()),
            "model_seconds": round(seconds, 3),
            "schema": {n: [t.dtype, *t.shape] for n, t in references.kind.outputs.items()},
        }
        if clips := sum(result.clips for result in results):
            summary["videos_computed"] = clips
        devices = ", ".join(sorted({result.device for result in results})) or NO_DEVICE
        made = run_info(self.run_id, seconds, devices)
        outputs = {stage.output: write_references(store, stage.name, references)}
        return store.commit(Receipt(spec=spec, outputs=outputs, summary=summary, run_info=made))


def _even_parts(numbers: np.ndarray, size: int) -> list[np.ndarray]:
    return np.array_split(numbers, math.ceil(len(numbers) / size)) if len(numbers) else []
