"""Publishes the current release again without what is purged, from the store alone."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.errors import MMAssetsError, StoreError
from mm_assets.lineage.checks import require_sound
from mm_assets.lineage.takedown.remains import Remains
from mm_assets.pipeline.choosing.selection import with_left_out
from mm_assets.pipeline.executors.local import LocalPool
from mm_assets.pipeline.executors.scheduling import count_missing, run_model_stage
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.recorded import RecordedInputs, recorded_partitions
from mm_assets.pipeline.run_info import run_info
from mm_assets.pipeline.steps import proof
from mm_assets.pipeline.steps.cache_release import publish_release
from mm_assets.pipeline.steps.order import MODEL_STAGES
from mm_assets.pipeline.steps.split_manifest import build_manifest
from mm_assets.pipeline.steps.stage import ModelStage
from mm_assets.store.contents import Contents
from mm_assets.store.excluded import REJECT_SIGNS, purged_row
from mm_assets.store.formats.tables import TABLES, TableWriter, read_table, stream_rows
from mm_assets.store.formats.tokens import Tokens, TokensWriter
from mm_assets.store.receipts import Receipt, TaskSpec
from mm_assets.store.records import FileRef

Gone = Mapping[int, str]
"""The digest that each row is excluded by."""
_EVERY_ROW = ("rows", "row_rejects")


def republish(contents: Contents, remains: Remains, run_id: str) -> str:
    """Returns the new release, which is current."""
    inputs, progress = RecordedInputs(contents), Progress()
    before = recorded_partitions(contents)
    partitions = [
        _Rewriter(inputs, partition, gone, run_id).partition() if gone else partition
        for partition, gone in (
            (partition, remains.of(dict(partition.files()))) for partition in before
        )
    ]
    partitions = with_left_out(inputs, partitions)
    for stage in (stage for stage in MODEL_STAGES if stage.name in before[0].receipts):
        partitions = _with_packs(inputs, stage, partitions, before, run_id, progress)
    proven = inputs.store.receipt(proof.NAME, contents.provenance.store_receipts[proof.NAME])
    manifest = build_manifest(inputs, partitions, run_id)
    return publish_release(inputs, partitions, manifest, run_id, require_sound, proven).release


def _with_packs(
    inputs: Inputs,
    stage: ModelStage,
    partitions: list[PartitionState],
    before: list[PartitionState],
    run_id: str,
    progress: Progress,
) -> list[PartitionState]:
    receipts, jobs = {}, []
    for partition, old in zip(partitions, before, strict=True):
        table = {name: partition.file(name).sha256 for name in stage.takes}
        spec = old.receipts[stage.name].spec.reading(**table, unneeded=None)
        spec = stage.vary(inputs, partition, spec)
        if receipt := inputs.store.done(spec):
            receipts[partition.key] = receipt
        else:
            jobs.append((partition, spec))
    if jobs and any(count_missing(inputs, stage, jobs).values()):
        raise StoreError(
            "The current release lacks features that its successor needs, as after an undone "
            'exclusion. Run "mm-assets build", and purge again.'
        )
    with closing(LocalPool(inputs, run_id, progress)) as pool:
        for outcome in run_model_stage(inputs, stage, jobs, pool, progress):
            if isinstance(outcome.result, MMAssetsError):
                raise outcome.result
            receipts[outcome.shard] = outcome.result
    return [partition.extended(receipts[partition.key]) for partition in partitions]


class _Rewriter:
    """Writes what each stage before the models would, were it run again."""

    def __init__(self, inputs: Inputs, partition: PartitionState, gone: Gone, run_id: str) -> None:
        self._inputs, self._store, self._run_id = inputs, inputs.store, run_id
        self._old, self._gone = partition, gone

    def partition(self) -> PartitionState:
        purged = next(self._inputs.exclusions.purges())
        receipts = dict(self._old.receipts)
        receipts["validated_rows"] = self._commit("validated_rows", self._validated, purged=purged)
        rows = receipts["validated_rows"].outputs["rows"].sha256
        for stage, make in (("eval_overlap", self._overlaps), ("tokenized_rows", self._tokenized)):
            if stage in receipts:
                receipts[stage] = self._commit(stage, make, rows=rows)
        return replace(self._old, receipts=receipts)

    def _commit(
        self, stage: str, make: Callable[[str], tuple[dict, dict]], **inputs: str | None
    ) -> Receipt:
        old, started = self._old.receipts[stage], time.monotonic()
        spec: TaskSpec = old.spec.reading(**inputs)
        if receipt := self._store.done(spec):
            return receipt
        outputs, summary = make(stage)
        if warnings := old.summary.get("warnings"):
            # One with a subject quotes its first row.
            kept = (n for n, w in warnings.items() if ":" not in n or w["first"] not in self._gone)
            summary["warnings"] = {name: warnings[name] for name in kept}
        made = run_info(self._run_id, time.monotonic() - started)
        outputs, summary = old.outputs | outputs, old.summary | summary
        return self._store.commit(
            Receipt(spec=spec, outputs=outputs, summary=summary, run_info=made)
        )

    def _write(self, stage: str, table: str, rows: Any) -> FileRef:
        with TableWriter(
            self._store, stage, (TABLES | {"reject_signs": REJECT_SIGNS})[table]
        ) as writer:
            for row in rows:
                writer.add(row)
            return writer.keep()

    def _filtered(self, stage: str, table: str) -> FileRef:
        rows = stream_rows(self._store, self._old.file(table))
        return self._write(stage, table, (row for row in rows if row["row"] not in self._gone))

    def _validated(self, stage: str) -> tuple[dict, dict]:
        store, old, active = self._store, self._old, self._inputs.exclusions.active
        tables = (read_table(store, old.file(n), ["sample_id", "row"]) for n in _EVERY_ROW)
        ids = pa.concat_tables(tables).to_pylist()
        purged = [
            purged_row(one, old.shard.path, active[self._gone[one["row"]]])
            for one in ids
            if one["row"] in self._gone
        ]
        if earlier := dict(old.files()).get("purged"):
            purged += read_table(store, earlier).to_pylist()
        purged.sort(key=lambda row: row["row"])
        names = old.receipts[stage].outputs.keys() - {"purged"}
        outputs = {name: self._filtered(stage, name) for name in names}
        outputs["purged"] = self._write(stage, "purged", purged)
        return outputs, _counts(
            *(read_table(store, outputs[n], ["row", "reason"]) for n in _EVERY_ROW)
        )

    def _overlaps(self, stage: str) -> tuple[dict, dict]:
        file = self._filtered(stage, "overlaps")
        return {"overlaps": file}, {"overlaps": read_table(self._store, file).num_rows}

    def _tokenized(self, stage: str) -> tuple[dict, dict]:
        store, old = self._store, self._old
        outputs = {name: self._filtered(stage, name) for name in ("samples", "token_rejects")}
        samples, rejects = (read_table(store, file) for file in outputs.values())
        uses = pc.list_flatten(samples["feature_keys"])
        images = read_table(store, old.file("images"))
        images = images.filter(pc.is_in(images["key"], uses))
        outputs["images"] = self._write(stage, "images", images.to_pylist())
        outputs["tokens"] = self._tokens(stage, images["key"].to_pylist())
        return outputs, {
            **_counts(samples, rejects),
            "distinct_images": images.num_rows,
            "image_uses": len(uses),
            "tokens": _total(samples, "sequence_length"),
            "visual_positions": _total(samples, "visual_positions"),
        }

    def _tokens(self, stage: str, keys: list[str]) -> FileRef:
        store, file = self._store, self._old.file("tokens")
        if not store.files.holds(file):
            store.checked(file)
        tokens = Tokens(store.files.fetch(file), self._inputs.contract("tokenizer").identity)
        samples = stream_rows(store, self._old.file("samples"), ["row", "feature_keys"])
        with store.temporary() as path, TokensWriter(path) as writer:
            for index, sample in enumerate(samples):
                if sample["row"] not in self._gone:
                    span, images = tokens.spans(index)
                    writer.add(
                        tokens.input_ids[span],
                        tokens.labels[span],
                        tokens.generated_mask[span],
                        tokens.image_grid_thw[images].tolist(),
                        sample["feature_keys"],
                        tokens.record(index),
                        tokens.rejected(index),
                    )
            writer.finish_with(keys)
            return store.keep(stage, path, ".safetensors")


def _counts(accepted: pa.Table, rejects: pa.Table) -> dict[str, Any]:
    reasons = dict(Counter(rejects["reason"].to_pylist()))
    return {"accepted": accepted.num_rows, "rejected": rejects.num_rows, "reasons": reasons}


def _total(table: pa.Table, column: str) -> int:
    return pc.sum(table[column]).as_py() or 0
