"""The draft release: what builds that have not published were making, which `gc` keeps.

It names receipts and contracts, so `gc` needs neither the source nor the model to read it.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from pydantic import field_serializer

from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.steps.order import MODEL_STAGES, wanted_stages
from mm_assets.store.records import Damaged, StoreRecord, seal
from mm_assets.store.store import RECEIPTS, Store, receipt_name
from mm_assets.store.upgrade.stopped_builds import left_unfinished

DRAFT = "draft.json"
UNKNOWN = "unknown"
"""Among contracts it stands for any, and among scopes for work from before the draft began."""


class Draft(StoreRecord):
    receipts: frozenset[str] = frozenset()
    runs: frozenset[str] = frozenset()
    """Their receipts count too, since a run that is killed cannot name its last ones."""
    contracts: frozenset[str] = frozenset()
    """The fingerprints under which features are looked up."""
    scopes: frozenset[str] = frozenset()
    """Each build's `include`, since a release of some shards says nothing of the others."""

    _sorted = field_serializer("*")(lambda names: sorted(names))

    def extended(self, **more: Iterable[str]) -> "Draft":
        return self.model_copy(update={n: getattr(self, n).union(v) for n, v in more.items()})


def read_draft(store: Store) -> Draft:
    """Where there is none, and a build was stopped, any receipt may be of its work."""
    with suppress(Damaged):
        return store.read_record(Draft, DRAFT)
    if not left_unfinished(store):
        return Draft()
    return Draft().extended(
        receipts=store.files.list(RECEIPTS), contracts=[UNKNOWN], scopes=[UNKNOWN]
    )


def write_draft(store: Store, draft: Draft) -> None:
    if store.read(DRAFT) != (data := seal(draft)):
        store.files.write(DRAFT, data)


def add_to_draft(
    inputs: Inputs, run_id: str, partitions: Iterable[PartitionState], until: str | None = None
) -> None:
    """Notes the receipts that a build has found so far."""
    found = (receipt_name(s, r.spec.key) for one in partitions for s, r in one.receipts.items())
    draft = read_draft(inputs.store).extended(
        receipts=found, runs=[run_id], contracts=_contracts(inputs, until), scopes=[_scope(inputs)]
    )
    write_draft(inputs.store, draft)


def end_draft(inputs: Inputs) -> None:
    """For a build whose release is current. A trial ends nothing."""
    scope, trial = _scope(inputs), inputs.settings.max_source_shards
    if not trial and (not scope or read_draft(inputs.store).scopes <= {scope}):
        write_draft(inputs.store, Draft())


def _scope(inputs: Inputs) -> str:
    own = ((name, inputs.settings.of(name).include) for name in inputs.settings.dataset_names)
    return " ".join(f"{name}:{pattern}" for name, patterns in own for pattern in patterns)


def _contracts(inputs: Inputs, until: str | None) -> Iterator[str]:
    for stage in (stage for stage in MODEL_STAGES if stage in wanted_stages(inputs.settings)):
        if stage not in wanted_stages(inputs.settings, until):
            yield UNKNOWN  # To work it out could mean downloading the weights.
            continue
        yield stage.kind(inputs).contract
        if derivation := stage.derivation(inputs):
            yield derivation.kind.contract
