"""Leaves samples out, and places the rest. It reads tables alone, and writes nothing."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from mm_assets.errors import SettingsError
from mm_assets.io.digests import digest_json
from mm_assets.pipeline.choosing import where
from mm_assets.pipeline.choosing.placements import place_samples
from mm_assets.pipeline.choosing.placing import Placements
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.rejects import count_by_config
from mm_assets.sources.excluded import remembered_rows
from mm_assets.store.formats.digests import SHORT, as_digests, joined, ranks
from mm_assets.store.formats.tables import REJECTS, read_table, tally
from mm_assets.store.ledger import Ledger

REASONS = ("excluded", "where", "eval_overlap", "duplicate")
"""The first that applies to a sample is its reason."""
_EXCLUDED, _WHERE, _OVERLAP, _DUPLICATE = range(1, len(REASONS) + 1)


@dataclass(frozen=True)
class Selection:
    ledger: Ledger
    placed: Placements
    reasons: np.ndarray
    """For each sample 0 if it is listed, or else its reason's number."""
    duplicates: int
    """Samples that repeat an earlier one, whether or not they are left out."""

    @property
    def kept(self) -> np.ndarray:
        return self.reasons == 0


def spans(partitions: Sequence[PartitionState]) -> list[slice]:
    """Where each partition's samples lie among all."""
    sizes = (partition.receipts["tokenized_rows"].summary["accepted"] for partition in partitions)
    edges = list(accumulate(sizes, initial=0))
    return list(map(slice, edges, edges[1:]))


def with_left_out(inputs: Inputs, partitions: Sequence[PartitionState]) -> list[PartitionState]:
    """Those that are far enough along learn which of their samples need no features."""
    needed = {"tokenized_rows", *(["eval_overlap"] if inputs.settings.eval_sets else [])}
    ready = [partition for partition in partitions if needed <= partition.receipts.keys()]
    if not (ready and _filters(inputs)):
        return list(partitions)
    try:
        reasons = select(inputs, ready).reasons
    except SettingsError:
        if len(ready) == len(partitions):
            raise
        return list(partitions)  # `where` may name a column that only the others have.
    # A duplicate's features are made anyway, and which copy stays can depend on any partition.
    spare = np.isin(reasons, (_EXCLUDED, _WHERE, _OVERLAP))
    found = {c.key: np.flatnonzero(spare[s]) for c, s in zip(ready, spans(ready), strict=True)}
    return [replace(c, left_out=tuple(map(int, found.get(c.key, ())))) for c in partitions]


def _filters(inputs: Inputs) -> bool:
    conditions = (inputs.settings.of(name).where for name in inputs.settings.dataset_names)
    return bool(any(conditions) or inputs.settings.eval_sets or inputs.exclusions.active)


def provisional_summary(inputs: Inputs, partitions: Sequence[PartitionState]) -> dict[str, Any]:
    """The counts of rows that a release of these tokenized partitions would have."""
    configs, reasons = count_by_config(partitions), Counter[str]()
    if not (_filters(inputs) or inputs.settings.drop_duplicates):
        return {"configs": configs}
    selection = select(inputs, partitions)
    for partition, span in zip(partitions, spans(partitions), strict=True):
        counts = configs[partition.shard.config]
        counts["rows"] -= int(np.count_nonzero(selection.reasons[span]))
        for table in _left_out(inputs, partition, selection.reasons[span]):
            counts["left_out"] = counts.get("left_out", 0) + table.num_rows
            reasons.update(tally(table["reason"]))
    left = dict(reasons.most_common())
    return {"configs": configs, "left_out": left, "duplicates": selection.duplicates}


def select(inputs: Inputs, partitions: Sequence[PartitionState]) -> Selection:
    stages = ("validated_rows", "eval_overlap", "tokenized_rows")
    key = digest_json(
        [[r.spec.key for s in stages if (r := c.receipts.get(s))] for c in partitions]
    )
    if key not in inputs.chosen:
        inputs.chosen.clear()
        inputs.chosen[key] = _select(inputs, partitions)
    return inputs.chosen[key]


def _select(inputs: Inputs, partitions: Sequence[PartitionState]) -> Selection:
    store, parts = inputs.store, list(zip(partitions, spans(partitions), strict=True))
    reasons = np.zeros(parts[-1][1].stop, np.uint8)

    def mark(reason: int, partition: PartitionState, span: slice, rows: dict[int, str]) -> None:
        if rows:
            numbers = read_table(store, partition.file("samples"), ["row"])[0].to_numpy()
            reasons[span][np.isin(numbers, list(rows)) & (reasons[span] == 0)] = reason

    filtered = defaultdict(list)
    for partition, span in parts:
        mark(_EXCLUDED, partition, span, _excluded(inputs, partition))
        filtered[inputs.settings.of(partition.shard.dataset).where].append((partition, span))
    for condition, some in filtered.items():
        if condition:
            places = np.r_[tuple(span for _, span in some)]
            failed = ~where.holds(store, [partition for partition, _ in some], condition)
            reasons[places[failed & (reasons[places] == 0)]] = _WHERE
    for partition, span in parts:
        mark(_OVERLAP, partition, span, dict(_overlaps(inputs, partition)))
    ledger, placed = place_samples(inputs, partitions, reasons == 0)
    reasons[(reasons == _OVERLAP) & (placed.splits > 0)] = 0
    repeats = _repeats(inputs, partitions, reasons == 0)
    if inputs.settings.drop_duplicates:
        reasons[repeats] = _DUPLICATE
    return Selection(ledger, placed, reasons, int(repeats.sum()))


