"""Samples of text alone, made straight from their stored rows where a shape's rendering serves.

What a `Sample` gives for such a row is the same. An audit makes that, and so checks this way too.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json

from mm_assets.conversation import Request
from mm_assets.pipeline.samples import WITHOUT_MEDIA, SampleMaker, spell_metadata
from mm_assets.store.formats.tokens import content_key, target_outline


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
        own: dict[str, Any] = {"decode": maker.settings.decode, "selected_cap": None, "images": []}
        self._preprocessing = maker.geometry.describe() | own

    def make(self, row: dict[str, Any]) -> Written | None:
        """None for a row that needs a `SampleMaker`. Raises `RowRejected`."""
        if row["media"]:
            return None
        rendered = self._template.by_shape(said := from_json(row["conversation"]))
        if not rendered or len(ids := rendered.input_ids) > self._limit:
            return None
        columns = {
            **row,
            **WITHOUT_MEDIA,
            "content_key": content_key([(ids, rendered.labels)], ()),
            "sequence_length": len(ids),
            "supervised_tokens": sum([stop - start for start, stop in rendered.reply_spans]),
            "metadata": spell_metadata(said["metadata"]) if said["metadata"] else "{}",
        }
        tensors = {
            "input_ids": ids,
            "labels": rendered.labels,
            "generated_mask": np.zeros(len(ids), np.bool_),
            "grids": (),
            "rejected": ((), ()),
        }
        record = {
            "sample_id": row["sample_id"],
            "row": row["row"],
            "group_id": row["group_id"],
            "content_id": row["content_id"],
            **said,
            "target": target_outline(rendered.target_render, said["messages"]),
            "reply_spans": rendered.reply_spans,
            "image_spans": [],
            "image_roles": [],
            "preprocessing": self._preprocessing,
        }
        return Written(columns, tensors, record, (), rendered.warnings)
