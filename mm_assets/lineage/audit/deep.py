"""Makes a seeded sample of a release again from its source, and compares it with what is stored."""

import json
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest
from typing import Any

import numpy as np

from mm_assets.encoders.running.devices import lease, resolve_devices
from mm_assets.errors import MMAssetsError, ModelError, RowRejected, SourceError
from mm_assets.lineage.audit import tolerance
from mm_assets.lineage.audit.evidence import Evidence
from mm_assets.lineage.audit.faults import Faults
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.samples import Sample, SampleMaker
from mm_assets.pipeline.steps.order import MODEL_STAGES, STAGES
from mm_assets.pipeline.steps.stage import ModelStage
from mm_assets.pipeline.worker import Worker
from mm_assets.settings import Settings
from mm_assets.settings.fields import MODEL_PLACES, SCORERS, SOURCE_PLACES
from mm_assets.sources.validation import Reject, ValidRow, validate_rows
from mm_assets.store.contract import differences
from mm_assets.store.formats.tables import read_table, stream_rows
from mm_assets.store.formats.tokens import Tokens, target_render
from mm_assets.store.references import references_of
from mm_assets.store.upgrade.audits import as_kept, as_made_today

Chosen = dict[str, dict[int, int]]
"""A partition's key, to the number of a row, to that sample's index in the partition."""


@dataclass
class _Remade:
    """Of one partition."""

    same: list[Sample] = field(default_factory=list)
    same_pictures: list[Sample] = field(default_factory=list)
    """Those and the outdated samples whose features can still be compared."""
    outdated: int = 0
    """Samples that differ, of a stage whose code has been corrected since."""


def remake(
    evidence: Evidence,
    today: Settings,
    samples: int,
    seed: int,
    faults: Faults,
    note: Callable[[str], None],
) -> int:
    """Needs a release with no other fault. Returns how many samples it made.

    Raises `MMAssetsError` if the release's own source, model or a device is not to be had.
    """
    release, provenance = evidence.release, evidence.provenance
    chosen = _choose(evidence, samples, seed)
    partitions = [_partition(evidence, key) for key in chosen]
    inputs = _find_inputs(evidence, today, partitions)
    maker = SampleMaker(inputs)
    made = [
        _remake_tokens(inputs, maker, c, chosen[c.key], release.format, faults) for c in partitions
    ]
    if outdated := sum(one.outdated for one in made):
        note(
            f"Of the samples that an earlier version made, {outdated:,} come out otherwise in "
            'this one. Run "mm-assets build" to correct them.'
        )
    with lease(resolve_devices(inputs.settings), note) as device:
        worker = Worker(inputs, "audit", note=note, device=device)
        for stage in MODEL_STAGES:
            if stage.contract in provenance.contracts:
                comparison = _Comparison(evidence, stage, faults)
                for one, its in zip(partitions, made, strict=True):
                    alike = its.same if stage.contract in SCORERS else its.same_pictures
                    comparison.compare(worker, one, alike)
                comparison.finish()
    return sum(map(len, chosen.values()))


def _choose(evidence: Evidence, samples: int, seed: int) -> Chosen:
    """Takes from each config in turn, so that a small one is not passed over."""
    release, columns = evidence.release, ["config", "cache_shard", "row", "cache_index"]
    rows = evidence.table(release.manifest, columns).to_pylist()
    random.Random(seed).shuffle(rows)
    by_config = defaultdict(list)
    for row in rows:
        by_config[row["config"]].append(row)
    chosen: Chosen = defaultdict(dict)
    for row in islice(filter(None, chain(*zip_longest(*by_config.values()))), samples):
        chosen[release.partitions[row["cache_shard"]].key][row["row"]] = row["cache_index"]
    return dict(sorted(chosen.items()))


def _partition(evidence: Evidence, key: str) -> PartitionState:
    pairs = evidence.provenance.shard_receipts[key].items()
    receipts = {pair[0]: as_made_today(evidence.receipts[pair]) for pair in pairs}
    return PartitionState.recorded(key, receipts)


