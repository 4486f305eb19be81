"""What a report is about: a release, or tokenized work that no release holds."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from mm_assets.errors import MMAssetsError, StoreError
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.planning.plan import PartitionPlan, make_plan
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.recorded import recorded_partitions
from mm_assets.settings.fields import SPLIT_SETTINGS
from mm_assets.store import releases
from mm_assets.store.contents import Contents
from mm_assets.store.contract import Contract
from mm_assets.store.excluded import remembered_rows
from mm_assets.store.formats.tokens import Tokens
from mm_assets.store.last_build import saved_settings
from mm_assets.store.releases import Provenance
from mm_assets.store.rollbacks import read_hold
from mm_assets.store.store import Store

if TYPE_CHECKING:
    from mm_assets.chat.vocabulary import Vocabulary


@dataclass(frozen=True)
class Subject:
    inputs: Inputs
    partitions: Sequence[PartitionState]
    contracts: Mapping[str, Contract]
    provenance: Provenance | None
    """None for unreleased work."""
    caveat: str | None = None
    """How this falls short of what the source holds now."""
    skipped: Mapping[str, str] = field(default_factory=dict)
    """As `Source.skipped`, where the source was listed."""

    @property
    def store(self) -> Store:
        return self.inputs.store

    @property
    def shards(self) -> int:
        return len({partition.shard.path for partition in self.partitions})

    def excluded(self, partition: PartitionState) -> Collection[int]:
        """The accepted rows that must not be shown, though a release may still list them."""
        return remembered_rows(self.store, partition.file("rows"), self.inputs.exclusions)

    def tokens(self, partition: PartitionState) -> Tokens:
        file = self.store.files.fetch(partition.file("tokens"))
        return Tokens(file, self.contracts["tokenizer"].identity)

    def vocabulary(self) -> tuple["Vocabulary | None", str | None]:
        """The one that made the ids, or else why it is not to be had."""
        model = self.inputs.model
        try:
            if self.inputs.contract("tokenizer").fingerprint != self.contracts["tokenizer"].fingerprint:
                return None, "The model's tokenizer is no longer the one that made these ids."
            return model.family.vocabulary(), None
        except MMAssetsError as error:
            return None, f"The model is out of reach: {error}"


def find_subject(location: str, release: str | None, progress: Progress | None) -> Subject:
    """The named release, or else what the last build made, unless that was rolled back."""
    store = Store.existing(location)
    if release is not None or read_hold(store):
        return _released(store, releases.find_id(store, release))
    try:
        if (settings := saved_settings(store)) is None:
            raise StoreError('No build has left its settings there. Run "mm-assets build".')
        inputs = Inputs(settings, fetch=False)
        shards = make_plan(inputs, "tokenized_rows", progress).shards
    except MMAssetsError as error:
        if not releases.release_ids(store):
            raise StoreError(
                f"{location} has no release, and unreleased work is found through its source and "
                f"its model. {error}"
            ) from error
        current = _released(store, releases.find_id(store, None))
        return replace(current, caveat=f"Newer, unreleased work could not be looked for. {error}")

    partitions = [shard.partition for shard in shards if not shard.missing]
    lacking = [shard for shard in shards if shard.missing]
    skipped = inputs.source.skipped
    if found := _release_of(inputs, partitions, whole=not lacking):
        published = releases.readable_current(store)
        if settings.max_source_shards and published and not published[0].partial:
            found = published[0].id
        caveat = _lacking(lacking, "that a build would now make anew")
        return replace(_released(store, found), caveat=caveat, skipped=skipped)
    if not partitions:
        raise StoreError(
            f"{location} has no release and no tokenized shard. "
            'Run "mm-assets build", or "mm-assets build --until tokenized_rows".'
        )
    contracts = {"tokenizer": inputs.contract("tokenizer")}
    caveat = _lacking(lacking, "left out, as not tokenized")
    return Subject(inputs, partitions, contracts, None, caveat, skipped)


def _release_of(inputs: Inputs, partitions: Sequence[PartitionState], whole: bool) -> str | None:
    """The release with these partitions. Unless they are the `whole` plan, it may have more."""
    if not partitions:
        has_release = bool(releases.release_ids(inputs.store))
        return releases.find_id(inputs.store, None) if has_release else None
    current = releases.current_id(inputs.store)
    split_settings = inputs.settings.pick(*SPLIT_SETTINGS).items()
    choosing = inputs.settings.pick("where", "drop_duplicates").items()
    matches = [
        provenance.release
        for provenance in releases.readable_provenances(inputs.store)
        if split_settings <= provenance.settings.items()
        and all((provenance.settings.get(name) or None) == (on or None) for name, on in choosing)
        and (not whole or len(provenance.shard_receipts) == len(partitions))
        and all(
            provenance.shard_receipts.get(partition.key, {}).get(stage) == receipt.spec.key
            for partition in partitions
            for stage, receipt in partition.receipts.items()
        )
    ]
    return current if current in matches else next(iter(matches), None)


def _released(store: Store, release_id: str) -> Subject:
    contents = Contents(store, release_id)
    provenance = contents.provenance
    inputs = Inputs(provenance.as_settings(store.location), fetch=False)
    return Subject(inputs, recorded_partitions(contents), provenance.contracts, provenance)


def _lacking(shards: Sequence[PartitionPlan], state: str) -> str | None:
    if not shards:
        return None
    problem = next((shard.problem for shard in shards if shard.problem), None)
    more = f" and {len(shards) - 1:,} more" if len(shards) > 1 else ""
    way_out = problem or 'Run "mm-assets build".'
    return f"Shards {state}: {shards[0].partition.key}{more}. {way_out}"
