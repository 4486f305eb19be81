"""The work that the last build's settings would reuse, though no kept release may name it.

A build that failed, was killed or stopped early leaves such work, and some of it is GPU hours.
Whatever cannot be known, because the source or the model is out of reach, counts for keeping.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePosixPath

import numpy as np

from mm_assets.encoders.family import WORKED_OUT
from mm_assets.errors import MMAssetsError
from mm_assets.lineage.audit.links import handed_on
from mm_assets.pipeline.executors.reuse import READ_THREADS
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.planning.plan import PartitionPlan, plan_partitions
from mm_assets.pipeline.steps import cache_release, proof
from mm_assets.pipeline.steps.contracts import contract_spec
from mm_assets.pipeline.steps.order import MODEL_STAGES, STAGES, wanted_stages
from mm_assets.pipeline.steps.stage import ModelStage
from mm_assets.settings import Settings
from mm_assets.settings.fields import SCORERS
from mm_assets.sources.facts import Shard
from mm_assets.store.formats.digests import SHORT, distinct, joined
from mm_assets.store.formats.packs import CHECKPOINTS, open_pack
from mm_assets.store.last_build import saved_settings
from mm_assets.store.receipts import Receipt
from mm_assets.store.records import Damaged, FileRef
from mm_assets.store.store import DATA, RECEIPTS, Store, receipt_name
from mm_assets.threads import map_ahead

_KINDS = ("tokenizer", "encoder", *SCORERS)


@dataclass
class _NextBuild:
    """As much as can be told of the build that would follow the last one."""

    settings: Settings | None = None
    inputs: Inputs | None = None
    fingerprints: dict[str, str | None] = field(default_factory=lambda: dict.fromkeys(_KINDS))
    """For each kind of contract that it has. None where that is unknown."""
    shards: list[PartitionPlan] = field(default_factory=list)
    finished: bool = False
    """Whether the last build's work is all in a release of the whole source."""
    doubts: list[str] = field(default_factory=list)

    def might_use(self, receipt: Receipt) -> bool:
        spec = receipt.spec
        if self.settings and all(
            any(
                getattr(own, name, None) not in (value, None if name in WORKED_OUT else value)
                for name, value in spec.settings.items()
            )
            for own in map(self.settings.of, self.settings.dataset_names)
        ):
            return False
        return all(
            self.fingerprints.get(kind, "") in (None, spec.inputs[kind])
            for kind in _KINDS
            if kind in spec.inputs
        )


def reusable(store: Store, released: Set[str], kept: Set[str]) -> tuple[set[str], list[str]]:
    """The names to keep besides `kept`, and what could not be found out.

    `released` are the names that any release holds, whether or not it is to be kept.
    """
    coming = _next_build(store)
    if coming.finished:
        return set(), []
    receipts = read_receipts(store)
    chosen = {name for name, r in receipts.items() if name not in released and coming.might_use(r)}
    specs = [r.spec for shard in coming.shards for r in shard.partition.receipts.values()]
    for kind, fingerprint in coming.fingerprints.items():
        if coming.inputs and fingerprint:
            specs.append(contract_spec(coming.inputs.contract(kind)))
    if coming.inputs and all(coming.fingerprints.get(kind) for kind in proof.CONTRACTS):
        specs.append(proof.proof_spec(coming.inputs))
    chosen |= {receipt_name(spec.stage, spec.key) for spec in specs} & receipts.keys()
    _add_earlier_stages(chosen, receipts, coming)
    names = chosen | {file.name for name in chosen for file in receipts[name].outputs.values()}
    tokenized = [r for n in chosen if (r := receipts[n]).spec.stage == "tokenized_rows"]
    for stage in MODEL_STAGES:
        if stage.contract not in coming.fingerprints:
            continue
        if fingerprint := coming.fingerprints[stage.contract]:
            contracts = {fingerprint}
        else:
            for folder in (f"{DATA}/{stage.name}", CHECKPOINTS):
                names |= store.files.list(folder).keys() - released
            done = (r.spec for r in receipts.values() if r.spec.stage == stage.name)
            contracts = {spec.inputs[stage.contract] for spec in done}
        wanted = distinct(joined(_wanted_keys(store, stage, tokenized), SHORT))
        for contract in contracts:
            names |= _packs(store, stage, contract, wanted, released, kept | names)
    return names, list(dict.fromkeys(coming.doubts))


