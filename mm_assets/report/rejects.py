"""A few rejected rows for each reason, with their text."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.errors import MMAssetsError
from mm_assets.pipeline.steps.split_manifest import merged_rejects
from mm_assets.report.gallery import Scope
from mm_assets.report.subject import Subject
from mm_assets.report.wording import clipped
from mm_assets.sources.columns import TEXT_COLUMNS
from mm_assets.sources.records import Reject
from mm_assets.sources.rows import Row, Unusable

_CHARACTERS = 900
_FIRST_ROWS = 1000


@dataclass(frozen=True)
class Example:
    reject: Reject
    texts: Mapping[str, str | None]
    """Question, trace and answer. None is a missing one."""
    absence: str | None
    """Why there are no `texts`."""


def reject_examples(subject: Subject, scope: Scope) -> dict[str, list[Example]]:
    """By reason."""
    table = merged_rejects(subject.store, subject.chains)
    by_shard = defaultdict(list)
    for reason in pc.unique(table["reason"]).to_pylist():
        for reject in _choose(table.filter(pc.equal(table["reason"], reason)), scope):
            by_shard[reject.shard].append(reject)
    examples = defaultdict(list)
    for chain in subject.chains:
        rejects = by_shard[chain.shard.path]
        wanted = [r.row for r in rejects if not scope.first_rows or r.row < _FIRST_ROWS]
        rows, absence = {}, 'Its text is far into the shard. "mm-assets report" reads it.'
        try:
            if wanted:
                rows = {r.number: r for r in subject.inputs.source.text_rows(chain.facts, wanted)}
        except MMAssetsError:
            absence = "Its text is not shown: the shard is out of reach, or has changed."
        for reject in rejects:
            row = rows.get(reject.row)
            example = _example(reject, row) if row else Example(reject, {}, absence)
            examples[reject.reason].append(example)
    return examples


def _choose(alike: pa.Table, scope: Scope) -> Sequence[Reject]:
    order = pc.sort_indices(alike["row" if scope.first_rows else "sample_id"])
    return [Reject(**row) for row in alike.take(order[: scope.rejects_per_reason]).to_pylist()]


def _example(reject: Reject, row: Row) -> Example:
    if row.fault:
        return Example(reject, {}, "The row cannot be parsed, so it has no text.")
    cells = {key: row.texts.get(key) for key in TEXT_COLUMNS}
    texts = {key: f"[{c.detail}]" if isinstance(c, Unusable) else c for key, c in cells.items()}
    return Example(reject, {k: t and clipped(t, _CHARACTERS) for k, t in texts.items()}, None)
