"""A few rejected or left-out rows for each reason, with their text."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.errors import MMAssetsError
from mm_assets.pipeline.inputs import PartitionState
from mm_assets.report.subject import Subject
from mm_assets.sources.layouts.base import as_json
from mm_assets.sources.validation import Reject
from mm_assets.store.formats.tables import read_table, stream_rows


@dataclass(frozen=True)
class Example:
    reject: Reject
    texts: Mapping[str, str | None] | str
    """The fields that its layout reads, where None is a missing one. Or why they are not shown."""


def reject_examples(
    subject: Subject, table: pa.Table, per_reason: int, *, in_store: bool
) -> dict[str, list[Example]]:
    """The first rows of each reason. Nothing of an excluded row is shown."""
    examples = defaultdict(list)
    # Overlaps are shown beside what they overlap.
    for reason in set(pc.unique(table["reason"]).to_pylist()) - {"eval_overlap"}:
        for place in pc.indices_nonzero(pc.equal(table["reason"], reason))[:per_reason].to_pylist():
            reject = Reject(**table.slice(place, 1).to_pylist()[0])
            examples[reason].append(Example(reject, _texts(subject, reject, in_store)))
    return examples


def _texts(subject: Subject, reject: Reject, in_store: bool) -> dict[str, str | None] | str:
    partition = subject.partition_of(reject.shard, reject.row)
    if reject.reason == "excluded" or reject.row in _hidden(subject, partition):
        return "Its text is not shown, since it is excluded or could be."
    if in_store and subject.inputs.exclusions.active:
        # An audit of the store's pages cannot tell whose a text is.
        return 'It could be of excluded content. "mm-assets report" shows it.'
    try:
        rows = subject.inputs.source.text_rows(partition.facts, [reject.row])
        row = next(rows, None)
    except MMAssetsError:
        return "Its text is not shown: the shard is out of reach, or has changed."
    if row is None or row.record.fault or reject.reason == "broken_line":
        return "The row cannot be parsed, so it has no text."
    return {name: _spelled(value) for name, value in row.layout.shown(row.record).items()}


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


def _spelled(value: Any) -> str | None:
    if value is None:
        return None
    return str(value) if isinstance(value, str) else json.dumps(as_json(value), ensure_ascii=False)
