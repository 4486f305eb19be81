"""Makes a seeded sample of a release again from its source, and compares it with what is stored."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from mm_assets.encoders.running.devices import lease, resolve_devices
from mm_assets.errors import MMAssetsError, ModelError, RowRejected, SourceError
from mm_assets.lineage.audit.evidence import Evidence
from mm_assets.lineage.audit.faults import Faults
from mm_assets.lineage.audit.tolerance import Comparison
from mm_assets.lineage.withheld import as_exported
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.samples import SampleMaker
from mm_assets.pipeline.steps.order import MODEL_STAGES, STAGES
from mm_assets.pipeline.steps.stage import ModelStage
from mm_assets.pipeline.worker import Worker
from mm_assets.settings import Settings
from mm_assets.settings.fields import MODEL_PLACES, SCORERS, SOURCE_PLACES
from mm_assets.sources.validation import Reject, validate_rows
from mm_assets.store.contract import differences
from mm_assets.store.formats.tables import stream_rows
from mm_assets.store.formats.tokens import Tokens, target_render
from mm_assets.store.references import references_of
from mm_assets.store.source import is_stored
from mm_assets.store.upgrade.audits import as_kept, as_made_today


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
    provenance, chosen = evidence.provenance, _choose(evidence, samples, seed)
    partitions = []
    for key in chosen:
        receipts = {
            s: as_made_today(evidence.receipt(s, key)) for s in provenance.partition_receipts[key]
        }
        partitions.append(PartitionState.recorded(key, receipts))
    inputs = _find_inputs(evidence, today, partitions)
    for number, one in enumerate(partitions):
        if _has_blanks(evidence, one):
            facts = {"summary": inputs.source.inspect(one.key).model_dump()}
            partitions[number] = one.extended(
                one.receipts["source_shards"].model_copy(update=facts)
            )
    is_export, written_in = provenance.exported_from is not None, evidence.release.format
    if is_export and any(_is_outdated(one, "validated_rows") for one in partitions):
        written_in = 2  # Its rows are spelt as in the earlier format that they came from.
    remade = _Samples(inputs, written_in, is_export, faults)
    owners = [remade.check(one, chosen[one.key]) for one in partitions]
    if outdated := remade.outdated:
        again = ", in the store that this export came from" if is_export else ""
        note(
            f"Of the samples that an earlier version made, {outdated.total():,} come out otherwise "
            f'in this one, in {", ".join(outdated)}. Run "mm-assets build" to correct them{again}.'
        )
    with lease(resolve_devices(inputs.settings), note) as device:
        worker = Worker(inputs, "audit", note=note, device=device, only_checks=True)
        for stage in MODEL_STAGES:
            if contract := provenance.contracts.get(stage.contract):
                comparison = Comparison(contract, provenance.settings["precision"], faults)
                for one, its in zip(partitions, owners, strict=True):
                    _check_entries(evidence, stage, worker, one, its, comparison, faults)
                comparison.finish()
    return sum(map(len, chosen.values()))


def _choose(evidence: Evidence, samples: int, seed: int) -> dict[str, dict[int, int]]:
    """A partition's key, to the number of a row, to that sample's index in the partition.

    It takes from each config in turn, so that a small one is not passed over.
    """
    release, draw = evidence.release, np.random.default_rng(abs(seed))
    manifest = evidence.table(release.manifest, ["cache_shard", "row", "cache_index"])
    configs = np.unique([one.config for one in release.partitions], return_inverse=True)[1]
    of_rows, turns = configs[manifest[0].to_numpy()], list[tuple[int, int]]()
    for config in draw.permutation(configs.max() + 1):
        own = np.flatnonzero(of_rows == config)
        turns += enumerate(draw.choice(own, min(samples, len(own)), replace=False).tolist())
    rows = [row for _, row in sorted(turns, key=lambda turn: turn[0])[:samples]]
    chosen: dict[str, dict[int, int]] = defaultdict(dict)
    for row in manifest.take(pa.array(sorted(rows), pa.int64())).to_pylist():
        chosen[release.partitions[row["cache_shard"]].key][row["row"]] = row["cache_index"]
    return chosen


def _find_inputs(evidence: Evidence, today: Settings, partitions: list[PartitionState]) -> Inputs:
    """Tries today's locations, then the recorded ones, which pin a Hub name to its commit."""
    recorded = evidence.provenance.as_settings(evidence.store.location)

    def require_source(inputs: Inputs) -> None:
        for one in partitions:
            # Another version's layouts may name other picture files. Each one's digest is compared.
            loosely = _is_outdated(one, "validated_rows") or _has_blanks(evidence, one)
            compared = slice(2 if loosely else None)
            same = inputs.source.inspect(one.key).digests[compared] == one.facts.digests[compared]
            if not same or (one.overlay and inputs.source.overlay_for(one.facts) != one.overlay):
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


