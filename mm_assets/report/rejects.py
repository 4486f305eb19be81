"""A few rejected rows for each reason, with their text."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.errors import MMAssetsError
from mm_assets.pipeline.inputs import PartitionState
from mm_assets.report.gallery import Scope
from mm_assets.report.subject import Subject
from mm_assets.report.wording import clipped
from mm_assets.sources.layouts.base import as_json
from mm_assets.sources.rows import Row
from mm_assets.sources.validation import Reject
from mm_assets.store.formats.tables import read_table, stream_rows

_CHARACTERS = 900
_FIRST_ROWS = 1000
_HIDDEN = "Its text is not shown, since it is excluded or could be."


@dataclass(frozen=True)
class Example:
    reject: Reject
    texts: Mapping[str, str | None]
    """The fields that its layout reads. None is a missing one."""
    absence: str | None
    """Why there are no `texts`."""


def reject_examples(subject: Subject, table: pa.Table, scope: Scope) -> dict[str, list[Example]]:
    """By reason, of rejected or left-out rows. Nothing of an excluded row is shown."""
    by_shard = defaultdict(list)
    for reason in pc.unique(table["reason"]).to_pylist():
        # Those are shown beside what they overlap.
        for reject in _choose(table, reason, scope) if reason != "eval_overlap" else ():
            by_shard[reject.shard].append(reject)
    examples = defaultdict(list)
    for partition in subject.partitions:
        first = partition.facts.first_row
        rejects = [
            r for r in by_shard[partition.shard.path] if 0 <= r.row - first < partition.facts.rows
        ]
        near = (r for r in rejects if not scope.first_rows or r.row - first < _FIRST_ROWS)
        hidden = _hidden(subject, partition) if rejects else set()
        wanted = [r.row for r in near if r.reason != "excluded" and r.row not in hidden]
        rows, absence = {}, 'Its text is far into the shard. "mm-assets report" reads it.'
        if scope.first_rows and subject.inputs.exclusions.active:
            # This report stays in the store, where an audit cannot tell whose a text is.
            wanted, absence = [], 'It could be of excluded content. "mm-assets report" shows it.'
        try:
            if wanted:
                rows = {
                    r.number: r
                    for r in subject.inputs.source.of(partition.key).text_rows(
                        partition.facts, wanted
                    )
                }
        except MMAssetsError:
            absence = "Its text is not shown: the shard is out of reach, or has changed."
        for reject in rejects:
            row, hide = rows.get(reject.row), reject.reason == "excluded" or reject.row in hidden
            example = (
                _example(reject, row) if row else Example(reject, {}, _HIDDEN if hide else absence)
            )
            examples[reject.reason].append(example)
    return examples


def _hidden(subject: Subject, partition: PartitionState) -> set[int]:
    """The rows that are excluded, and the rejected ones that cannot be shown not to be."""
    if not (excluded := subject.inputs.exclusions.by_sign()):
        return set()
    files = dict(partition.files())
    hidden = set(read_table(subject.store, files["row_rejects"], ["row"])[0].to_pylist())
    for row in stream_rows(subject.store, files["reject_signs"]) if "reject_signs" in files else ():
        if not row["lost"] and excluded.keys().isdisjoint(row["signs"]):
            hidden.discard(row["row"])
    return hidden.union(subject.excluded(partition))


def _choose(table: pa.Table, reason: str, scope: Scope) -> Sequence[Reject]:
    chosen, order = table[:0], "row" if scope.first_rows else "sample_id"
    for batch in table.to_batches():
        alike = pa.Table.from_batches([batch]).filter(pc.equal(batch["reason"], reason))
        chosen = pa.concat_tables([chosen, alike]).sort_by(order)[: scope.rejects_per_reason]
    return [Reject(**row) for row in chosen.to_pylist()]


def _example(reject: Reject, row: Row) -> Example:
    if row.record.fault or reject.reason == "broken_line":
        return Example(reject, {}, "The row cannot be parsed, so it has no text.")
    values = row.layout.shown(row.record).items()
    return Example(reject, {name: _spelled(value) for name, value in values}, None)


def _spelled(value: Any) -> str | None:
    if value is None:
        return None
    text = str(value) if isinstance(value, str) else json.dumps(as_json(value), ensure_ascii=False)
    return clipped(text, _CHARACTERS)
