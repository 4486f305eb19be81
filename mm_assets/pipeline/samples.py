"""Turns one conversation into a sample, from its text and its media's sizes alone."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mm_assets.bursts import bursts
from mm_assets.conversation import IGNORED, Media, Request
from mm_assets.encoders.interface import Sizing
from mm_assets.errors import RowRejected, working_on
from mm_assets.pipeline.inputs import Inputs
from mm_assets.sources.layouts.zebra import trace_problem_image_columns
from mm_assets.sources.validation import ValidRow
from mm_assets.store.formats.tokens import content_key, target_outline

if TYPE_CHECKING:
    from mm_assets.chat.labels import Labeller, Rendered
    from mm_assets.chat.vocabulary import Encoded, TextRun, Vocabulary

_spell_metadata = json.JSONEncoder(ensure_ascii=False).encode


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
    def requests(self) -> list[Request]:
        return [
            Request(
                m.kind, m.sha256, {"decode": self.decode, "steps": s.steps}, s.grid, s.positions
            )
            for m, s in self._media
        ]

    @cached_property
    def feature_keys(self) -> list[str]:
        return [request.key for request in self.requests]

    @property
    def content_key(self) -> str:
        sides = filter(None, (self.rendered, self.rejected))
        return content_key([(one.input_ids, one.labels) for one in sides], self.feature_keys)

    @property
    def warnings(self) -> list[str]:
        return [*self.rendered.warnings, *(self.rejected.warnings if self.rejected else ())]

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
            "rejected": (other.input_ids, other.labels) if other else ((), ()),
        }

    def record(self, geometry: Mapping[str, Any]) -> dict[str, Any]:
        """The part of an item that is not a tensor."""
        images = [
            {"key": picture.key, "sha256": picture.sha256, "sizes": one.sizes, "steps": one.steps}
            | ({"inputs": one.inputs} if one.inputs else {})
            for picture, one in self._media
        ]
        conversation = self.row.conversation.as_json()
        return {
            **{name: self.row.ids[name] for name in ("sample_id", "row", "group_id", "content_id")},
            **conversation,
            "target": target_outline(self.rendered.target_render, conversation["messages"]),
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
        names, roles = [media.key for media in conversation.media], conversation.image_roles
        return {
            **self.row.ids,
            "content_key": self.content_key,
            "sequence_length": len(self.rendered.input_ids),
            "supervised_tokens": int(np.count_nonzero(self.rendered.labels != IGNORED)),
            "generated_images": roles.count("generated_state"),
            "visual_positions": sum(sizing.positions for sizing in self.sizings),
            "selected_cap": self.cap,
            "trace_problem_image_columns": trace_problem_image_columns(names, roles),
            "media_names": names,
            "feature_keys": self.feature_keys,
            "metadata": _spell_metadata(conversation.metadata),
        }

    @property
    def _media(self) -> list[tuple[Media, Sizing]]:
        return list(zip(self.row.conversation.media, self.sizings, strict=True))


class _Draft(NamedTuple):
    """A row under the first of `caps`, of which only the texts' tokens are unknown."""

    caps: Sequence[int | None]
    sizings: list[Sizing]
    sides: "list[Labeller]"


class _Tokens(dict["TextRun", "Encoded"]):
    """Tokenises a run that it lacks, and keeps it for the next cap that is tried."""

    def __init__(self, vocabulary: "Vocabulary") -> None:
        self._vocabulary = vocabulary

    def __missing__(self, run: "TextRun") -> "Encoded":
        return self.setdefault(run, self._vocabulary.encode([run])[run])


class SampleMaker:
    """Gives a row the first cap that fits. Nothing is ever truncated."""

    def __init__(self, inputs: Inputs) -> None:
        self._family = inputs.model.family
        self._template, self._vocabulary = self._family.template(), self._family.vocabulary()
        self.geometry = self._family.geometry

    def make(self, row: ValidRow) -> Sample:
        """Raises `RowRejected`."""
        draft = self._draft(row)
        return self._finish(row, draft, self._encode([draft]))

    def make_all(
        self, rows: Iterable[ValidRow], shard: str
    ) -> Iterator[tuple[ValidRow, Sample | RowRejected]]:
        """The same, with the texts of many rows tokenised at once."""

        def attempt(step: Any, row: ValidRow, *more: Any) -> tuple[ValidRow, Any]:
            try:
                with working_on(f"{shard}, row {row.row}"):
                    return row, step(row, *more)
            except RowRejected as why:
                return row, why

        for burst in bursts(attempt(self._draft, row) for row in rows):
            encoded = self._encode(one for _, one in burst if isinstance(one, _Draft))
            yield from [
                attempt(self._finish, row, one, encoded) if isinstance(one, _Draft) else (row, one)
                for row, one in burst
            ]

    def _draft(self, row: ValidRow, caps: Sequence[int | None] = ()) -> _Draft:
        conversation, family = row.conversation, self._family
        caps = caps or (self.geometry.caps if conversation.media else (None,))
        sizings = family.sizings(conversation, caps[0])
        if not self._fits(sum(sizing.positions for sizing in sizings), caps):
            return self._draft(row, caps[1:])
        speakers = [message.role for message in conversation.messages for _ in message.media]
        scaffolds = list(map(family.scaffold, sizings, speakers))
        sides = [self._template.draft(conversation, scaffolds)]
        if conversation.rejected:
            sides.append(self._template.draft(conversation, scaffolds, rejected=True))
        return _Draft(caps, sizings, sides)

    def _encode(self, drafts: Iterable[_Draft]) -> _Tokens:
        runs = [run for draft in drafts for side in draft.sides for run in side.runs]
        encoded = _Tokens(self._vocabulary)
        # After a failure they go one by one, so that it comes again under its row's name.
        with suppress(Exception):
            encoded.update(self._vocabulary.encode(runs))
        return encoded

    def _finish(self, row: ValidRow, draft: _Draft, encoded: _Tokens) -> Sample:
        sides = [side.finish(encoded) for side in draft.sides]
        if not self._fits(max(len(side.input_ids) for side in sides), draft.caps):
            return self._finish(row, self._draft(row, draft.caps[1:]), encoded)
        other, decode = sides[1] if sides[1:] else None, self._family.settings.decode
        return Sample(row, draft.caps[0], draft.sizings, sides[0], other, decode)

    def _fits(self, length: int, caps: Sequence[int | None]) -> bool:
        """Raises `RowRejected` instead if it does not, and no other cap is left."""
        limit = self._family.settings.max_sequence_length
        assert limit, "a family works it out"
        if length > limit and len(caps) == 1:
            needs = f"needs at least {length} tokens; max_sequence_length is {limit}"
            raise RowRejected("context_overflow", needs)
        return length <= limit
