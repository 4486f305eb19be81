"""Hands a stage's work to a pool, all at once, and yields each partition as it is done."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass

import numpy as np

from mm_assets.errors import ShardError, StoreError
from mm_assets.pipeline.executors.tasks import (
    CHUNK_NOTES,
    NO_DEVICE,
    ChunkResult,
    run_chunk,
    run_stage,
)
from mm_assets.pipeline.executors.worker import Pool
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.run_info import run_info
from mm_assets.pipeline.steps.stage import CpuStage, ModelStage
from mm_assets.store.features import READ_THREADS, Features, repair
from mm_assets.store.formats.digests import SHORT, WHOLE, joined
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

    @property
    def shard(self) -> str:  # TRANSITION
        return self.partition_key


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
        _wait_for(future, progress)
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
    run_id: str = "",  # TRANSITION
) -> Iterator[Outcome]:
    """Goes round again for partitions that lost entries, or share some with one that failed."""
    store, left = inputs.store, {partition.key: (partition, spec) for partition, spec in jobs}
    results: dict[str, list[ChunkResult]] = defaultdict(list)
    damaged: set[FileRef] = set()
    fruitless = 0
    while left:
        jobs = list(left.values())
        features = _search(inputs, stage, stage.kind(inputs), jobs)
        if features.damaged:
            damaged |= features.damaged
            repair(store, stage.name, features.damaged)
            features = _search(inputs, stage, features.kind, jobs)
        running = _submit(inputs, stage, jobs, features, pool, progress)
        ended = _as_they_end(inputs, stage, jobs, features, running, results, progress)

        def record(one: tuple[Job, References | ShardError]) -> Outcome:
            job, found = one
            own = results[job[0].key]
            if not isinstance(found, ShardError):
                found = _record(inputs, stage, job, found, own, run_id)
            return Outcome(job[0].key, found, sum(result.computed for result in own))

        # In a bucket, the time goes in waiting for answers.
        for outcome in map_ahead(record, ended, READ_THREADS, READ_THREADS if store.copy else 1):
            del left[outcome.partition_key]
            yield outcome
        fruitless = fruitless + 1 if len(left) == len(jobs) else 0
        if fruitless == _FRUITLESS_ROUNDS:
            raise StoreError(
                f"What {stage.name} writes for {next(iter(left))} does not read back. Check the "
                f"disk under {store.location}, and that nothing is deleting its files."
            )
    if damaged:  # For other releases, now that the entries which were hit have been made again.
        repair(store, stage.name, damaged)
    deque(map_ahead(store.files.delete, store.files.list(CHUNK_NOTES), READ_THREADS, READ_THREADS))


def count_missing(inputs: Inputs, stage: ModelStage, jobs: Sequence[Job]) -> dict[str, int]:
    """How many entries would go through the model for each partition."""
    features = _search(inputs, stage, stage.kind(inputs), jobs)
    return {job[0].key: len(new) for job, new, _, _ in _missing(inputs, stage, jobs, features)}


def record_entries(
    inputs: Inputs, stage: ModelStage, jobs: Sequence[Job], run_id: str
) -> dict[str, Receipt]:
    """The receipts of those partitions for which the store has every entry. It needs no model."""
    features = _search(inputs, stage, stage.kind(inputs), jobs)
    found = ((job, _references(inputs, stage, job[0], features)) for job in jobs)
    return {
        job[0].key: _record(inputs, stage, job, references, [], run_id)
        for job, references in found
        if references is not None
    }


def _search(inputs: Inputs, stage: ModelStage, kind: FeatureKind, jobs: Sequence[Job]) -> Features:
    keys = joined((stage.keys(inputs.store, partition) for partition, _ in jobs), SHORT)
    return Features(inputs.store, kind, keys).search(stage.name)


def _missing(
    inputs: Inputs, stage: ModelStage, jobs: Sequence[Job], features: Features
) -> Iterator[tuple[Job, np.ndarray, np.ndarray, References | None]]:
    """The entries that each partition is the first to lack, in the order of the source.

    It gives the numbers of those to compute, of those to derive, and where their origins lie.
    """
    derivation = stage.derivation(inputs)
    origins = _search(inputs, stage, derivation.kind, jobs) if derivation else None
    claimed = np.zeros(len(features), np.bool_)
    for partition, spec in jobs:
        keys, numbers = stage.keys(inputs.store, partition), stage.needed(inputs.store, partition)
        numbers = numbers[features.missing(keys[numbers]) & ~claimed[features.slots(keys[numbers])]]
        claimed[features.slots(keys[numbers])] = True
        new = origins.missing(keys[numbers]) if origins else np.ones(len(numbers), np.bool_)
        held = origins.references(keys[numbers[~new]]) if origins else None
        yield (partition, spec), numbers[new], numbers[~new], held


def _submit(
    inputs: Inputs,
    stage: ModelStage,
    jobs: Sequence[Job],
    features: Features,
    pool: Pool,
    progress: Progress,
) -> dict[str, deque[Future]]:
    """Cuts what is missing into even chunks. Each has one partition, whose rows it reads."""
    missing = list(_missing(inputs, stage, jobs, features))
    size, running = _CHUNK_ENTRIES, defaultdict[str, deque[Future]](deque)
    if total := sum(len(new) for _, new, _, _ in missing):
        progress.start(stage.name, total, stage.unit)
        # A device idles at the start of a chunk, so one that is alone gets as few as can be.
        if (devices := pool.device_count()) > 1:
            size = min(size, math.ceil(total / (devices * _CHUNKS_FOR_A_DEVICE)))
    for job, new, derivable, origins in missing:
        for part in _even_parts(len(new), size):
            running[job[0].key].append(
                pool.submit(run_chunk, stage, *job, new[part], on_device=True)
            )
        for part in _even_parts(len(derivable), _CHUNK_ENTRIES):
            assert origins is not None
            task = (stage, *job, derivable[part], origins.take(part))
            running[job[0].key].append(pool.submit(run_chunk, *task))
    return running


def _even_parts(count: int, size: int) -> list[np.ndarray]:
    return np.array_split(np.arange(count), math.ceil(count / size)) if count else []


def _as_they_end(
    inputs: Inputs,
    stage: ModelStage,
    jobs: Iterable[Job],
    features: Features,
    running: dict[str, deque[Future]],
    results: dict[str, list[ChunkResult]],
    progress: Progress,
) -> Iterator[tuple[Job, References | ShardError]]:
    """A partition's entries are in its own chunks or in earlier ones, so this goes in order."""
    for partition, spec in jobs:
        failure = None
        for future in running.pop(partition.key, ()):
            _wait_for(future, progress)
            try:
                result = future.result()
            except ShardError as error:
                failure = failure or error
                continue
            while result.segments:
                features.add(result.segments.pop())
            results[partition.key].append(result)
        found = failure or _references(inputs, stage, partition, features)
        if found is not None:
            yield (partition, spec), found


