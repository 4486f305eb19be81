"""Which shard computes each entry of a model stage, and where the others copy it from."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mm_assets.pipeline.executors.extents import Extents
from mm_assets.pipeline.executors.reuse import Holdings
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.steps.stage import ModelStage
from mm_assets.store.formats.digests import SHORT, joined
from mm_assets.store.receipts import Receipt, TaskSpec

Job = tuple[PartitionState, TaskSpec]


@dataclass(frozen=True)
class Portion:
    partition: PartitionState
    spec: TaskSpec
    missing: np.ndarray
    """The numbers, within the partition, of the entries that it computes."""
    waits_for: np.ndarray
    """The numbers of earlier shares that own some of its entries."""


class Assignment:
    """An entry that no partition holds is owned by the first shard to need it."""

    def __init__(self, inputs: Inputs, stage: ModelStage, jobs: Sequence[Job]) -> None:
        store = self._store = inputs.store
        self._stage = stage
        keys = (stage.keys(store, partition) for partition, _ in jobs)
        self._holdings = Holdings(store, stage.pack_kinds(inputs), joined(keys, SHORT))
        self._holdings.find_in_partitions(stage.name)
        finished = self._holdings.whole()
        self._holdings.find_in_checkpoints()
        self._held = self._holdings.whole()
        owners = np.full(len(finished), -1, np.int32)
        self.shares: list[Portion] = []
        for number, (partition, spec) in enumerate(largest_first(jobs)):
            slots, spare = self._entries(partition)
            needed = np.flatnonzero(~finished[slots] & ~spare)
            slots, first = np.unique(slots[needed], return_index=True)
            own, waits_for = owners[slots] < 0, np.setdiff1d(owners[slots], [-1])
            owners[slots[own]] = number
            missing = np.sort(needed[first[own & ~self._held[slots]]]).astype(np.int32)
            self.shares.append(Portion(partition, spec, missing, waits_for))

    def extents(self, share: Portion) -> dict[str, Extents]:
        slots, spare = self._entries(share.partition)
        # Whether an entry is a hole must not depend on which shard ends first.
        return self._holdings.extents(slots, hidden=spare & ~self._held[slots])

    def note_assembled(self, receipt: Receipt) -> None:
        """Its checkpoints have gone, and its packs take their place."""
        self._holdings.find_in((file.name for file in receipt.outputs.values()), replace=True)

    def _entries(self, partition: PartitionState) -> tuple[np.ndarray, np.ndarray]:
        """Their slots, and whether only samples that are left out have each."""
        keys = self._stage.keys(self._store, partition)
        spare = np.array(list(self._stage.unneeded(self._store, partition)), SHORT)
        return self._holdings.slots(keys), np.isin(keys, spare)


def largest_first(jobs: Sequence[Job]) -> list[Job]:
    return sorted(jobs, key=lambda job: (-job[0].shard.size, job[0].shard.path, job[0].number))
