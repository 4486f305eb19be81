"""Has each stage drop the purged rows from its tables, and publishes the current release anew."""

import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import filterfalse

from mm_assets.errors import StoreError
from mm_assets.io.digests import digest_json
from mm_assets.lineage.checks import require_sound
from mm_assets.lineage.inventory import Inventory
from mm_assets.lineage.takedown.remains import Remains
from mm_assets.pipeline.choosing.selection import with_left_out
from mm_assets.pipeline.draft import read_draft, write_draft
from mm_assets.pipeline.executors.scheduling import record_entries
from mm_assets.pipeline.recorded import RecordedInputs, recorded_partitions, recorded_spec
from mm_assets.pipeline.run_info import run_info
from mm_assets.pipeline.steps import eval_overlap, proof, tokenized_rows, validated_rows
from mm_assets.pipeline.steps.cache_release import publish_release
from mm_assets.pipeline.steps.order import MODEL_STAGES
from mm_assets.pipeline.steps.split_manifest import build_manifest
from mm_assets.pipeline.steps.stage import Product
from mm_assets.store.contents import Contents
from mm_assets.store.excluded import rows_of
from mm_assets.store.exclusions import Exclusions
from mm_assets.store.features import repair, segment_files
from mm_assets.store.formats.tables import read_table
from mm_assets.store.receipts import Receipt
from mm_assets.store.records import FORMAT, Damaged
from mm_assets.store.upgrade.row_ids import is_format_1

_READING_ROWS = {step.NAME: step.without_rows for step in (eval_overlap, tokenized_rows)}


def rewrite(remains: Remains, exclusions: Exclusions, replaced: Contents | None) -> str | None:
    """Returns the successor of `replaced`, which is current.

    The tables of older releases and of stopped builds lose the rows too, so that their other
    features can still be traced to rows.
    """
    inventory, store, run_id = remains.inventory, remains.inventory.store, f"purge-{uuid.uuid4()}"
    draft = read_draft(store)
    write_draft(store, draft.extended(runs=[run_id] if draft.scopes else []))
    store.mark()
    # All the partitions of a release are in one format.
    older = replaced.release.files() if replaced and replaced.release.format < FORMAT else []
    successors: dict[str, Receipt] = {}
    for old in (one for one in inventory.receipts.values() if "rows" in one.outputs):
        with suppress(Damaged):
            if remains.of(old.outputs) or old.outputs["rows"] in older:
                successors.update(_successors(inventory, exclusions, old, run_id))
    return _republish(replaced, successors, run_id) if replaced else None


def _successors(
    inventory: Inventory, exclusions: Exclusions, validated: Receipt, run_id: str
) -> Iterator[tuple[str, Receipt]]:
    """Of that receipt and of each that read its rows, with the keys of the old ones."""
    store, purges, rows = inventory.store, exclusions.purges(), validated.outputs["rows"]
    if is_format_1(read_table(store, rows, ["fields_id"]).column_names):
        return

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
    gone = {row["row"] for row in rows_of(store, new.outputs, "purged")}
    for old in inventory.receipts.values():
        if old.spec.inputs.get("rows") == rows.sha256:
            with suppress(Damaged):
                make = partial(_READING_ROWS[old.spec.stage], store, old, gone)
                yield old.spec.key, redo(old, make, rows=new.outputs["rows"].sha256)


def _republish(contents: Contents, successors: Mapping[str, Receipt], run_id: str) -> str:
    inputs, store = RecordedInputs(contents), contents.store
    partitions = [
        replace(one, receipts={s: successors.get(r.spec.key, r) for s, r in one.receipts.items()})
        for one in recorded_partitions(contents)
    ]
    partitions = with_left_out(inputs, partitions)
    for stage in (stage for stage in MODEL_STAGES if stage.name in partitions[0].receipts):
        if damaged := set(filterfalse(store.files.holds, segment_files(store, stage.name))):
            repair(store, stage.name, damaged)
        jobs = [(one, stage.vary(inputs, one, recorded_spec(stage, one))) for one in partitions]
        done = {one.key: store.done(spec) for one, spec in jobs}
        done |= record_entries(inputs, stage, [job for job in jobs if not done[job[0].key]], run_id)
        if not all(done.values()):
            raise StoreError(
                "The current release lacks features that its successor needs, as after damage or "
                'an undone exclusion. Run "mm-assets build", and purge again.'
            )
        partitions = [one.extended(r) for one in partitions if (r := done[one.key])]
    proven = store.receipt(proof.NAME, contents.provenance.store_receipts[proof.NAME])
    manifest = build_manifest(inputs, partitions, run_id)
    return publish_release(inputs, partitions, manifest, run_id, require_sound, proven).release
