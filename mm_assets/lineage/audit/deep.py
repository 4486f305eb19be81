"""Makes a seeded sample of a release again from its source, and compares it with what is stored."""

import json
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice, zip_longest
from typing import Any

import numpy as np

from mm_assets.encoders.running.devices import lease, resolve_devices
from mm_assets.errors import MMAssetsError, ModelError, RowRejected, SourceError
from mm_assets.lineage.audit import tolerance
from mm_assets.lineage.audit.evidence import Evidence
from mm_assets.lineage.audit.faults import Faults
from mm_assets.pipeline.executors.worker import Worker
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.samples import Sample, SampleMaker
from mm_assets.pipeline.steps.order import MODEL_STAGES, STAGES
from mm_assets.pipeline.steps.stage import ModelStage
from mm_assets.settings import Settings
from mm_assets.settings.fields import MODEL_PLACES, SCORERS, SOURCE_PLACES
from mm_assets.sources.validation import Reject, ValidRow, validate_rows
from mm_assets.store.contract import differences
from mm_assets.store.formats.packs import Pack, open_pack
from mm_assets.store.formats.tables import read_table, stream_rows
from mm_assets.store.formats.tokens import Tokens
from mm_assets.store.releases import Provenance, Release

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
    assert release
    assert provenance
    chosen = _choose(evidence, release, samples, seed)
    partitions = [_partition(evidence, provenance, shard) for shard in chosen]
    inputs = _find_inputs(evidence, provenance, today, partitions)
    maker = SampleMaker(inputs)
    made = [
        _remake_tokens(inputs, maker, c, chosen[c.key], release.format, faults) for c in partitions
    ]
    if outdated := sum(one.outdated for one in made):
        note(
            f"Of the samples that an earlier version made, {outdated:,} come out otherwise in "
            'this one. Run "mm-assets build" to correct them.'
        )
    device = resolve_devices(inputs.settings)[0]
    with lease(device, note):
        worker = Worker(inputs, "audit", note=note, device=device)
        for stage in MODEL_STAGES:
            if stage.contract in provenance.contracts:
                comparison = _Comparison(stage, inputs, faults)
                for one, its in zip(partitions, made, strict=True):
                    alike = its.same if stage.contract in SCORERS else its.same_pictures
                    comparison.compare(worker, one, alike)
                comparison.finish()
    return sum(map(len, chosen.values()))


def _choose(evidence: Evidence, release: Release, samples: int, seed: int) -> Chosen:
    """Takes from each config in turn, so that a small one is not passed over."""
    columns = ["config", "cache_shard", "row", "cache_index"]
    rows = read_table(evidence.store, release.manifest, columns).to_pylist()
    random.Random(seed).shuffle(rows)
    by_config = defaultdict(list)
    for row in rows:
        by_config[row["config"]].append(row)
    chosen: Chosen = defaultdict(dict)
    for row in islice(filter(None, chain(*zip_longest(*by_config.values()))), samples):
        chosen[release.partitions[row["cache_shard"]].key][row["row"]] = row["cache_index"]
    return dict(sorted(chosen.items()))


def _partition(evidence: Evidence, provenance: Provenance, shard: str) -> PartitionState:
    keys = provenance.shard_receipts[shard]
    receipts = {stage: evidence.receipts[stage, key] for stage, key in keys.items()}
    return PartitionState.recorded(shard, receipts)


def _find_inputs(
    evidence: Evidence, provenance: Provenance, today: Settings, partitions: list[PartitionState]
) -> Inputs:
    """Tries today's locations, then the recorded ones, which pin a Hub name to its commit."""
    recorded = provenance.as_settings(evidence.store.location)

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
        for kind, old in provenance.contracts.items():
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
        sample = None if isinstance(row, Reject) else _sample(maker, row, written_in)
        index = indexes[row.row]
        if isinstance(row, Reject) or not _agree(_as_json(row.stored()), stored[row.row]):
            other_rows.append(row.sample_id)
        elif sample and _is_stored(maker, sample, tokens, index):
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


