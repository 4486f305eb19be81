"""Samples of text alone, made straight from their stored rows where a shape's rendering serves.

What a `Sample` gives for such a row is the same. An audit makes that, and so checks this way too.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json

from mm_assets.conversation import Request
from mm_assets.pipeline.samples import SampleMaker, columns_of, record_of, tensors_of
from mm_assets.store.formats.tokens import content_key


class Written(NamedTuple):
    """What the store holds of a sample."""

    columns: Mapping[str, Any]
    tensors: Mapping[str, Any]
    record: Mapping[str, Any]
    requests: Sequence[Request]
    warnings: Sequence[str] = ()


class TextSamples:
    def __init__(self, maker: SampleMaker) -> None:
        self._template, self._limit = maker.template, maker.settings.max_sequence_length or 0
        self._geometry, self._decode = maker.geometry.describe(), maker.settings.decode

    def make(self, row: dict[str, Any]) -> Written | None:
        """None for a row that needs a `SampleMaker`. Raises `RowRejected`."""
        if row["media"]:
            return None
        rendered = self._template.by_shape(said := from_json(row["conversation"]))
        if not rendered or len(ids := rendered.input_ids) > self._limit:
            return None
        key = content_key([(ids, rendered.labels)], ())
        columns = columns_of(row, said["metadata"], rendered, key)
        record = record_of(row, said, rendered, self._geometry, self._decode)
        return Written(columns, tensors_of(rendered), record, (), rendered.warnings)
