"""A model family: its chat side, its encoder, and the parts that all families share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any, ClassVar

from mm_assets.checkpoints.checkpoint import Checkpoint
from mm_assets.checkpoints.weights import WeightsDigest
from mm_assets.conversation import Conversation, Media, Request
from mm_assets.encoders.geometry import Geometry
from mm_assets.encoders.interface import Encoder, NumberInRow, Output, Sizing
from mm_assets.encoders.running.devices import working_precision
from mm_assets.errors import RowRejected, SettingsError
from mm_assets.io.digests import digest_bytes
from mm_assets.threads import once

if TYPE_CHECKING:
    import torch

    from mm_assets.chat.media import MediaTokens
    from mm_assets.chat.template import ChatTemplate
    from mm_assets.chat.vocabulary import Vocabulary
    from mm_assets.settings.fields import Settings

OPTIONAL_SETTINGS = (
    "tower",
    "profile",
    "max_long_edge",
    "min_pixels",
    "max_pixels",
    "target_canvas_size",
    "target_background",
    "image_splitting",
    "chat_template",
    "marker_format",
    "cut",
    "feature_dtype",
)
"""Settings that only some families can honour."""
PIXEL_DEFAULTS = ("profile", "image_splitting")
"""Settings that the model decides where they are unset."""
WORKED_OUT = (*PIXEL_DEFAULTS, "max_sequence_length")
"""Settings that receipts and releases have a value for, though they are unset."""
_HARMLESS = {"profile": "legacy_cap_qwen", "image_splitting": False}
"""Releases record these for families that do not read them, and an audit passes them back."""
LONGEST_SEQUENCE = 32768
"""`max_sequence_length` where it is unset, unless the model's context is shorter."""


def tower_subfolder(settings: Settings) -> str:
    return "" if settings.tower == "root" else settings.tower


class Family(ABC):
    """For one checkpoint. Making one reads no weights."""

    in_transformers: ClassVar[bool] = True
    """Whether transformers can run its language model."""

    geometry: Geometry
    outputs: Mapping[str, Output]
    """In the settings' `precision`, or as bits."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: Settings,
        honours: Sequence[str],
        defaults: Mapping[str, Any],
    ) -> None:
        """The model reads `honours` of `OPTIONAL_SETTINGS`. `defaults` are for `PIXEL_DEFAULTS`."""
        for name in OPTIONAL_SETTINGS:
            value = getattr(settings, name)
            neutral = (type(settings).model_fields[name].default, _HARMLESS.get(name), "checkpoint")
            if name not in honours and value not in neutral:
                raise SettingsError(
                    f"{name} = {value!r} has no meaning for {checkpoint}. Leave the setting out."
                )
        self.checkpoint, self.honours = checkpoint, honours
        unset = {name: value for name, value in defaults.items() if getattr(settings, name) is None}
        self.settings = settings.model_copy(update=unset)
        if settings.max_sequence_length is None:
            longest = min(self.context() or LONGEST_SEQUENCE, LONGEST_SEQUENCE)
            self.settings = self.settings.model_copy(update={"max_sequence_length": longest})

    @abstractmethod
    def tower_identity(self) -> dict[str, Any]: ...

    @abstractmethod
    def tower_files(self) -> list[str]: ...

    @abstractmethod
    def tower_weights(self) -> Mapping[str, torch.Tensor]:
        """Under the names that their digest has."""

    @abstractmethod
    def weigh_tower(self) -> WeightsDigest: ...

    @abstractmethod
    def read_encoder(self, device: str, precision: str) -> Encoder: ...

    @once
    def vocabulary(self) -> Vocabulary:
        return self.geometry.read_vocabulary(self.checkpoint)

    def media_tokens(self, sizing: Sizing, role: str) -> MediaTokens:
        """What stands for an image in a turn of `role`."""
        return sizing.tokens

    def sizings(
        self, conversation: Conversation, cap: int | None, most_frames: int | None = None
    ) -> list[Sizing]:
        found: list[Sizing] = []
        numbers, pictures = count(), sum(one.kind != "video" for one in conversation.media)
        for media, role in zip(conversation.media, conversation.image_roles, strict=True):
            try:
                if media.kind == "video":
                    found.append(self.clip_sizing(media, most_frames, len(conversation.media) == 1))
                else:
                    in_row = NumberInRow(next(numbers), pictures)
                    found.append(self.geometry.sizing(media.width, media.height, role, cap, in_row))
            except RowRejected as rejected:
                raise RowRejected(rejected.reason, f"{media.key}: {rejected.detail}") from None
        return found

    def video(self) -> dict[str, Any]:
        """How it takes clips, as JSON, or else a `refusal` that says why it takes none."""
        return {"refusal": "it has no video processor"}

    def clip_sizing(self, media: Media, most: int | None, alone: bool) -> Sizing:
        """With at most so many frames. `alone` is in its row. Raises `RowRejected`."""
        model_type, cause = self.checkpoint.config["model_type"], self.video()["refusal"]
        raise RowRejected("model_takes_no_video", f"this {model_type} takes no video, as {cause}")

    def inputs_of(self, request: Request) -> Mapping[str, Any] | None:
        """For a clip, the `inputs` of its sizing."""
        return None

    def clip_writing(self) -> tuple[str, str]:
        """The template of a row with a clip, and what that writes for one."""
        raise NotImplementedError

    def with_clips(self, pictures: Encoder, device: str) -> Encoder:
        """An encoder that takes clips too, if the model does."""
        return pictures

    def context(self) -> int | None:
        """How many tokens the language model was made for, if its config says."""
        positions = self.checkpoint.language_setting("max_position_embeddings")
        return positions if type(positions) is int and positions > 0 else None

    def recipe(self) -> str | None:
        """How the forward of a model in transformers takes features."""
        return None

    def rows_for_position(self, output: str) -> float:
        """An estimate, where it is not 1."""
        return 1

    def stored_outputs(self) -> dict[str, Output]:
        dtype = self.settings.feature_dtype
        return {name: Output(dtype or one.dtype, one.shape) for name, one in self.outputs.items()}

    def load_encoder(self, device: str, clips: bool = False) -> Encoder:
        with self.checkpoint.unchanged():
            encoder = self.read_encoder(device, working_precision(device, self.settings.precision))
        return self.with_clips(encoder, device) if clips else encoder

    def render_identity(self) -> dict[str, Any]:
        """What decides a row's tokens besides the vocabulary and the shared settings."""
        if self.settings.chat_template == "chatml":
            return {"template": "chatml"}
        source = self.checkpoint.chat_template()
        dated = self.settings.pick("template_date") if "strftime_now" in source else {}
        return {"template_sha256": digest_bytes(source.encode()), **dated}

    def template_source(self) -> str:
        from mm_assets.chat.jinja import CHATML

        plain = self.render_identity().get("template") == "chatml"
        return CHATML if plain else self.checkpoint.chat_template()

    def template(self, clips: bool = False) -> ChatTemplate:
        from mm_assets.chat.template import ChatTemplate

        with self.checkpoint.unchanged():
            name, vocabulary = str(self.checkpoint), self.vocabulary()
            source, of_clip = self.clip_writing() if clips else (self.template_source(), None)
            stops = self.checkpoint.stop_ids
        if self.settings.chat_template == "chatml" and "<|im_end|>" not in vocabulary.controls:
            raise SettingsError(f"{name} has no tokens for ChatML. Leave chat_template out.")
        return ChatTemplate(
            name, source, vocabulary, self.geometry.placeholder, stops, self.settings, of_clip
        )
