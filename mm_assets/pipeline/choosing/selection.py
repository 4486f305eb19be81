"""Leaves samples out, and places the rest. It reads tables alone, and writes nothing."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.io.digests import digest_json
from mm_assets.pipeline.choosing import where
from mm_assets.pipeline.choosing.excluded import excluded_rows
from mm_assets.pipeline.choosing.placing import Placed, place_samples
from mm_assets.pipeline.inputs import Chain, Inputs
from mm_assets.store.formats.tables import REJECTS, read_table

REASONS = ("excluded", "where", "eval_overlap", "duplicate")
"""The first that applies to a sample is its reason."""
_EXCLUDED, _WHERE, _OVERLAP, _DUPLICATE = range(1, len(REASONS) + 1)


@dataclass(frozen=True)
class Selection:
    placed: Placed
    reasons: np.ndarray
    """For each sample 0 if it is listed, or else its reason's number."""
    left_out: pa.Table
    """Those that are not, and the rows that have been purged."""
    duplicates: int
    """Samples that repeat an earlier one, whether or not they are left out."""

    @property
    def kept(self) -> np.ndarray:
        return self.reasons == 0


def spans(chains: Sequence[Chain]) -> list[slice]:
    """Where each partition's samples lie among all."""
    sizes = (chain.receipts["tokenized_rows"].summary["accepted"] for chain in chains)
    edges = list(accumulate(sizes, initial=0))
    return list(map(slice, edges, edges[1:]))


def with_left_out(inputs: Inputs, chains: Sequence[Chain]) -> list[Chain]:
    """The same chains. Those far enough along now know which of their samples need no features."""
    settings = inputs.settings
    filters = any(settings.of(name).where for name in settings.dataset_names)
    needed = {"tokenized_rows", *(["eval_overlap"] if settings.eval_sets else [])}
    ready = [chain for chain in chains if needed <= chain.receipts.keys()]
    if not (ready and (filters or settings.eval_sets or inputs.exclusions.active)):
        return list(chains)
    # A duplicate's features are made anyway, and which copy stays can depend on any partition.
    spare = np.isin(select(inputs, ready).reasons, (_EXCLUDED, _WHERE, _OVERLAP))
    found = {c.key: np.flatnonzero(spare[s]) for c, s in zip(ready, spans(ready), strict=True)}
    return [replace(c, left_out=tuple(map(int, found.get(c.key, ())))) for c in chains]


def select(inputs: Inputs, chains: Sequence[Chain]) -> Selection:
    stages = ("validated_rows", "eval_overlap", "tokenized_rows")
    key = digest_json([[r.work.key for s in stages if (r := c.receipts.get(s))] for c in chains])
    if key not in inputs.chosen:
        inputs.chosen.clear()
        inputs.chosen[key] = _select(inputs, chains)
    return inputs.chosen[key]


def _select(inputs: Inputs, chains: Sequence[Chain]) -> Selection:
    store, parts = inputs.store, list(zip(chains, spans(chains), strict=True))
    reasons = np.zeros(parts[-1][1].stop, np.uint8)
    details: dict[int, str] = {}

    def mark(reason: int, chain: Chain, span: slice, rows: dict[int, str]) -> None:
        numbers = read_table(store, chain.file("samples"), ["row"])[0].to_numpy() if rows else ()
        for index in (
            np.flatnonzero(np.isin(numbers, list(rows)) & (reasons[span] == 0)) if rows else ()
        ):
            reasons[span.start + index], details[span.start + index] = reason, rows[numbers[index]]

    filtered = defaultdict(list)
    for chain, span in parts:
        mark(_EXCLUDED, chain, span, _excluded(inputs, chain))
        filtered[inputs.settings.of(chain.shard.dataset).where].append((chain, span))
    for condition, some in filtered.items():
        if condition:
            places = np.r_[tuple(span for _, span in some)]
            failed = ~where.holds(store, [chain for chain, _ in some], condition)
            reasons[places[failed & (reasons[places] == 0)]] = _WHERE
    for chain, span in parts:
        mark(_OVERLAP, chain, span, dict(_overlaps(inputs, chain)))
    placed = place_samples(inputs, chains, reasons == 0)
    held_out = pc.not_equal(placed.splits, "train").fill_null(False).to_numpy(False)
    reasons[(reasons == _OVERLAP) & held_out] = 0

    tables = (read_table(store, chain.file("samples"), ["content_id"]) for chain in chains)
    listed = np.flatnonzero(reasons == 0)
    weights = [inputs.credits[chain.shard.dataset].weight for chain in chains]
    if len(set(weights)) > 1:
        # The copy that stays is the one that an epoch shows most.
        weight = np.repeat(weights, [span.stop - span.start for _, span in parts])
        listed = listed[np.argsort(-weight[listed], kind="stable")]
    contents = pa.concat_tables(tables)[0]
    # Ranks, since a hash table would hold another copy of every id.
    rank = pc.rank(contents, tiebreaker="min").to_numpy()[listed]
    repeats = np.delete(listed, np.unique(rank, return_index=True)[1])
    if inputs.settings.drop_duplicates:
        reasons[repeats] = _DUPLICATE
        own = (f"content {one[:16]}" for one in contents.take(repeats).to_pylist())
        details.update(zip(repeats.tolist(), own, strict=True))
    left_out = [REJECTS.empty_table()]
    for chain, span in parts:
        left_out += _left_out(inputs, chain, reasons[span], span.start, details)
    order = [("shard", "ascending"), ("row", "ascending")]
    return Selection(placed, reasons, pa.concat_tables(left_out).sort_by(order), len(repeats))


def _excluded(inputs: Inputs, chain: Chain) -> dict[int, str]:
    exclusions, rows = inputs.exclusions, chain.file("rows")
    if not exclusions.active:
        return {}
    found = inputs.store.files.memo.remember(
        ["excluded", rows.sha256, exclusions.digest],
        lambda: list(excluded_rows(inputs.store, rows, exclusions.by_digest()).items()),
    )
    return {row: str(exclusions.active[digest]) for row, digest in found}


def _overlaps(inputs: Inputs, chain: Chain) -> Iterator[tuple[int, str]]:
    receipt = chain.receipts.get("eval_overlap")
    if receipt and receipt.summary["overlaps"]:
        for one in read_table(inputs.store, receipt.outputs["overlaps"]).to_pylist():
            place = (
                f"evaluation set {one['eval_set'] + 1}, {one['eval_shard']}, row {one['eval_row']}"
            )
            yield one["row"], f"{one['image'] or 'its question'} is in {place}"


def _left_out(
    inputs: Inputs, chain: Chain, reasons: np.ndarray, start: int, details: dict[int, str]
) -> Iterator[pa.Table]:
    if file := dict(chain.files()).get("purged"):
        purged = read_table(inputs.store, file).to_pylist()
        rows = [row | {"detail": str(inputs.exclusions.active[row["detail"]])} for row in purged]
        yield pa.Table.from_pylist(rows, REJECTS)
    if len(out := np.flatnonzero(reasons)):
        samples = read_table(inputs.store, chain.file("samples"), ["sample_id", "row"]).take(out)
        condition = inputs.settings.of(chain.shard.dataset).where
        columns = [
            samples["sample_id"],
            pa.repeat(chain.shard.path, len(out)),
            samples["row"],
            pa.array(REASONS).take(reasons[out] - 1),
            [
                details[start + n] if reasons[n] != _WHERE else f"fails {condition}"
                for n in out.tolist()
            ],
        ]
        yield pa.table(columns, schema=REJECTS)
