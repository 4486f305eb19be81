"""What a worker can be asked to do. Each task may be run twice, and any may be killed."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import compress
from tempfile import TemporaryFile

import numpy as np

from mm_assets.encoders.running.devices import describe
from mm_assets.errors import ShardChanged, working_on
from mm_assets.pipeline.executors.extents import Extents, Reader
from mm_assets.pipeline.executors.reuse import READ_THREADS, Holdings
from mm_assets.pipeline.executors.saving import Saver
from mm_assets.pipeline.executors.worker import Worker
from mm_assets.pipeline.inputs import PartitionState
from mm_assets.pipeline.run_info import run_info
from mm_assets.pipeline.steps.stage import CpuStage, ModelStage
from mm_assets.store.formats.digests import SHORT
from mm_assets.store.formats.packs import CHECKPOINTS, Checked, PackKind, write_checked
from mm_assets.store.receipts import Receipt, TaskSpec
from mm_assets.store.records import FileRef
from mm_assets.store.store import Store
from mm_assets.threads import map_ahead

_RUN_ENTRIES, _RUN_BYTES = 64, 1 << 20


class EntryLost(Exception):
    """An entry that was counted on has been damaged or deleted since, so it must be made again."""


@dataclass(frozen=True)
class Effort:
    entries: int
    seconds: float
    device: str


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


def compute_entries(
    worker: Worker,
    stage: ModelStage,
    partition: PartitionState,
    spec: TaskSpec,
    numbers: np.ndarray,
) -> Effort:
    """Puts entries through the model, and saves them as checkpoints as it goes."""
    started = time.monotonic()
    worker.require_contract(stage.contract, spec)
    store, kinds = worker.inputs.store, stage.pack_kinds(worker.inputs)
    entries = stage.entries(store, partition)
    keys = [entries[number][0] for number in numbers.tolist()]
    saved, slots = _saved(store, kinds, keys, store.files.list(_checkpoints(spec)))
    missing = set(compress(keys, ~saved.whole()[slots]))
    saver = Saver(store, _checkpoints(spec), kinds, worker.inputs.settings.checkpoint_seconds)
    with closing(saver), working_on(partition.key):
        for key, outputs in stage.compute(worker, partition, missing) if missing else ():
            saver.add(key, outputs)
            worker.advance(1)
    return Effort(len(keys), time.monotonic() - started, describe(worker.device))


def assemble_partition(
    worker: Worker,
    stage: ModelStage,
    partition: PartitionState,
    spec: TaskSpec,
    borrowed: Mapping[str, Extents],
    efforts: Sequence[Effort],
) -> Receipt:
    """Copies a shard's entries from other packs and its own checkpoints into files of its own."""
    started = time.monotonic()
    worker.require_contract(stage.contract, spec)
    store, kinds = worker.inputs.store, stage.pack_kinds(worker.inputs)
    entries, spare = stage.entries(store, partition), stage.unneeded(store, partition)
    checkpoints = list(store.files.list(_checkpoints(spec)))
    saved, slots = _saved(store, kinds, [key for key, _ in entries], checkpoints)
    own, beat = saved.extents(slots), partial(worker.advance, 0)
    lost: list[str | None] = []

    def assemble(kind: PackKind) -> FileRef | None:
        with working_on(partition.key), store.temporary() as temporary, ExitStack() as stack:
            sources = [borrowed[kind.output], own[kind.output]]
            readers = [(one, one.reader(store)) for one in sources]
            if store.copy:
                spool = stack.enter_context(TemporaryFile(dir=temporary.parent))
                readers = [(one, one.spooled(store, spool, beat)) for one in sources]
            write_checked(temporary, kind, _gather(kind, readers, entries, spare, worker, lost))
            return None if lost else store.keep(stage.name, temporary, ".safetensors")

    # Side by side, since each output is gigabytes to copy, hash and flush.
    files = zip(kinds, map_ahead(assemble, kinds, worker.threads, len(kinds)), strict=True)
    outputs = {kind.output: file for kind, file in files if file}
    if lost:
        # Only now, so that the next survey sees all the damage at once.
        for name in filter(None, set(lost)):
            store.files.delete(name) if name.startswith(CHECKPOINTS) else store.files.digest(name)
        raise EntryLost(partition.key)
    computed = sum(effort.entries for effort in efforts)
    model_seconds = sum(effort.seconds for effort in efforts)
    summary = {
        "entries": len(entries),
        "computed": computed,
        "reused": len(entries) - len(spare) - computed,
        "positions": sum(rows for _, rows in entries),
        "model_seconds": round(model_seconds, 3),
        "schema": {k.output: [k.row_type.dtype, *k.row_type.shape] for k in kinds},
    }
    devices = ", ".join(sorted({effort.device for effort in efforts})) or "none (all reused)"
    made = run_info(worker.run_id, model_seconds + time.monotonic() - started, devices)
    receipt = store.commit(Receipt(spec=spec, outputs=outputs, summary=summary, run_info=made))
    for name in checkpoints:
        store.files.delete(name)
    return receipt


def _checkpoints(spec: TaskSpec) -> str:
    return f"{CHECKPOINTS}/{spec.key}"


def _saved(
    store: Store, kinds: Sequence[PackKind], keys: Sequence[bytes], checkpoints: Iterable[str]
) -> tuple[Holdings, np.ndarray]:
    holdings = Holdings(store, kinds, np.array(keys, SHORT))
    holdings.find_in(checkpoints, replace=False)
    return holdings, holdings.slots(np.array(keys, SHORT))


def _gather(
    kind: PackKind,
    sources: Sequence[tuple[Extents, Reader]],
    entries: Sequence[tuple[bytes, int]],
    spare: Set[bytes],
    worker: Worker,
    lost: list[str | None],
) -> Iterator[Checked]:
    """Adds to `lost` the packs that lack an entry which is needed, or None if it is in none."""

    def read(number: int) -> Checked:
        (key, rows), tried = entries[number], list[str | None]()
        for extents, reader in sources:
            pack, checksum, *_ = extents.places[number].item()
            if not pack:
                continue
            (name, its_kind), data = extents.packs[pack], reader(number)
            if its_kind.checksum(key, data) == checksum:
                if kind.origin and its_kind != kind:
                    data = kind.origin.convert(data)
                    checksum = kind.checksum(key, data)
                assert kind.ragged or len(data) == rows * kind.row_type.size, f"{name}: {key.hex()}"
                return key, data, checksum
            tried.append(name)
        if key not in spare:
            lost.extend(tried or [None])
        return key, b"", kind.checksum(key, b"")

    def read_run(run: range) -> list[Checked]:
        worker.advance(0)
        return list(map(read, run))

    # Small entries go to a thread several at once, since handing over costs more than they do.
    largest = max(int(extents.places["length"].max(initial=1)) for extents, _ in sources)
    step, numbers = max(1, min(_RUN_ENTRIES, _RUN_BYTES // largest)), range(len(entries))
    runs = (numbers[start : start + step] for start in numbers[::step])
    for run in map_ahead(read_run, runs, READ_THREADS, 2 * READ_THREADS):
        yield from run
