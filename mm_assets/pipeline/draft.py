"""The draft release: what builds that have not published were making, which `gc` keeps.

It names receipts and contracts, so `gc` needs neither the source nor the model to read it.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Self

from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.steps.order import MODEL_STAGES, wanted_stages
from mm_assets.store.receipts import Receipt
from mm_assets.store.records import Damaged, StoreRecord, seal
from mm_assets.store.releases import readable_provenances
from mm_assets.store.store import RECEIPTS, Store, receipt_name
from mm_assets.store.upgrade.packs import UNFINISHED

DRAFT = "scratch/draft.json"
ANY_CONTRACT = "any"


class Attempt(StoreRecord):
    """One or more builds of the same part of the source."""

    runs: list[str] = []  # noqa: RUF012 (pydantic copies defaults)
    """Their receipts count too, since a run that is killed cannot name its last ones."""
    receipts: list[str] = []  # noqa: RUF012 (pydantic copies defaults)
    contracts: list[str] = []  # noqa: RUF012 (pydantic copies defaults)
    """The fingerprints under which features are looked up."""

    def among(self, receipts: Mapping[str, Receipt]) -> list[str]:
        """The names of its own."""
        named = set(self.receipts)
        return [n for n, one in receipts.items() if n in named or one.run_info.run_id in self.runs]


class Draft(StoreRecord):
    attempts: dict[str, Attempt] = {}  # noqa: RUF012 (pydantic copies defaults)
    """By their `include`, since a release of some shards says nothing of the work on others."""
    incomplete: bool = False
    """Whether the store has unreleased work from before the draft, which may need any feature."""

    def following(self, receipts: Mapping[str, Receipt], successors: Mapping[str, Receipt]) -> Self:
        """With the receipts that a purge has put in the place of its own, by their keys."""
        attempts = {}
        for part, one in self.attempts.items():
            new = filter(None, (successors.get(receipts[n].spec.key) for n in one.among(receipts)))
            attempts[part] = one.model_copy(update={"receipts": _with(one.receipts, new)})
        return self.model_copy(update={"attempts": attempts})


def read_draft(store: Store) -> Draft:
    with suppress(Damaged):
        return store.read_record(Draft, DRAFT)
    provenances = readable_provenances(store)
    groups = (g for one in provenances for g in (one.store_receipts, *one.shard_receipts.values()))
    released = {receipt_name(*pair) for group in groups for pair in group.items()}
    unreleased = store.files.list(RECEIPTS).keys() - released or store.files.list(UNFINISHED)
    return Draft(incomplete=bool(unreleased))


def write_draft(store: Store, draft: Draft) -> None:
    if store.read(DRAFT) != (data := seal(draft)):
        store.files.write(DRAFT, data)


def add_to_draft(
    inputs: Inputs, run_id: str, partitions: Iterable[PartitionState], until: str | None = None
) -> None:
    """Notes the receipts that a build has found so far."""
    draft, part = read_draft(inputs.store), _part(inputs)
    before = draft.attempts.get(part, Attempt())
    attempt = Attempt(
        runs=sorted({*before.runs, run_id}),
        receipts=_with(before.receipts, (r for one in partitions for r in one.receipts.values())),
        contracts=sorted({*before.contracts, *_contracts(inputs, until)}),
    )
    attempts = draft.attempts | {part: attempt}
    write_draft(inputs.store, Draft(attempts=attempts, incomplete=draft.incomplete))


def end_draft(inputs: Inputs) -> None:
    """For a build whose release is in place. A trial ends nothing."""
    if inputs.settings.max_source_shards:
        return
    draft = Draft()
    if part := _part(inputs):
        draft = read_draft(inputs.store)
        draft.attempts.pop(part, None)
    write_draft(inputs.store, draft)


def _with(names: Iterable[str], receipts: Iterable[Receipt]) -> list[str]:
    return sorted({*names, *(receipt_name(one.spec.stage, one.spec.key) for one in receipts)})


def _part(inputs: Inputs) -> str:
    settings = inputs.settings
    own = ((name, settings.of(name).include) for name in settings.dataset_names)
    return " ".join(f"{name}:{pattern}" for name, patterns in own for pattern in patterns or ())


def _contracts(inputs: Inputs, until: str | None) -> Iterator[str]:
    for stage in (stage for stage in MODEL_STAGES if stage in wanted_stages(inputs.settings)):
        if stage not in wanted_stages(inputs.settings, until):
            yield ANY_CONTRACT  # To work it out could mean downloading the weights.
            continue
        yield stage.kind(inputs).contract
        if derivation := stage.derivation(inputs):
            yield derivation.kind.contract