def _has_blanks(evidence: Evidence, one: PartitionState) -> bool:
    """A row that a purge has taken out of the store's own shard no longer names its files."""
    source = evidence.provenance.settings_of(one.shard.dataset)["source"]
    return is_stored(source) and "purged" in one.receipts["validated_rows"].outputs


def _is_outdated(one: PartitionState, stage: str) -> bool:
    return one.receipts[stage].spec.version < STAGES[stage].version


class _Samples:
    """Reads and tokenises rows again."""

    def __init__(self, inputs: Inputs, written_in: int, is_export: bool, faults: Faults) -> None:
        self._inputs, self._written_in, self._faults = inputs, written_in, faults
        self._maker, self._is_export = SampleMaker(inputs), is_export
        self.outdated: Counter[str] = Counter()
        """Samples of a stage whose code has changed since, by the first field that differs."""

    def check(self, one: PartitionState, indexes: Mapping[int, int]) -> dict[bytes, str]:
        """Returns the key of each entry that the new samples need, and the id of one of them."""
        inputs, maker, owners = self._inputs, self._maker, dict[bytes, str]()
        stored = {
            r["row"]: r for r in stream_rows(inputs.store, one.file("rows")) if r["row"] in indexes
        }
        path = inputs.store.files.fetch(one.file("tokens"))
        tokens, others = Tokens(path, inputs.contract("tokenizer").identity), defaultdict(list)
        listed = not _is_outdated(one, "validated_rows")
        rows = inputs.source.rows(one.facts, one.overlay, indexes, all_pictures=listed)
        for read in validate_rows(rows, one.facts, inputs.settings):
            row = as_exported(read) if self._is_export and not isinstance(read, Reject) else read
            stage, field = "validated_rows", "being accepted"
            if not isinstance(row, Reject):
                field = next(self._differing(row.stored(), stored[row.row]), "")
                stage = stage if field else "tokenized_rows"
                try:
                    sample, index = maker.make(row), indexes[row.row]
                except RowRejected:
                    field = field or "being accepted"
                else:
                    for key in (sample.content_key, *sample.feature_keys):
                        owners[bytes.fromhex(key)] = row.sample_id
                    ours = _whole(sample.tensors(), sample.record(maker.geometry.describe()))
                    theirs = _whole(tokens.tensors(index), tokens.record(index))
                    field = field or next(self._differing(ours, theirs), "")
            if field and _is_outdated(one, stage):
                self.outdated[field] += 1
            elif field:
                others[stage].append(row.sample_id)
        for stage, output, fault in (
            ("validated_rows", "rows", "has rows that the source does not give"),
            ("tokenized_rows", "tokens", "has tokens that the rows do not give"),
        ):
            self._faults.add_each(one.file(output).name, fault, others[stage])
        return owners

    def _differing(self, made: Mapping[str, Any], stored: Mapping[str, Any]) -> Iterator[str]:
        for name, value in as_kept(json.loads(json.dumps(made)), stored, self._written_in).items():
            if name == "media" and len(value) == len(stored[name]):
                for pair in zip(value, stored[name], strict=True):
                    yield from self._differing(*pair)
            elif name != "sketch" and value != stored[name]:  # A sketch's bits are roundings.
                yield name


def _whole(tensors: Mapping[str, Any], record: Mapping[str, Any]) -> dict[str, Any]:
    lists = {
        n: np.asarray(tensors[n]).tolist() for n in ("input_ids", "labels", "rejected", "grids")
    }
    return {**lists, **record, "target": target_render(record)}


def _check_entries(
    evidence: Evidence,
    stage: ModelStage,
    worker: Worker,
    one: PartitionState,
    owners: Mapping[bytes, str],
    comparison: Comparison,
    faults: Faults,
) -> None:
    """Keys hash content, so those of `owners` that the partition has must give the same outputs."""
    partition = next(part for part in evidence.release.partitions if part.key == one.key)
    features = evidence.release.description.feature_sets[stage.contract]
    found = references_of(evidence.store, partition, features)
    keys, filled = enumerate(found.key_list()), found.filled()
    entries = {key: entry for entry, key in keys if key in owners and filled[entry]}
    # Read before the model runs, which is long enough for `gc` to move them.
    stored = {key: found.read(evidence.store, entry) for key, entry in entries.items()}
    grids = {}
    if (clips := stage.clips(evidence.store, one)).any():
        own = evidence.table(one.file("requests"), ["key", "grid"]).filter(clips).to_pylist()
        grids = {bytes.fromhex(request["key"]): request["grid"][0] for request in own}
    for key, remade in stage.compute(worker, one, entries.keys()) if entries else ():
        comparison.add(found, entries[key], owners[key], stored.pop(key), remade, grids.get(key))
    # An encoder passes over such a clip, for a build to reject its rows.
    for key in stored:
        fault = f"holds a clip of sample {owners[key]} whose frames no longer decode"
        faults.add(found.segment_of(entries[key]).name, fault)