def _find_inputs(evidence: Evidence, today: Settings, partitions: list[PartitionState]) -> Inputs:
    """Tries today's locations, then the recorded ones, which pin a Hub name to its commit."""
    recorded = evidence.provenance.as_settings(evidence.store.location)

    def require_source(inputs: Inputs) -> None:
        for one in partitions:
            # Another version's layouts may name other picture files. Each one's digest is compared.
            overlay, compared = one.overlay, 2 if _is_outdated(one, "validated_rows") else None
            if inputs.source.inspect(one.key).digests[:compared] != one.facts.digests[
                :compared
            ] or (overlay and inputs.source.overlay_for(one.facts) != overlay):
                raise SourceError(
                    f"{one.shard.path} or its overlay has changed since the release. Name a copy "
                    "of what it was made from with --source and --overlay, or build again."
                )

    def require_model(inputs: Inputs) -> None:
        for kind, old in evidence.provenance.contracts.items():
            if changed := list(differences(old.identity, inputs.contract(kind).identity)):
                flag = f"--{kind}-model" if kind in SCORERS else "--model"
                raise ModelError(
                    f"The {kind} contract has changed since the release, in {changed[0][0]}. Name "
                    f"a copy of what it was made with by {flag}, or build again."
                )

    settings = today
    for places, require in (
        ((*SOURCE_PLACES, "datasets"), require_source),
        (MODEL_PLACES, require_model),
    ):
        try:
            require(Inputs(settings))
        except MMAssetsError as error:
            settings = settings.model_copy(update=recorded.pick(*places))
            with suppress(MMAssetsError):
                require(Inputs(settings))
                continue
            raise error
    return Inputs(settings)


def _remake_tokens(
    inputs: Inputs,
    maker: SampleMaker,
    one: PartitionState,
    indexes: Mapping[int, int],
    written_in: int,
    faults: Faults,
) -> _Remade:
    store, rows_file, tokens_file = inputs.store, one.file("rows"), one.file("tokens")
    stored = {row["row"]: row for row in stream_rows(store, rows_file) if row["row"] in indexes}
    tokens = Tokens(store.files.fetch(tokens_file), inputs.contract("tokenizer").identity)
    feature_keys = read_table(store, one.file("samples"), ["feature_keys"])[0]
    remade, other_rows, other_tokens = _Remade(), [], []
    listed = not _is_outdated(one, "validated_rows")
    rows = inputs.source.rows(one.facts, one.overlay, indexes, all_pictures=listed)
    for row in validate_rows(rows, one.facts, inputs.settings):
        sample = None if isinstance(row, Reject) else _sample(maker, row)
        index = indexes[row.row]
        if isinstance(row, Reject) or not _agree(row.stored(), stored[row.row], written_in):
            other_rows.append(row.sample_id)
        elif sample and _is_stored(maker, sample, tokens, index, written_in):
            remade.same.append(sample)
        else:
            other_tokens.append(row.sample_id)
        if sample and list(sample.feature_keys) == feature_keys[index].as_py():
            remade.same_pictures.append(sample)
    for stage, name, fault, others in (
        ("validated_rows", rows_file.name, "has rows that the source does not give", other_rows),
        ("tokenized_rows", tokens_file.name, "has tokens that the rows do not give", other_tokens),
    ):
        if _is_outdated(one, stage):
            remade.outdated += len(others)
        else:
            faults.add_each(name, fault, others)
    return remade


def _is_outdated(one: PartitionState, stage: str) -> bool:
    return one.receipts[stage].spec.version < STAGES[stage].version


def _sample(maker: SampleMaker, row: ValidRow) -> Sample | None:
    with suppress(RowRejected):
        return maker.make(row)
    return None


def _is_stored(
    maker: SampleMaker, sample: Sample, tokens: Tokens, index: int, written_in: int
) -> bool:
    (among_tokens, among_images), made = tokens.spans(index), sample.tensors()
    records = sample.record(maker.geometry.describe()), tokens.record(index)
    ours, theirs = ({**record, "target": target_render(record)} for record in records)
    return (
        np.array_equal(made["input_ids"], tokens.input_ids[among_tokens])
        and np.array_equal(made["labels"], tokens.labels[among_tokens])
        and np.array_equal(made["rejected"], tokens.rejected(index))
        and list(map(list, made["grids"])) == tokens.grids[among_images].tolist()
        and _agree(ours, theirs, written_in)
    )


