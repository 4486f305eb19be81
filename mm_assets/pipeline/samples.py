"""Turns one conversation into a sample, from its text and its pictures' sizes alone."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from mm_assets.conversation import IGNORED, Picture
from mm_assets.encoders.interface import Sizing
from mm_assets.errors import RowRejected
from mm_assets.io.digests import digest_json
from mm_assets.pipeline.inputs import Inputs
from mm_assets.sources.validation import ValidRow
from mm_assets.store.formats.tokens import content_key

if TYPE_CHECKING:
    from mm_assets.chat.labels import Rendered


@dataclass(frozen=True)
class Sample:
    row: ValidRow
    cap: int | None
    sizings: list[Sizing]
    rendered: "Rendered"
    rejected: "Rendered | None"
    """The other side of a preference pair, which shows the same pictures."""
    decode: str

    @cached_property
    def image_keys(self) -> list[str]:
        """With the encoder contract, a key decides an image's features."""
        return [digest_json([p.sha256, self.decode, s.steps, s.grid]) for p, s in self._pictures]

    @property
    def content_key(self) -> str:
        sides = filter(None, (self.rendered, self.rejected))
        return content_key([(one.input_ids, one.labels) for one in sides], self.image_keys)

    def tensors(self) -> dict[str, Any]:
        """As `TokensWriter.add` takes them."""
        rendered, other = self.rendered, self.rejected
        generated = np.zeros(len(rendered.input_ids), np.bool_)
        for role, spans in zip(
            self.row.conversation.image_roles, rendered.image_spans, strict=True
        ):
            for start, stop in spans:
                generated[start:stop] = role == "generated_state"
        return {
            "input_ids": rendered.input_ids,
            "labels": rendered.labels,
            "generated_mask": generated,
            "grids": [sizing.grid for sizing in self.sizings],
            "image_keys": self.image_keys,
            "rejected": (other.input_ids, other.labels) if other else ((), ()),
        }

    def record(self, geometry: Mapping[str, Any]) -> dict[str, Any]:
        """The part of an item that is not a tensor."""
        images = [
            {"key": picture.key, "sha256": picture.sha256, "sizes": one.sizes, "steps": one.steps}
            | ({"inputs": one.inputs} if one.inputs else {})
            for picture, one in self._pictures
        ]
        return {
            **{name: self.row.ids[name] for name in ("sample_id", "row", "group_id", "content_id")},
            **self.row.conversation.as_json(),
            "target_render": self.rendered.target_render,
            "reply_spans": self.rendered.reply_spans,
            "image_spans": self.rendered.image_spans,
            "image_roles": self.row.conversation.image_roles,
            "preprocessing": {
                **geometry,
                "decode": self.decode,
                "selected_cap": self.cap,
                "images": images,
            },
        }

    def table_row(self) -> dict[str, Any]:
        conversation = self.row.conversation
        return {
            **self.row.ids,
            "content_key": self.content_key,
            "sequence_length": len(self.rendered.input_ids),
            "supervised_tokens": int((self.rendered.labels != IGNORED).sum()),
            "generated_images": conversation.image_roles.count("generated_state"),
            "visual_positions": sum(sizing.positions for sizing in self.sizings),
            "selected_cap": self.cap,
            "trace_problem_image_columns": conversation.misplaced_images,
            "image_columns": [picture.key for picture in conversation.images],
            "image_keys": self.image_keys,
            "metadata": json.dumps(conversation.metadata, ensure_ascii=False),
        }

    def image_rows(self) -> dict[str, dict[str, Any]]:
        return {
            key: {
                "key": key,
                "sha256": picture.sha256,
                "steps": [tuple(step) for step in sizing.steps],
                "grid": sizing.grid,
                "positions": sizing.positions,
            }
            for key, (picture, sizing) in zip(self.image_keys, self._pictures, strict=True)
        }

    @property
    def _pictures(self) -> list[tuple[Picture, Sizing]]:
        return list(zip(self.row.conversation.images, self.sizings, strict=True))


class SampleMaker:
    def __init__(self, inputs: Inputs) -> None:
        self._family = inputs.model.family
        self._template = self._family.template()
        self.geometry = self._family.geometry

    def make(self, row: ValidRow) -> Sample:
        """Uses the first cap that fits. Raises `RowRejected`; nothing is ever truncated."""
        conversation, settings = row.conversation, self._family.settings
        speakers = [message.role for message in conversation.messages for _ in message.images]
        limit = settings.max_sequence_length
        for cap in self.geometry.caps if conversation.images else (None,):
            sizings = self._family.sizings(conversation, cap)
            length = sum(sizing.positions for sizing in sizings)
            if length > limit:
                continue
            scaffolds = list(map(self._family.scaffold, sizings, speakers))
            rendered, other = self._template.render(conversation, scaffolds), None
            if conversation.rejected:
                other = self._template.render(conversation, scaffolds, rejected=True)
            length = max(len(side.input_ids) for side in (rendered, other) if side)
            if length <= limit:
                return Sample(row, cap, sizings, rendered, other, settings.decode)
        raise RowRejected(
            "context_overflow", f"needs at least {length} tokens; max_sequence_length is {limit}"
        )
