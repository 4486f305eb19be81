"""The two shapes of a per-partition stage."""

from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.io.digests import digest_bytes
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.worker import Worker
from mm_assets.store.contract import Contract
from mm_assets.store.formats.digests import WHOLE, as_digests
from mm_assets.store.formats.segments import FeatureKind, Outputs
from mm_assets.store.formats.tables import read_table
from mm_assets.store.formats.tensors import RowType
from mm_assets.store.receipts import ENTRIES, TaskSpec
from mm_assets.store.records import FileRef
from mm_assets.store.store import Store


@dataclass(frozen=True)
class Product:
    outputs: dict[str, FileRef]
    summary: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Stage:
    name: str
    version: int
    after: str | None
    """The stage whose receipt this one needs."""
    settings: tuple[str, ...] = ()
    contract: str | None = None
    takes: tuple[str, ...] = ()
    """The files of `after` that it reads. With none, it takes over all of that one's inputs."""
    reads: Callable[[Inputs, PartitionState], dict[str, str]] | None = None
    """The digests of any further inputs, other than the contract."""
    switch: str | None = None
    """The setting without which it is off."""
    variant: Callable[[Inputs, TaskSpec], TaskSpec] | None = None
    """Gives the work to look for or to do, where more than one would serve."""

    def spec(self, inputs: Inputs, partition: PartitionState) -> TaskSpec | None:
        """None while an earlier stage or the contract is missing, so that no key can be known."""
        if self.after and self.after not in partition.receipts:
            return None
        digests = {name: partition.file(name).sha256 for name in self.takes}
        if self.after and not self.takes:
            digests |= partition.receipts[self.after].spec.inputs
        digests |= self.reads(inputs, partition) if self.reads else {}
        if self.contract:
            contract = inputs.known_contract(self.contract)
            if contract is None:
                return None
            digests[self.contract] = contract.fingerprint
        # The model has a say in the defaults of its own settings.
        own = (
            inputs.model.family.settings
            if self.contract
            else inputs.settings.of(partition.shard.dataset)
        )
        settings = own.pick(*self.settings)
        spec = TaskSpec(stage=self.name, version=self.version, settings=settings, inputs=digests)
        return self.vary(inputs, partition, spec)

    def vary(self, inputs: Inputs, partition: PartitionState, spec: TaskSpec) -> TaskSpec:
        return self.variant(inputs, spec) if self.variant else spec


@dataclass(frozen=True, kw_only=True)
class CpuStage(Stage):
    run: Callable[[Worker, PartitionState], Product]
    """Reports each row that it reads to the worker."""
    size: Callable[[PartitionState], int] | None = None
    """How many rows that will be."""
    in_processes: bool = False
    """Whether many rows get processes of their own, each of which loads all that `run` needs."""


@dataclass(frozen=True)
class Derivation:
    """Entries of another kind, from which a stage's own can be made with no model."""

    kind: FeatureKind
    convert: Callable[[Outputs], Outputs]


@dataclass(frozen=True, kw_only=True)
class ModelStage(Stage):
    """Puts keyed entries through a model, each at most once in the life of a store."""

    contract: str
    unit: str
    outputs: Callable[[Contract], dict[str, RowType]]
    key_column: str
    rows_column: str
    """Of the table that it takes."""
    uses_column: str
    """Of `samples`: the key, or the list of keys, that each sample needs."""
    compute: Callable[
        [Worker, PartitionState, Set[bytes]], Iterator[tuple[bytes, Mapping[str, np.ndarray]]]
    ]
    ragged: Callable[[Contract], bool] | None = None
    """Whether an entry may have other rows than `rows_column` says."""
    derive: Callable[[Contract], Derivation | None] | None = None

    @property
    def output(self) -> str:
        """The name of its table of entries, among a partition's files."""
        return f"{self.contract}{ENTRIES}"

    def kind(self, inputs: Inputs) -> FeatureKind:
        contract = inputs.contract(self.contract)
        return FeatureKind(contract.fingerprint, self.outputs(contract))

    def is_ragged(self, inputs: Inputs) -> bool:
        return bool(self.ragged and self.ragged(inputs.contract(self.contract)))

    def derivation(self, inputs: Inputs) -> Derivation | None:
        return self.derive(inputs.contract(self.contract)) if self.derive else None

    def keys(self, store: Store, partition: PartitionState) -> np.ndarray:
        """Of each entry, in the order of its table."""
        return as_digests(_column(store, partition, self.takes[0], self.key_column), WHOLE)

    def rows(self, store: Store, partition: PartitionState) -> np.ndarray:
        return _column(store, partition, self.takes[0], self.rows_column).to_numpy()

    def clips(self, store: Store, partition: PartitionState) -> np.ndarray:
        """Whether each entry is a clip, for counts that tell clips from pictures."""
        if self.takes[0] != "requests":
            return np.zeros(len(self.rows(store, partition)), np.bool_)
        return pc.equal(_column(store, partition, "requests", "kind"), "video").to_numpy()

    def needed(self, store: Store, partition: PartitionState) -> np.ndarray:
        """The numbers of the entries that samples which stay have, in the order of the source."""
        uses = _column(store, partition, "samples", self.uses_column)
        wanted = ~np.isin(np.arange(len(uses)), partition.left_out)
        if self.takes[0] == "samples":  # A prompt with no reply has nothing to score.
            wanted &= self.rows(store, partition) > 0
        uses = uses.filter(wanted)
        uses = pc.list_flatten(uses) if pa.types.is_list(uses.type) else uses
        keys = _column(store, partition, self.takes[0], self.key_column)
        return pc.index_in(uses, keys).unique().to_numpy()

    def vary(self, inputs: Inputs, partition: PartitionState, spec: TaskSpec) -> TaskSpec:
        """A table with every entry serves any choice of samples. Otherwise it may have holes."""
        if not partition.left_out or inputs.store.done(spec):
            return spec
        keys = self.keys(inputs.store, partition)
        spare = np.setdiff1d(keys, keys[self.needed(inputs.store, partition)]).tobytes()
        return spec.reading(unneeded=digest_bytes(spare) if spare else None)


def _column(store: Store, partition: PartitionState, table: str, name: str) -> pa.ChunkedArray:
    return read_table(store, partition.file(table), [name])[0]
