"""The inputs and the partitions of a release, as its records have them."""

from collections.abc import Sequence

from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.steps.stage import ModelStage
from mm_assets.store.contents import Contents
from mm_assets.store.contract import Contract
from mm_assets.store.receipts import TaskSpec
from mm_assets.threads import map_ahead

_READERS = 8


class RecordedInputs(Inputs):
    """They stand in for the source and the model, wherever a record can."""

    new_rows = False

    def __init__(self, contents: Contents) -> None:
        self._provenance = provenance = contents.provenance
        settings = provenance.as_settings(contents.store.location)
        super().__init__(settings, fetch=False, store=contents.store)
        self.pinned_settings, self.credits = settings, contents.release.datasets

    def known_contract(self, kind: str) -> Contract | None:
        return self._provenance.contracts.get(kind)

    def cut_shards(self, partitions: Sequence[PartitionState]) -> dict[str, str]:
        return self._provenance.shard_digests


def recorded_partitions(contents: Contents) -> list[PartitionState]:
    store, receipts = contents.store, contents.provenance.partition_receipts

    def recorded(key: str) -> PartitionState:
        stages = (stage.name for stage in contents.release.description.stages)
        return PartitionState.recorded(
            key, {name: store.receipt(name, receipts[key][name]) for name in stages}
        )

    keys = (partition.key for partition in contents.release.partitions)
    return list(map_ahead(recorded, keys, _READERS, 4 * _READERS))


def recorded_spec(stage: ModelStage, partition: PartitionState) -> TaskSpec:
    """As `stage.spec`, which would ask the model."""
    old = partition.receipts[stage.name].spec
    digests = {name: partition.file(name).sha256 for name in stage.takes}
    digests[stage.contract] = old.inputs[stage.contract]
    return TaskSpec(stage=stage.name, version=stage.version, settings=old.settings, inputs=digests)
