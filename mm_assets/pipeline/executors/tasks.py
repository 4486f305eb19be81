"""What a worker can be asked to do. Each task may be run twice, and any may be killed."""

import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from mm_assets.encoders.running.devices import describe
from mm_assets.errors import ShardChanged, working_on
from mm_assets.io.digests import digest_json
from mm_assets.pipeline.executors.saving import Saver
from mm_assets.pipeline.inputs import PartitionState
from mm_assets.pipeline.run_info import run_info
from mm_assets.pipeline.steps.stage import CpuStage, ModelStage
from mm_assets.pipeline.worker import Worker
from mm_assets.store.features import READ_THREADS
from mm_assets.store.formats.segments import Outputs, References, open_segment, write_segment
from mm_assets.store.formats.tensors import as_bytes
from mm_assets.store.receipts import Receipt, TaskSpec
from mm_assets.store.records import Damaged, FileRef, seal
from mm_assets.store.store import Store
from mm_assets.threads import map_ahead

CHUNK_NOTES = "scratch/chunks"
"""Which segments each chunk has saved, for the worker that takes over from one that died."""
NO_DEVICE = "none (all reused)"


@dataclass(frozen=True)
class ChunkResult:
    segments: list[References]
    computed: int
    """The entries that went through a model."""
    seconds: float
    device: str
    clips: int = 0
    """Among `computed`."""


def run_stage(
    worker: Worker, stage: CpuStage, partition: PartitionState, spec: TaskSpec
) -> Receipt:
    started = time.monotonic()
    worker.require_contract(stage.contract, spec)
    with working_on(partition.key):
        product = stage.run(worker, partition)
    if stage.spec(worker.inputs, partition) != spec:
        raise ShardChanged(partition.shard.path)
    made = run_info(worker.run_id, time.monotonic() - started)
    receipt = Receipt(spec=spec, outputs=product.outputs, summary=product.summary, run_info=made)
    return worker.inputs.store.commit(receipt)


def run_chunk(
    worker: Worker,
    stage: ModelStage,
    partition: PartitionState,
    spec: TaskSpec,
    numbers: np.ndarray,
    origins: References | None = None,
) -> ChunkResult:
    """Makes these entries of a partition, with the model or from `origins`, saving as it goes."""
    started, inputs = time.monotonic(), worker.inputs
    worker.require_contract(stage.contract, spec)
    store, kind = inputs.store, stage.kind(inputs)
    device = describe(worker.device) if origins is None else NO_DEVICE
    notes = f"{CHUNK_NOTES}/{digest_json([worker.run_id, spec.key, numbers.tolist()])}"
    segments = list(_noted_segments(store, notes))

    def save(entries: Mapping[bytes, Outputs]) -> None:
        made = run_info(worker.run_id, time.monotonic() - started, device)
        segments.append(index := write_segment(store, stage.name, kind, entries, made))
        store.files.write(f"{notes}/{index.segments[0].sha256}.json", seal(index.segments[0]))

    keys = {key.tobytes() for key in stage.keys(store, partition)[numbers].view("V32")}
    keys.difference_update(*(index.key_list() for index in segments))
    if origins is None:
        results = _computed(worker, stage, partition, keys)
    else:
        results = _derived(worker, stage, origins, keys)
    saver, unmade = Saver(save, inputs.settings.checkpoint_seconds), set(keys)
    with closing(saver), working_on(partition.key), closing(results):
        for key, outputs in results:
            saver.add(key, outputs)
            unmade.discard(key)
    # What is unmade is clips that did not decode, or samples that show one.
    worker.advance(len(unmade) if origins is None else 0)
    count = len(numbers) - len(unmade) if origins is None else 0
    clips = max(0, int(stage.clips(store, partition)[numbers].sum()) - len(unmade)) if count else 0
    return ChunkResult(segments, count, time.monotonic() - started, device, clips)


def _noted_segments(store: Store, notes: str) -> Iterator[References]:
    for name in store.files.list(notes):
        with suppress(Damaged):
            file = store.read_record(FileRef, name)
            if store.files.holds(file) and (index := open_segment(store, file)):
                yield index


def _computed(
    worker: Worker, stage: ModelStage, partition: PartitionState, keys: set[bytes]
) -> Generator[tuple[bytes, Outputs]]:
    for key, arrays in stage.compute(worker, partition, keys) if keys else ():
        yield key, {name: as_bytes(array) for name, array in arrays.items()}
        worker.advance(1)


def _derived(
    worker: Worker, stage: ModelStage, origins: References, keys: set[bytes]
) -> Generator[tuple[bytes, Outputs]]:
    store, derivation = worker.inputs.store, stage.derivation(worker.inputs)
    assert derivation
    wanted = {entry: key for entry, key in enumerate(origins.key_list()) if key in keys}
    found = map_ahead(partial(origins.read, store), wanted, READ_THREADS, READ_THREADS)
    damaged: set[FileRef] = set()
    for (entry, key), outputs in zip(wanted.items(), found, strict=True):
        worker.advance(0)
        if outputs:
            yield key, derivation.convert(outputs)
        else:
            damaged.update(origins.take(np.array([entry])).segments)
    for segment in damaged:
        store.files.digest(segment.name)  # So the next search knows, and has the entry computed.