def _repeats(
    inputs: Inputs, partitions: Sequence[PartitionState], listed: np.ndarray
) -> np.ndarray:
    """Whether each sample is listed, and is not the copy of its content that stays."""
    (contents,), count = ranks(joined((_contents(inputs, one) for one in partitions), SHORT))
    seen, repeats = np.zeros(count, np.bool_), listed.copy()
    # The copy that stays is the one that an epoch shows most.
    weights = (-inputs.credits[partition.shard.dataset].weight for partition in partitions)
    for _, span in sorted(zip(weights, spans(partitions), strict=True), key=lambda pair: pair[0]):
        own = span.start + np.flatnonzero(listed[span])
        distinct, first = np.unique(contents[own], return_index=True)
        repeats[own[first]] = seen[distinct]
        seen[distinct] = True
    return repeats


def _contents(inputs: Inputs, partition: PartitionState) -> np.ndarray:
    """A prompt with no reply is scored by its metadata, so there that is part of the content."""
    file = partition.file("samples")
    table = read_table(inputs.store, file, ["content_id", "supervised_tokens"])
    contents = as_digests(table["content_id"])
    if len(alone := np.flatnonzero(table["supervised_tokens"].to_numpy() == 0)):
        prompts = read_table(inputs.store, file, ["content_id", "metadata"]).take(alone)
        digests = [digest_json(row) for row in prompts.to_pylist()]
        contents[alone] = as_digests(pa.array(digests))
    return contents


def left_out(
    inputs: Inputs, partitions: Sequence[PartitionState], selection: Selection
) -> Iterator[pa.Table]:
    """The samples that are not listed and the rows that have been purged, by shard and row."""
    parts = zip(partitions, spans(partitions), strict=True)
    for partition, span in sorted(parts, key=lambda part: (part[0].shard.path, part[0].number)):
        if tables := list(_left_out(inputs, partition, selection.reasons[span])):
            yield pa.concat_tables(tables).sort_by("row")


def _excluded(inputs: Inputs, partition: PartitionState) -> dict[int, str]:
    exclusions = inputs.exclusions
    found = remembered_rows(inputs.store, partition.file("rows"), exclusions)
    return {row: str(exclusions.active[digest]) for row, digest in found.items()}


def _overlaps(inputs: Inputs, partition: PartitionState) -> Iterator[tuple[int, str]]:
    receipt = partition.receipts.get("eval_overlap")
    if receipt and receipt.summary["overlaps"]:
        for one in read_table(inputs.store, receipt.outputs["overlaps"]).to_pylist():
            place = (
                f"evaluation set {one['eval_set'] + 1}, {one['eval_shard']}, row {one['eval_row']}"
            )
            yield one["row"], f"{one['image'] or 'its question'} is in {place}"


def _left_out(inputs: Inputs, partition: PartitionState, reasons: np.ndarray) -> Iterator[pa.Table]:
    if file := dict(partition.files()).get("purged"):
        purged = read_table(inputs.store, file).to_pylist()
        rows = [row | {"detail": str(inputs.exclusions.active[row["detail"]])} for row in purged]
        yield pa.Table.from_pylist(rows, REJECTS)
    if len(out := np.flatnonzero(reasons)):
        wanted = ["row", "content_id", "sample_id"]
        samples = read_table(inputs.store, partition.file("samples"), wanted).take(out)
        failing = f"fails {inputs.settings.of(partition.shard.dataset).where}"
        by_row = {
            _EXCLUDED: _excluded(inputs, partition),
            _OVERLAP: dict(_overlaps(inputs, partition)),
        }

        def detail(reason: int, row: int, content: str) -> str:
            if reason in by_row:
                return by_row[reason][row]
            return failing if reason == _WHERE else f"content {content[:16]}"

        facts = (samples[name].to_pylist() for name in wanted[:2])
        columns = [
            samples["sample_id"],
            pa.repeat(partition.shard.path, len(out)),
            samples["row"],
            pa.array(REASONS).take(reasons[out] - 1),
            list(map(detail, reasons[out].tolist(), *facts)),
        ]
        yield pa.table(columns, schema=REJECTS)