def _next_build(store: Store) -> _NextBuild:
    coming = _NextBuild()
    try:
        coming.settings = saved_settings(store)
        if coming.settings is None:
            coming.doubts.append("The store has no record of its last build's settings.")
            return coming
        inputs = coming.inputs = Inputs(coming.settings, fetch=False)
    except (MMAssetsError, OSError) as error:
        coming.doubts.append(str(error))
        return coming
    coming.fingerprints = dict.fromkeys(inputs.contract_kinds)
    for kind in inputs.contract_kinds:
        try:
            contract = inputs.known_contract(kind)
        except (MMAssetsError, OSError) as error:
            coming.doubts.append(str(error))
        else:
            coming.fingerprints[kind] = contract.fingerprint if contract else None
    wanted = wanted_stages(inputs.settings)
    stages = [s for s in wanted if s.contract is None or coming.fingerprints[s.contract]]
    try:
        coming.shards = plan_partitions(inputs, stages, inputs.partitions)
        coming.finished = (
            stages == wanted
            and inputs.settings.max_source_shards is None
            and not inputs.settings.include
            and not any(shard.missing for shard in coming.shards)
            and cache_release.published(inputs, [s.partition for s in coming.shards]) is not None
        )
    except (MMAssetsError, OSError) as error:
        coming.doubts.append(str(error))
    return coming


def read_receipts(store: Store) -> dict[str, Receipt]:
    def read(name: str) -> Receipt | None:
        path = PurePosixPath(name)
        with suppress(Damaged):
            return store.receipt(path.parent.name, path.stem)
        return None

    names = list(store.files.list(RECEIPTS))
    found = zip(names, map_ahead(read, names, READ_THREADS, len(names)), strict=True)
    return {name: receipt for name, receipt in found if receipt}


def _add_earlier_stages(
    chosen: set[str], receipts: Mapping[str, Receipt], coming: _NextBuild
) -> None:
    """A build reaches a receipt only by way of those before it."""
    for stage in reversed(STAGES.values()):
        later = (receipts[name].spec for name in chosen)
        read = {item for spec in later if spec.stage == stage.name for item in spec.inputs.items()}
        chosen.update(
            name
            for name, receipt in receipts.items()
            if receipt.spec.stage == stage.after
            and coming.might_use(receipt)
            and handed_on(receipt, stage.takes).items() <= read
        )


def _wanted_keys(
    store: Store, stage: ModelStage, tokenized: Iterable[Receipt]
) -> Iterator[np.ndarray]:
    for receipt in tokenized:
        shard = Shard(path=receipt.spec.inputs["path"], config="", size=0)
        with suppress(Damaged):
            yield stage.keys(store, PartitionState(shard).extended(receipt))


def _packs(
    store: Store,
    stage: ModelStage,
    contract: str,
    wanted: np.ndarray,
    released: Set[str],
    kept: Set[str],
) -> set[str]:
    """The packs under a contract that are in no release, or that alone hold a wanted entry."""
    listing = store.files.list(f"{DATA}/{stage.name}")
    names = [*listing, *store.files.list(CHECKPOINTS)]
    # Those that stay in any case come first, so that one of the others stays only if it must.
    names.sort(key=lambda name: name in released and name not in kept)
    lacking: dict[str, np.ndarray] = defaultdict(lambda: np.ones(len(wanted), np.bool_))
    chosen = set()
    opener = partial(open_pack, store, contract=contract)
    for pack in filter(None, map_ahead(opener, names, READ_THREADS, READ_THREADS)):
        places = pack.places_among(wanted)
        offered = places[(places >= 0) & pack.filled()]
        useful = lacking[pack.kind.output][offered].any()
        if useful or pack.name not in released:
            chosen.add(pack.name)
        if useful and (entry := listing.get(pack.name)):
            file = FileRef(name=pack.name, sha256=PurePosixPath(pack.name).stem, size=entry.size)
            if store.files.holds(file):
                lacking[pack.kind.output][offered] = False
    return chosen