def _references(
    inputs: Inputs, stage: ModelStage, partition: PartitionState, features: Features
) -> References | None:
    """None unless every entry that is needed lies in a sound segment."""
    keys = stage.keys(inputs.store, partition)
    holes = np.isin(keys, np.array(list(stage.unneeded(inputs.store, partition)), WHOLE))
    references = features.references(keys, holes)
    whole = (references.filled() | holes).all() and features.damaged.isdisjoint(references.segments)
    return references if whole else None


def _record(
    inputs: Inputs,
    stage: ModelStage,
    job: Job,
    references: References,
    results: Sequence[ChunkResult],
    run_id: str,
) -> Receipt:
    (partition, spec), store = job, inputs.store
    rows, filled = stage.rows(store, partition), references.filled()
    assert stage.is_ragged(inputs) or (references.rows == rows[:, None])[filled].all()
    computed = sum(result.computed for result in results)
    model_seconds = sum(result.seconds for result in results if result.computed)
    summary = {
        "entries": len(references),
        "computed": computed,
        "reused": int(filled.sum()) - computed,
        "positions": int(rows.sum()),
        "model_seconds": round(model_seconds, 3),
        "schema": {n: [dtype, *shape] for n, (dtype, shape) in references.kind.described().items()},
    }
    devices = ", ".join(sorted({one.device for one in results if one.computed})) or NO_DEVICE
    made = run_info(run_id, sum(result.seconds for result in results), devices)
    outputs = {stage.output: write_references(store, stage.name, references)}
    return store.commit(Receipt(spec=spec, outputs=outputs, summary=summary, run_info=made))


def _wait_for(future: Future, progress: Progress) -> None:
    while not wait([future], timeout=0.5).done:
        progress.tick()
    progress.tick()
