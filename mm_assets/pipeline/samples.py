"""Turns one accepted row into a sample, from its text and its images' sizes alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mm_assets.encoders.interface import IGNORED, Rendered, Sizing
from mm_assets.errors import RowRejected
from mm_assets.io.digests import digest_bytes, digest_json
from mm_assets.pipeline.inputs import Inputs
from mm_assets.sources.records import ImageFacts, Picture, Text, Trajectory, ValidRow
from mm_assets.sources.layouts.zebra import trajectory


@dataclass(frozen=True)
class Sample:
    row: ValidRow
    trajectory: Trajectory
    cap: int | None
    sizings: list[Sizing]
    rendered: Rendered
    decode: str

    @cached_property
    def image_keys(self) -> list[str]:
        """With the encoder contract, a key decides an image's codes. Cap and role play no part."""
        return [
            digest_json([image.sha256, self.decode, sizing.steps, sizing.grid])
            for image, sizing in zip(self.row.images, self.sizings, strict=True)
        ]

    @property
    def supervised_tokens(self) -> int:
        return int((self.rendered.labels != IGNORED).sum())

    @property
    def content_key(self) -> str:
        tokens = self.rendered.input_ids.tobytes() + self.rendered.labels.tobytes()
        return digest_json([digest_bytes(tokens), self.image_keys])

    def record(self, geometry: Mapping[str, Any]) -> dict[str, Any]:
        """The part of an item that is not a tensor."""
        images = [
            {"key": image.key, "sha256": image.sha256, "sizes": sizing.sizes, "steps": sizing.steps}
            for image, sizing in zip(self.row.images, self.sizings, strict=True)
        ]
        return {
            "sample_id": self.row.sample_id,
            "row": self.row.row,
            "group_id": self.row.group_id,
            "source_anomalies": {
                "trace_problem_image_columns": self.row.trace_problem_image_columns
            },
            "trajectory": {
                "user": [self._event(event) for event in self.trajectory.user],
                "assistant": [self._event(event) for event in self.trajectory.assistant],
            },
            "target_render": self.rendered.target_render,
            "prefix_length": self.rendered.prefix_length,
            "image_roles": [image.role for image in self.row.images],
            "preprocessing": {
                **geometry,
                "decode": self.decode,
                "selected_cap": self.cap,
                "images": images,
            },
        }

    def _event(self, event: Text | Picture) -> dict[str, Any]:
        if isinstance(event, Text):
            return {"type": "text", "text": event.text}
        image = self.row.images[event.index]
        return {"type": "image", "index": event.index, "key": image.key, "role": image.role}


def valid_row(stored: Mapping[str, Any]) -> ValidRow:
    return ValidRow(**{**stored, "images": tuple(ImageFacts(**i) for i in stored["images"])})


class SampleMaker:
    def __init__(self, inputs: Inputs) -> None:
        self._settings = inputs.settings
        self.geometry = inputs.model.family.geometry
        self._renderer = inputs.model.family.renderer()

    def make(self, row: ValidRow) -> Sample:
        """Uses the first cap that fits. Raises `RowRejected`; nothing is ever truncated."""
        settings, limit = self._settings, self._settings.max_sequence_length
        turns = trajectory(
            row.question,
            row.trace,
            row.answer,
            answer_format=settings.answer_format,
            strip_thought_prefixes=settings.strip_thought_prefixes,
        )
        for cap in self.geometry.caps:
            sizings = [self._layout(image, cap) for image in row.images]
            length = sum(sizing.positions for sizing in sizings)
            if length > limit:
                continue
            rendered = self._renderer.render(turns, sizings)
            length = len(rendered.input_ids)
            if length <= limit:
                return Sample(row, turns, cap, sizings, rendered, settings.decode)
        raise RowRejected(
            "context_overflow", f"needs at least {length} tokens; max_sequence_length is {limit}"
        )

    def _layout(self, image: ImageFacts, cap: int | None) -> Sizing:
        try:
            return self.geometry.sizing(image.width, image.height, image.role, cap)
        except RowRejected as rejected:
            raise RowRejected(rejected.reason, f"{image.key}: {rejected.detail}") from None
