"""Has each stage drop the purged rows from its tables, and publishes the current release anew."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from mm_assets.errors import StoreError
from mm_assets.io.digests import digest_json
from mm_assets.lineage.checks import require_sound
from mm_assets.lineage.inventory import Inventory
from mm_assets.pipeline.choosing.selection import with_left_out
from mm_assets.pipeline.executors.scheduling import record_entries
from mm_assets.pipeline.inputs import PartitionState
from mm_assets.pipeline.recorded import RecordedInputs, recorded_partitions
from mm_assets.pipeline.run_info import run_info
from mm_assets.pipeline.steps import eval_overlap, proof, tokenized_rows, validated_rows
from mm_assets.pipeline.steps.cache_release import publish_release
from mm_assets.pipeline.steps.order import MODEL_STAGES
from mm_assets.pipeline.steps.split_manifest import build_manifest
from mm_assets.pipeline.steps.stage import ModelStage, Product
from mm_assets.store.contents import Contents
from mm_assets.store.exclusions import Exclusions
from mm_assets.store.formats.tables import stream_rows
from mm_assets.store.receipts import Receipt, TaskSpec
from mm_assets.store.records import Damaged

_READING_ROWS = {step.NAME: step.without_rows for step in (eval_overlap, tokenized_rows)}


def rewrite(
    inventory: Inventory, exclusions: Exclusions, validated: Receipt, run_id: str
) -> Iterator[tuple[str, Receipt]]:
    """The key and the successor of that receipt, and of each receipt that read its rows."""
    store, purges = inventory.store, exclusions.purges()

    def redo(old: Receipt, make: Callable[[], Product], **inputs: str | None) -> Receipt:
        if receipt := store.done(spec := old.spec.reading(**inputs)):
            return receipt
        started, product = time.monotonic(), make()
        summary = dict(product.summary)
        if warnings := old.summary.get("warnings"):  # No table has them, so they are carried over.
            # One with a subject quotes a row.
            summary["warnings"] = {name: one for name, one in warnings.items() if ":" not in name}
        made = run_info(run_id, time.monotonic() - started)
        return store.commit(
            Receipt(spec=spec, outputs=product.outputs, summary=summary, run_info=made)
        )

    # If it lacks rows whose exclusion has been undone, no build may take its successor for its own.
    before = validated.spec.inputs.get("purged")
    purged = purges[0] if before in purges else digest_json([before, purges[0]])
    make = partial(validated_rows.without_purged, store, exclusions, validated)
    yield validated.spec.key, (new := redo(validated, make, purged=purged))
    file, rows = new.outputs.get("purged"), validated.outputs["rows"].sha256
    gone = {row["row"] for row in stream_rows(store, file)} if file else set()
    for old in (one for one in inventory.receipts.values() if one.spec.inputs.get("rows") == rows):
        with suppress(Damaged):
            make = partial(_READING_ROWS[old.spec.stage], store, old, gone)
            yield old.spec.key, redo(old, make, rows=new.outputs["rows"].sha256)


def republish(contents: Contents, successors: Mapping[str, Receipt], run_id: str) -> str:
    """Returns the new release, which is current."""
    inputs = RecordedInputs(contents)
    partitions = [
        replace(one, receipts={s: successors.get(r.spec.key, r) for s, r in one.receipts.items()})
        for one in recorded_partitions(contents)
    ]
    partitions = with_left_out(inputs, partitions)
    for stage in (stage for stage in MODEL_STAGES if stage.name in partitions[0].receipts):
        jobs = [(one, stage.vary(inputs, one, _spec(stage, one))) for one in partitions]
        done = {one.key: inputs.store.done(spec) for one, spec in jobs}
        done |= record_entries(inputs, stage, [job for job in jobs if not done[job[0].key]], run_id)
        if not all(done.values()):
            raise StoreError(
                "The current release lacks features that its successor needs, as after damage or "
                'an undone exclusion. Run "mm-assets build", and purge again.'
            )
        partitions = [one.extended(r) for one in partitions if (r := done[one.key])]
    proven = inputs.store.receipt(proof.NAME, contents.provenance.store_receipts[proof.NAME])
    manifest = build_manifest(inputs, partitions, run_id)
    return publish_release(inputs, partitions, manifest, run_id, require_sound, proven).release


def _spec(stage: ModelStage, partition: PartitionState) -> TaskSpec:
    """As `stage.spec`, which would ask the model."""
    old = partition.receipts[stage.name].spec
    digests = {name: partition.file(name).sha256 for name in stage.takes}
    digests[stage.contract] = old.inputs[stage.contract]
    return TaskSpec(stage=stage.name, version=stage.version, settings=old.settings, inputs=digests)