def _sample(maker: SampleMaker, row: ValidRow, written_in: int) -> Sample | None:
    if written_in == 1:  # It kept no metadata.
        row = replace(row, conversation=replace(row.conversation, metadata={}))
    with suppress(RowRejected):
        return maker.make(row)
    return None


def _is_stored(maker: SampleMaker, sample: Sample, tokens: Tokens, index: int) -> bool:
    (among_tokens, among_images), made = tokens.spans(index), sample.tensors()
    return (
        np.array_equal(made["input_ids"], tokens.input_ids[among_tokens])
        and np.array_equal(made["labels"], tokens.labels[among_tokens])
        and np.array_equal(made["rejected"], tokens.rejected(index))
        and _as_json(made["grids"]) == tokens.image_grid_thw[among_images].tolist()
        and _agree(_as_json(sample.record(maker.geometry.describe())), tokens.record(index))
    )


def _agree(made: Mapping[str, Any], stored: Mapping[str, Any]) -> bool:
    """In all that both have, since formats differ in what they keep."""
    # A hash's bits are roundings, and format 1 has no digest of a generated picture's pixels.
    unequal = {"media", "sketch", *([] if stored.get("pixels_sha256") else ["pixels_sha256"])}
    ours, theirs = made.get("media", []), stored.get("media", [])
    return (
        all(made[name] == stored[name] for name in made.keys() & stored.keys() - unequal)
        and len(ours) == len(theirs)
        and all(map(_agree, ours, theirs))
    )


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value))


class _Comparison:
    """Puts entries through one stage's model, shard by shard."""

    def __init__(self, stage: ModelStage, inputs: Inputs, faults: Faults) -> None:
        self._stage, self._store, self._faults = stage, inputs.store, faults
        self._kinds = stage.pack_kinds(inputs)
        self._outputs = inputs.contract(stage.contract).identity.get("outputs", {})
        self._limits = tolerance.TOLERANCES[inputs.settings.precision]
        self._bits: Counter[str] = Counter()
        self._wrong_bits: Counter[str] = Counter()
        """Both by file, over the images that are within the tolerance on their own."""

    def compare(self, worker: Worker, one: PartitionState, samples: list[Sample]) -> None:
        model = self._stage.contract
        owners = {
            bytes.fromhex(key): sample.row.sample_id
            for sample in samples
            for key in ([sample.content_key] if model in SCORERS else sample.feature_keys)
        }
        if not owners:
            return
        packs = {kind.output: self._open(one, kind.output, kind.contract) for kind in self._kinds}
        entries = {key: i for i, key in enumerate(next(iter(packs.values())).key_list())}
        for key, outputs in self._stage.compute(worker, one, owners.keys()):
            stored, remade = {}, {}
            for name, pack in packs.items():
                if (data := pack.read(entries[key])) is None:
                    self._faults.add(pack.name, f"fails the checksum of sample {owners[key]}")
                    continue
                kind = (pack.kind.row_type, self._outputs.get(name))
                stored[name] = tolerance.as_numbers(data, *kind)
                remade[name] = tolerance.as_numbers(outputs[name].tobytes(), *kind)
            if model not in SCORERS:
                for name in stored:
                    self._compare_image(packs[name].name, owners[key], stored[name], remade[name])
            elif len(stored) == len(packs):
                error, limit = tolerance.SCORE_ERRORS[model](stored, remade), self._limits.teacher
                self._faults.require(
                    error <= limit,
                    packs[f"{model}_logprobs"].name,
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

    def _open(self, one: PartitionState, output: str, contract: str) -> Pack:
        pack = open_pack(self._store, one.file(output).name, contract)
        if pack is None:
            raise MMAssetsError(f"{one.file(output).name} went during the audit. Audit again.")
        return pack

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