def _agree(made: Mapping[str, Any], stored: Mapping[str, Any], written_in: int) -> bool:
    made = as_kept(json.loads(json.dumps(made)), stored, written_in)
    ours, theirs = made.pop("media", []), stored.get("media", [])
    made.pop("sketch", None)  # Its bits are roundings.
    return (
        made.items() <= stored.items()
        and len(ours) == len(theirs)
        and all(_agree(*pair, written_in) for pair in zip(ours, theirs, strict=True))
    )


class _Comparison:
    """Puts entries through one stage's model, partition by partition."""

    def __init__(self, evidence: Evidence, stage: ModelStage, faults: Faults) -> None:
        self._stage, self._store, self._faults = stage, evidence.store, faults
        self._features = evidence.release.description.feature_sets[stage.contract]
        self._partitions = {one.key: one for one in evidence.release.partitions}
        self._outputs = evidence.contracts[stage.contract].identity.get("outputs", {})
        self._limits = tolerance.TOLERANCES[evidence.provenance.settings["precision"]]
        self._bits: Counter[str] = Counter()
        self._wrong_bits: Counter[str] = Counter()
        """Both by segment, over the images that are within the tolerance on their own."""

    def compare(self, worker: Worker, one: PartitionState, samples: list[Sample]) -> None:
        model = self._stage.contract
        owners = {
            bytes.fromhex(key): sample.row.sample_id
            for sample in samples
            for key in ([sample.content_key] if model in SCORERS else sample.feature_keys)
        }
        if not owners:
            return
        references = references_of(self._store, self._partitions[one.key], self._features)
        kind, entries = references.kind, {key: n for n, key in enumerate(references.key_list())}
        # Read before the model runs, which is long enough for `gc` to move them.
        found = {key: references.read(self._store, entries[key]) for key in owners}
        for key, outputs in self._stage.compute(worker, one, owners.keys()):
            files = {
                n: references.segment_of(entries[key], c).name for c, n in enumerate(kind.names)
            }
            if (data := found[key]) is None:
                fault = f"fails the checksum of sample {owners[key]}"
                self._faults.add(files[kind.names[0]], fault)
                continue
            stored, remade = {}, {}
            for name, row_type in kind.outputs.items():
                described = row_type, self._outputs.get(name)
                stored[name] = tolerance.as_numbers(data[name], *described)
                remade[name] = tolerance.as_numbers(outputs[name].tobytes(), *described)
                if model not in SCORERS:
                    self._compare_image(files[name], owners[key], stored[name], remade[name])
            if model in SCORERS:
                error, limit = tolerance.SCORE_ERRORS[model](stored, remade), self._limits.teacher
                self._faults.require(
                    error <= limit,
                    files[f"{model}_logprobs"],
                    f"is {error:.3f} nats from the {model} for sample {owners[key]}; "
                    f"{limit} is allowed",
                )

    def finish(self) -> None:
        bits, wrong, limit = self._bits.total(), self._wrong_bits.total(), self._limits.bits_overall
        if wrong > tolerance.allowed_bits(bits, limit):
            worst = max(self._bits, key=lambda name: self._wrong_bits[name] / self._bits[name])
            self._faults.add(
                worst,
                f"is the worst of a sample in which {wrong / bits:.2%} of all bits differ from "
                f"the encoder's; {limit:.1%} is allowed",
            )

    def _compare_image(
        self, name: str, sample: str, stored: np.ndarray, remade: np.ndarray
    ) -> None:
        if stored.dtype != np.uint8:
            error, limit = tolerance.feature_error(stored, remade), self._limits.features
            self._faults.require(
                error <= limit,
                name,
                f"is {error:.1%} from the encoder's features for an image of sample {sample}; "
                f"{limit:.0%} is allowed",
            )
            return
        bits, wrong = 8 * stored.size, tolerance.differing_bits(stored, remade)
        if self._faults.require(
            wrong <= tolerance.allowed_bits(bits, self._limits.bits),
            name,
            f"differs from the encoder in {wrong / bits:.2%} of the bits of an image of sample "
            f"{sample}; {self._limits.bits:.1%} is allowed",
        ):
            self._bits[name] += bits
            self._wrong_bits[name] += wrong
