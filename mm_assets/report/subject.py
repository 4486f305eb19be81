"""What a report is about: a release, or tokenized work that no release holds."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from mm_assets.errors import MMAssetsError, SettingsError, StoreError
from mm_assets.pipeline.choosing.selection import select
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.planning.plan import PartitionPlan, make_plan
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.recorded import recorded_partitions
from mm_assets.settings.fields import CAPS, SPLIT_SETTINGS
from mm_assets.sources.excluded import remembered_rows
from mm_assets.sources.rows import Row
from mm_assets.store import releases
from mm_assets.store.contents import Contents
from mm_assets.store.contract import Contract
from mm_assets.store.formats.tokens import Tokens
from mm_assets.store.last_build import saved_settings
from mm_assets.store.receipts import RunInfo
from mm_assets.store.releases import Provenance
from mm_assets.store.rollbacks import read_hold
from mm_assets.store.store import Store
from mm_assets.threads import once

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
    untokenized: Sequence[PartitionState] = ()
    """Partitions that have no samples yet, but may have rejects."""

    @property
    def validated(self) -> list[PartitionState]:
        return [*self.partitions, *self.untokenized]

    @property
    def release(self) -> str | None:
        return self.provenance.release if self.provenance else None

    @property
    def summary(self) -> Mapping[str, Any]:
        return self.provenance.summary if self.provenance else {}

    @property
    def store(self) -> Store:
        return self.inputs.store

    @property
    def shards(self) -> int:
        return len({partition.shard.path for partition in self.partitions})

    @property
    def caps(self) -> list[int]:
        """Those that a picture could take, from the smallest."""
        return sorted(cap for cap in CAPS if cap <= self.inputs.settings.max_long_edge)

    def runs(self) -> dict[str, list[RunInfo]]:
        """Of the receipts of each stage that has run, in the order of the asset graph."""
        found = {
            stage: [partition.receipts[stage].run_info for partition in self.partitions]
            for stage in self.partitions[0].receipts
        }
        if self.provenance:
            key = self.provenance.store_receipts["split_manifest"]
            found["split_manifest"] = [self.store.receipt("split_manifest", key).run_info]
            found["cache_release"] = [self.provenance.run_info]
        return found

    def require_tokenized(self) -> None:
        if not self.partitions:
            raise StoreError(
                f"{self.store.location} has no release and no tokenized shard. "
                'Run "mm-assets build", or "mm-assets build --until tokenized_rows".'
            )

    def rows(self, partition: PartitionState, numbers: Collection[int]) -> dict[int, Row]:
        """From the source, but for any that are excluded. Empty if the shard is out of reach."""
        wanted = set(numbers).difference(self.excluded(partition))
        try:
            found = self.inputs.source.rows(
                partition.facts, partition.overlay, wanted, all_pictures=False
            )
            return {row.number: row for row in found}
        except MMAssetsError:
            return {}

    def excluded(self, partition: PartitionState) -> Collection[int]:
        """The accepted rows that must not be shown, though a release may still list them."""
        return remembered_rows(self.store, partition.file("rows"), self.inputs.exclusions)

    def tokens(self, partition: PartitionState) -> Tokens:
        file = self.store.files.fetch(partition.file("tokens"))
        return Tokens(file, self.contracts["tokenizer"].identity)

    def vocabulary(self) -> tuple["Vocabulary | None", str | None]:
        """The one that made the ids, or else why it is not to be had."""
        made_with = self.contracts["tokenizer"].fingerprint
        try:
            if self.inputs.contract("tokenizer").fingerprint != made_with:
                return None, "The model's tokenizer is no longer the one that made these ids."
            return self._vocabulary(), None
        except MMAssetsError as error:
            return None, f"The model is out of reach: {error}"

    @once
    def _vocabulary(self) -> "Vocabulary":
        """From the tokenizer's files alone if they suffice, which spares importing transformers."""
        from mm_assets.chat.vocabulary import Vocabulary

        family, recorded = self.inputs.model.family, self.contracts["tokenizer"].identity
        with suppress(MMAssetsError):
            plain = Vocabulary(family.checkpoint)
            own = plain.identity()
            if all(own[n] == recorded.get(n) for n in ("vocab_fingerprint", "control_tokens")):
                return plain
        return family.vocabulary()


def find_subject(store: Store, release: str | None, progress: Progress | None) -> Subject:
    """The named release, or else what the last build made, unless that was rolled back."""
    if release is not None or read_hold(store):
        return _released(store, release)
    try:
        if (settings := saved_settings(store)) is None:
            raise StoreError('No build has left its settings there. Run "mm-assets build".')
        inputs = Inputs(settings, fetch=False, store=store)
        shards = make_plan(inputs, "tokenized_rows", progress).planned
    except MMAssetsError as error:
        if not releases.release_ids(store):
            raise StoreError(
                f"{store.location} has no release, and unreleased work is found through its source "
                f"and its model. {error}"
            ) from error
        unsought = f"Newer, unreleased work could not be looked for. {error}"
        return replace(_released(store, None), caveat=unsought)

    partitions = [shard.partition for shard in shards if not shard.missing]
    lacking = [shard for shard in shards if shard.missing]
    skipped = inputs.source.skipped
    # A trial may lie beside the current release, which then stands for it.
    published, current = releases.readable_provenances(store), releases.current_id(store)
    candidates = (one for one in published if settings.max_source_shards or one.release == current)
    if any(_holds(one, inputs, partitions, whole=not lacking) for one in candidates):
        caveat = _lacking(lacking, "that a build would now make anew")
        return replace(_released(store, None), caveat=caveat, skipped=skipped)
    try:
        if partitions:
            select(inputs, partitions)
    except SettingsError as error:
        if not published:
            raise
        return replace(_released(store, None), caveat=f"The last build failed. {error}")
    contracts = {"tokenizer": inputs.contract("tokenizer")}
    caveat = _lacking(lacking, "left out, as not tokenized")
    untokenized = [one.partition for one in lacking if "validated_rows" in one.partition.receipts]
    subject = Subject(inputs, partitions, contracts, None, caveat, skipped, untokenized)
    if not untokenized:
        subject.require_tokenized()
    return subject


def _holds(
    release: Provenance, inputs: Inputs, partitions: Sequence[PartitionState], whole: bool
) -> bool:
    """Whether it has these partitions. Unless they are the `whole` plan, it may have more."""
    choosing = inputs.settings.pick(*SPLIT_SETTINGS, "where", "drop_duplicates").items()
    return not partitions or (
        all((release.settings.get(name) or None) == (value or None) for name, value in choosing)
        and (not whole or len(release.partition_receipts) == len(partitions))
        and all(
            release.partition_receipts.get(partition.key, {}).get(stage) == receipt.spec.key
            for partition in partitions
            for stage, receipt in partition.receipts.items()
        )
    )


def _released(store: Store, release: str | None) -> Subject:
    contents = Contents(store, releases.find_id(store, release))
    provenance = contents.provenance
    inputs = Inputs(provenance.as_settings(store.location), fetch=False, store=store)
    return Subject(inputs, recorded_partitions(contents), provenance.contracts, provenance)


def _lacking(shards: Sequence[PartitionPlan], state: str) -> str | None:
    if not shards:
        return None
    problem = next((shard.problem for shard in shards if shard.problem), None)
    more = f" and {len(shards) - 1:,} more" if len(shards) > 1 else ""
    way_out = problem or 'Run "mm-assets build".'
    return f"Shards {state}: {shards[0].partition.key}{more}. {way_out}"
