"""What a worker can be asked to do. Each task may be run twice, and any may be killed."""

import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import ExitStack
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from mm_assets.encoders.running.devices import describe
from mm_assets.errors import ShardChanged, working_on
from mm_assets.pipeline.authorship import maker
from mm_assets.pipeline.executors.reuse import READ_THREADS, in_checkpoints, open_packs
from mm_assets.pipeline.executors.worker import Worker
from mm_assets.pipeline.inputs import Chain
from mm_assets.pipeline.steps.stage import CpuStage, ModelStage
from mm_assets.store.formats.packs import CHECKPOINTS, Pack, PackKind, write_pack
from mm_assets.store.receipts import Receipt, Work
from mm_assets.store.store import Store
from mm_assets.threads import map_ahead

_CHECKPOINT_BYTES = 64 << 20


class EntryLost(Exception):
    """An entry that was counted on has been damaged or deleted since, so it must be made again."""


@dataclass(frozen=True)
class Effort:
    entries: int
    seconds: float
    device: str


def run_stage(worker: Worker, stage: CpuStage, chain: Chain, work: Work) -> Receipt:
    started = time.monotonic()
    worker.require_contract(stage.contract, work)
    with working_on(chain.key):
        product = stage.run(worker, chain)
    if stage.work(worker.inputs, chain) != work:
        raise ShardChanged(chain.shard.path)
    made = maker(worker.run_id, time.monotonic() - started)
    receipt = Receipt(work=work, outputs=product.outputs, summary=product.summary, maker=made)
    return worker.inputs.store.commit(receipt)


def compute_entries(
    worker: Worker, stage: ModelStage, chain: Chain, work: Work, keys: Sequence[bytes]
) -> Effort:
    """Puts entries through the model, and saves them as checkpoints as it goes."""
    started = saved_at = time.monotonic()
    worker.require_contract(stage.contract, work)
    store, kinds = worker.inputs.store, stage.pack_kinds(worker.inputs)
    saved = in_checkpoints(store, kinds, _checkpoints(work))
    missing = {key for key in keys if key not in saved}
    unsaved: dict[bytes, Mapping[str, np.ndarray]] = {}
    size = 0
    try:
        with working_on(chain.key):
            for key, outputs in stage.compute(worker, chain, missing) if missing else ():
                unsaved[key] = outputs
                size += sum(output.nbytes for output in outputs.values())
                due = time.monotonic() - saved_at >= worker.inputs.settings.checkpoint_seconds
                if due or size >= _CHECKPOINT_BYTES:
                    _save(store, work, kinds, unsaved)
                    unsaved, size, saved_at = {}, 0, time.monotonic()
                worker.advance(1)
    finally:
        _save(store, work, kinds, unsaved)
    return Effort(len(keys), time.monotonic() - started, describe(worker.device))


def assemble_partition(
    worker: Worker,
    stage: ModelStage,
    chain: Chain,
    work: Work,
    packs: Sequence[str],
    efforts: Sequence[Effort],
) -> Receipt:
    """Copies a shard's entries from `packs` and its own checkpoints into files of its own."""
    started = time.monotonic()
    worker.require_contract(stage.contract, work)
    store, kinds = worker.inputs.store, stage.pack_kinds(worker.inputs)
    entries, spare = stage.entries(store, chain), stage.unneeded(store, chain)
    checkpoints = list(store.files.list(_checkpoints(work)))
    opened = list(open_packs(store, dict.fromkeys([*packs, *checkpoints]), kinds))
    outputs = {}
    for kind in kinds:
        with working_on(chain.key), store.temporary() as temporary, ExitStack() as stack:
            own = [pack for pack in opened if pack.kind.output == kind.output]
            if store.copy:
                spool = stack.enter_context(TemporaryFile(dir=temporary.parent))
                own = list(_spooled(own, {key for key, _ in entries}, spool, worker))
            write_pack(temporary, kind, _gather(kind, own, entries, spare, worker))
            outputs[kind.output] = store.keep(stage.name, temporary, ".safetensors")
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
    made = maker(worker.run_id, model_seconds + time.monotonic() - started, devices)
    receipt = store.commit(Receipt(work=work, outputs=outputs, summary=summary, maker=made))
    for name in checkpoints:
        store.files.delete(name)
    return receipt


def _checkpoints(work: Work) -> str:
    return f"{CHECKPOINTS}/{work.key}"


def _save(
    store: Store,
    work: Work,
    kinds: Sequence[PackKind],
    entries: Mapping[bytes, Mapping[str, np.ndarray]],
) -> None:
    for kind in kinds if entries else ():
        with store.temporary() as temporary:
            write_pack(temporary, kind, ((k, v[kind.output].tobytes()) for k, v in entries.items()))
            store.files.adopt(f"{_checkpoints(work)}/{uuid.uuid4().hex}.safetensors", temporary)


def _spooled(
    packs: Sequence[Pack], wanted: Set[bytes], spool: IO[bytes], worker: Worker
) -> Iterator[Pack]:
    """From a bucket, where a request for each entry would cost more than its bytes."""
    for pack in packs:
        worker.advance(0)
        yield pack.spooled((n for key, n in pack.held().items() if key in wanted), spool)


def _gather(
    kind: PackKind,
    packs: Sequence[Pack],
    entries: Sequence[tuple[bytes, int]],
    spare: Set[bytes],
    worker: Worker,
) -> Iterator[tuple[bytes, bytes]]:
    wanted = {key for key, _ in entries}
    places: dict[bytes, list[tuple[Pack, int]]] = defaultdict(list)
    for pack in packs:
        for key, index in pack.held().items():
            if key in wanted:
                places[key].append((pack, index))

    def read(entry: tuple[bytes, int]) -> tuple[bytes, bytes]:
        key, rows = entry
        worker.advance(0)
        for pack, index in places[key]:
            if (data := pack.read(index)) is not None:
                if kind.origin and pack.kind != kind:
                    data = kind.origin.convert(data)
                fits = kind.ragged or len(data) == rows * kind.row_type.size
                assert fits, f"{pack.name}: {key.hex()}"
                return key, data
        if key in spare:
            return key, b""
        # Makes the next survey see the damage.
        for pack, _ in places[key]:
            if pack.name.startswith(CHECKPOINTS):
                pack.store.files.delete(pack.name)
            else:
                pack.store.files.digest(pack.name)
        raise EntryLost(key.hex())

    return map_ahead(read, entries, READ_THREADS, 2 * READ_THREADS)
