"""Each partition with only its listed samples. Of any other row, the place and the reason stay."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from mm_assets.io.digests import digest_json
from mm_assets.lineage.export.records import without_host
from mm_assets.lineage.withheld import as_exported, without_paths
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.recorded import recorded_partitions, recorded_spec
from mm_assets.pipeline.steps import eval_overlap, tokenized_rows, validated_rows
from mm_assets.pipeline.steps.order import MODEL_STAGES
from mm_assets.pipeline.steps.stage import Product
from mm_assets.sources.validation import Reject, ValidRow
from mm_assets.store.contents import Contents
from mm_assets.store.excluded import rows_of
from mm_assets.store.exclusions import Exclusions
from mm_assets.store.features import copy_entries
from mm_assets.store.formats.segments import References
from mm_assets.store.formats.tables import split_codes
from mm_assets.store.receipts import Receipt
from mm_assets.store.references import references_of, write_references
from mm_assets.store.releases import Partition
from mm_assets.store.store import Store
from mm_assets.store.upgrade.format_1 import upgrade_row
from mm_assets.store.upgrade.row_ids import is_format_1
from mm_assets.wording import WITHHELD


def export_rows(
    contents: Contents, store: Store, excluded: Sequence[Sequence[int]], progress: Progress
) -> tuple[list[PartitionState], np.ndarray]:
    """The partitions up to their tokens, and the code of each sample's split."""
    absent = contents.left_out().select(["shard", "row", "reason"])
    reasons = {(s, row): why for s, row, why in zip(*absent.to_pydict().values(), strict=True)}
    partitions, splits = [], []
    progress.start("rows", len(contents.release.partitions), "partitions")
    listed = contents.listed(["row"])
    for (partition, samples), old, late in zip(
        listed, recorded_partitions(contents), excluded, strict=True
    ):
        staying = ~np.isin(rows := samples["row"].to_numpy(), late)
        every = range(partition.first_row, partition.first_row + partition.rows)
        left_out = {row: why for row in every if (why := reasons.get((partition.shard, row)))}
        left_out |= dict.fromkeys(late, "excluded")
        gone = set(every).difference(rows[staying].tolist())
        partitions.append(_rewritten(contents, store, partition, old, gone, left_out))
        splits.append(split_codes(samples["split"])[staying])
        progress.advance(1)
        progress.tick()
    return partitions, np.concatenate(splits)


def _rewritten(
    contents: Contents,
    store: Store,
    partition: Partition,
    old: PartitionState,
    gone: set[int],
    left_out: dict[int, str],
) -> PartitionState:
    origin, new = contents.store, replace(old, receipts={})
    for stage in ("source_shards", "graph_overlay"):
        new = new.extended(store.commit(without_host(old.receipts[stage])))

    def redo(stage: str, make: Callable[[], Product], **inputs: str | None) -> Receipt:
        spec = old.receipts[stage].spec.reading(**inputs)
        if receipt := store.done(spec):
            return receipt
        changes = {"spec": spec, **vars(make())}
        return store.commit(without_host(old.receipts[stage].model_copy(update=changes)))

    make = partial(_validated, contents, store, partition, gone, left_out)
    exported = digest_json([sorted(gone), sorted(left_out.items())])
    new = new.extended(redo(validated_rows.NAME, make, purged=None, exported=exported))
    tokenizer = contents.provenance.contracts["tokenizer"].identity
    rows = new.file("rows").sha256
    if overlaps := old.receipts.get(eval_overlap.NAME):
        # A held-out row stays in spite of its overlap, which names the evaluation set's file.
        every = set(range(partition.first_row, partition.first_row + partition.rows))
        make = partial(eval_overlap.without_rows, origin, overlaps, every, store)
        new = new.extended(redo(eval_overlap.NAME, make, rows=rows))
    tokens = old.receipts[tokenized_rows.NAME]
    make = partial(
        tokenized_rows.without_rows, origin, tokens, gone, store, tokenizer, without_paths
    )
    return new.extended(redo(tokenized_rows.NAME, make, rows=rows))


def _validated(
    contents: Contents, store: Store, partition: Partition, gone: set[int], left_out: dict[int, str]
) -> Product:
    """As if validation had rejected each rejected row, and a purge had taken each left-out one."""
    stored = partial(rows_of, contents.store, partition.files)

    def place(row: dict[str, Any], reason: str) -> Reject:
        # A detail may quote the row's text or its files' names.
        return Reject(row["sample_id"], partition.shard, row["row"], reason, WITHHELD)

    def accepted() -> Iterator[ValidRow]:
        tokens = None
        samples = contents.samples(partition, ["row"])["row"].to_numpy()
        for row in (row for row in stored("rows") if row["row"] not in gone):
            if is_format_1(row):
                tokens = tokens or contents.tokens(partition)
                row = upgrade_row(row, tokens.record(int(samples.searchsorted(row["row"]))))
            yield as_exported(ValidRow.from_stored(row))

    rejects = chain(stored("row_rejects"), stored("token_rejects"))
    rejected = (place(row, row["reason"]) for row in sorted(rejects, key=lambda row: row["row"]))
    others = chain(stored("purged"), contents.samples(partition, ["sample_id", "row"]).to_pylist())
    purged = [vars(place(row, left_out[row["row"]])) for row in others if row["row"] in left_out]
    rows = chain[ValidRow | Reject](accepted(), rejected)
    no_exclusions = Exclusions(store.files)
    return validated_rows.write_rows(
        store, no_exclusions, partition.shard, rows, purged, partition.rows
    )


def export_features(
    contents: Contents,
    inputs: Inputs,
    partitions: Sequence[PartitionState],
    originals: Sequence[PartitionState],
    progress: Progress,
) -> list[PartitionState]:
    """Copies the entries that these partitions use into new segments, in the source's order."""
    store, partitions = inputs.store, list(partitions)
    for stage in (stage for stage in MODEL_STAGES if stage.name in originals[0].receipts):
        features = contents.release.description.feature_sets[stage.contract]
        tables = [
            _among(references_of(contents.store, old, features), stage.keys(store, new))
            for old, new in zip(contents.release.partitions, partitions, strict=True)
        ]
        orders = [stage.needed(store, partition) for partition in partitions]
        progress.start(stage.name, sum(int(one.lengths().sum()) for one in tables), "bytes")

        def advance(size: int) -> None:
            progress.advance(size)
            progress.tick()

        copied = copy_entries(contents.store, store, stage.name, tables, orders, advance)
        for number, table in enumerate(copied):
            old, new = originals[number].receipts[stage.name], partitions[number]
            counts = {"entries": len(table), "positions": int(stage.rows(store, new).sum())}
            receipt = Receipt(
                spec=recorded_spec(stage, new.extended(old)),
                outputs={stage.output: write_references(store, stage.name, table)},
                summary=old.summary | counts,
                run_info=old.run_info,
            )
            partitions[number] = new.extended(store.commit(without_host(receipt)))
    return partitions


def _among(references: References, keys: np.ndarray) -> References:
    numbers = {key: number for number, key in enumerate(references.key_list())}
    return references.take(np.array([numbers[key.tobytes()] for key in keys.view("V32")], np.int64))
