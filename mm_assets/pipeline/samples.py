"""Turns one conversation into a sample, from its text and its media's sizes alone."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from mm_assets.conversation import Conversation, ImageRole, Media, Request
from mm_assets.encoders.interface import Clip, Sizing
from mm_assets.errors import RowRejected
from mm_assets.pipeline.inputs import Inputs
from mm_assets.sources.layouts.zebra import trace_problem_image_columns
from mm_assets.sources.validation import ValidRow
from mm_assets.store.formats.tokens import content_key, target_outline
from mm_assets.threads import lazy

if TYPE_CHECKING:
    from mm_assets.chat.labels import Rendered
    from mm_assets.chat.template import ChatTemplate

_spell_metadata = json.JSONEncoder(ensure_ascii=False).encode
_WITHOUT_MEDIA = {
    **dict.fromkeys(("generated_images", "videos", "video_seconds", "visual_positions"), 0),
    **dict.fromkeys(("trace_problem_image_columns", "media_names", "feature_keys"), ()),
}
_FRAME_CAPS = (1024, 768, 512, 384, 256, 192, 128, 96, 64, 48, 32, 24, 16, 12, 8, 6, 4, 2, 1)
"""Far apart, so that questions of different lengths about one clip mostly share its features."""


@dataclass(frozen=True)
class Sample:
    row: ValidRow
    cap: int | None
    sizings: list[Sizing]
    rendered: "Rendered"
    rejected: "Rendered | None"
    """The other side of a preference pair, which shows the same pictures."""
    decode: str

    @lazy
    def requests(self) -> list[Request]:
        return [one.request(m, self.decode) for m, one in self._media] if self.sizings else []

    @property
    def feature_keys(self) -> list[str]:
        return [request.key for request in self.requests] if self.sizings else []

    @property
    def content_key(self) -> str:
        sides = (self.rendered, self.rejected)
        return content_key([(s.input_ids, s.labels) for s in sides if s], self.feature_keys)

    @property
    def warnings(self) -> list[str]:
        own = ["frames_differ"] if self.sizings and any(one.unusual for one in self.sizings) else []
        return [*own, *self.rendered.warnings, *(self.rejected.warnings if self.rejected else ())]

    def tensors(self) -> dict[str, Any]:
        """As `TokensWriter.add` takes them."""
        tensors = tensors_of(self.rendered)
        for role, spans in zip(self._roles, self.rendered.image_spans, strict=True):
            for start, stop in spans:
                tensors["generated_mask"][start:stop] = role == "generated_state"
        if other := self.rejected:
            tensors["rejected"] = other.input_ids, other.labels
        return tensors | {"grids": [sizing.grid for sizing in self.sizings]}

    def record(self, geometry: Mapping[str, Any]) -> dict[str, Any]:
        """The part of an item that is not a tensor."""
        images = [
            {"key": picture.key, "sha256": picture.sha256, "sizes": one.sizes, "steps": one.steps}
            | ({"inputs": one.inputs} if one.inputs else {})
            | (_of_clip(one.request(picture, self.decode), one.pad_id) if one.clip else {})
            for picture, one in self._media
        ]
        said = self.row.conversation.as_json()
        record = record_of(self.row.ids, said, self.rendered, geometry, self.decode)
        record["preprocessing"] |= {"selected_cap": self.cap, "images": images}
        return record | {"image_roles": self._roles}

    def table_row(self) -> dict[str, Any]:
        metadata = self.row.conversation.metadata
        columns = columns_of(self.row.ids, metadata, self.rendered, self.content_key)
        return columns | {"selected_cap": self.cap} | (self._of_media() if self.sizings else {})

    def _of_media(self) -> dict[str, Any]:
        conversation = self.row.conversation
        names, roles = [media.key for media in conversation.media], self._roles
        return {
            "generated_images": roles.count("generated_state"),
            "videos": len(clips := [one for one in conversation.media if one.kind == "video"]),
            "video_seconds": sum(one.seconds for one in clips),
            "visual_positions": sum(sizing.positions for sizing in self.sizings),
            "trace_problem_image_columns": trace_problem_image_columns(names, roles),
            "media_names": names,
            "feature_keys": self.feature_keys,
        }

    @property
    def _roles(self) -> list[ImageRole]:
        return self.row.conversation.image_roles if self.sizings else []

    @property
    def _media(self) -> list[tuple[Media, Sizing]]:
        return list(zip(self.row.conversation.media, self.sizings, strict=True))


def tensors_of(rendered: "Rendered") -> dict[str, Any]:
    """This and the next two give what a sample of text has. `Sample` adds its media."""
    return {
        "input_ids": rendered.input_ids,
        "labels": rendered.labels,
        "generated_mask": np.zeros(len(rendered.input_ids), np.bool_),
        "grids": (),
        "rejected": ((), ()),
    }


def record_of(
    ids: Mapping[str, Any],
    said: Mapping[str, Any],
    rendered: "Rendered",
    geometry: Mapping[str, Any],
    decode: str,
) -> dict[str, Any]:
    """`said` is `Conversation.as_json`."""
    return {
        "sample_id": ids["sample_id"],
        "row": ids["row"],
        "group_id": ids["group_id"],
        "content_id": ids["content_id"],
        **said,
        "target": target_outline(rendered.target_render, said["messages"]),
        "reply_spans": rendered.reply_spans,
        "image_spans": rendered.image_spans,
        "image_roles": [],
        "preprocessing": {**geometry, "decode": decode, "selected_cap": None, "images": []},
    }


def columns_of(
    ids: Mapping[str, Any], metadata: Mapping[str, Any], rendered: "Rendered", key: str
) -> dict[str, Any]:
    return {
        **ids,
        **_WITHOUT_MEDIA,
        "content_key": key,
        "sequence_length": len(rendered.input_ids),
        "supervised_tokens": rendered.supervised_tokens,
        "metadata": _spell_metadata(metadata) if metadata else "{}",
    }


def _of_clip(request: Request, pad: int | None) -> dict[str, Any]:
    clip = Clip.of(request)
    times = {"frames": clip.frames, "seconds": [frame / clip.fps for frame in clip.frames]}
    return {"kind": request.kind, "pad": pad, **times, "parameters": request.parameters}


class SampleMaker:
    """Gives a row the most frames, and then the first cap, that fit. Nothing is ever truncated."""

    def __init__(self, inputs: Inputs) -> None:
        self._family = inputs.model.family
        self.template, self.settings = self._family.template(), self._family.settings
        self.geometry = self._family.geometry

    def make(self, row: ValidRow) -> Sample:
        """Raises `RowRejected`."""
        settings = self.settings
        limit = settings.max_sequence_length
        assert limit, "a family works it out"
        if any(m.clips for m in row.conversation.messages) and "recipe" in self._family.video():
            row = replace(row, conversation=self._clip_template.in_written_order(row.conversation))
        conversation = row.conversation
        for cap, sizings in self._sizings(conversation) if conversation.media else [(None, [])]:
            if (length := sum(sizing.positions for sizing in sizings)) > limit:
                continue
            chosen = self._render(conversation, sizings, rejected=False)
            other = self._render(conversation, sizings, True) if conversation.rejected else None
            if (length := max(len(side.input_ids) for side in (chosen, other) if side)) <= limit:
                return Sample(row, cap, sizings, chosen, other, settings.decode)
        needs = f"needs at least {length} tokens; max_sequence_length is {limit}"
        raise RowRejected("context_overflow", needs)

    def _sizings(self, conversation: Conversation) -> Iterator[tuple[int | None, list[Sizing]]]:
        """From the largest down."""
        for cap in self.geometry.caps:
            yield cap, (sizings := self._family.sizings(conversation, cap))
        frames = max((len(one.clip.frames) for one in sizings if one.clip), default=0)
        for most, cap in product([n for n in _FRAME_CAPS if n < frames], self.geometry.caps):
            yield cap, self._family.sizings(conversation, cap, most)

    @cached_property
    def _clip_template(self) -> "ChatTemplate":
        return self._family.template(clips=True)

    def _render(
        self, conversation: Conversation, sizings: list[Sizing], rejected: bool
    ) -> "Rendered":
        speakers = [message.role for message in conversation.messages for _ in message.media]
        media_tokens = list(map(self._family.media_tokens, sizings, speakers))
        template = self._clip_template if any(one.clip for one in sizings) else self.template
        return template.render(conversation, media_tokens, rejected=rejected)
