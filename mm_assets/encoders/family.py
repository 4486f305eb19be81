"""A model family: its chat side, its encoder, and the parts that all families share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from mm_assets.checkpoints.checkpoint import Checkpoint
from mm_assets.checkpoints.processor import Normalisation
from mm_assets.checkpoints.weights import LazyWeights, StoredTensor
from mm_assets.encoders.interface import Encoder, Geometry, Output, Sizing
from mm_assets.errors import ModelError, SettingsError
from mm_assets.io.digests import digest_bytes
from mm_assets.settings.fields import Settings
from mm_assets.threads import once

if TYPE_CHECKING:
    import torch

    from mm_assets.chat.labels import Scaffold
    from mm_assets.chat.template import ChatTemplate
    from mm_assets.chat.vocabulary import Vocabulary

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
)
"""Settings that only some families can honour."""
FIRST_DEFAULTS = {"profile": "legacy_cap_qwen", "image_splitting": False}
"""What a source of Zebra-CoT shards alone gets, so that its existing caches stay valid."""


@dataclass(frozen=True)
class TowerSpec:
    """The part of a model that turns pixels into codes."""

    identity: dict[str, Any]
    shapes: dict[str, tuple[int, ...]]
    """Of every tensor that the encoder reads, named without the prefix."""
    prefix: str


class Family(ABC):
    """For one checkpoint. Making one reads config files only."""

    title: ClassVar[str]
    honours: ClassVar[tuple[str, ...]]
    """Which of `OPTIONAL_SETTINGS` the family reads."""
    tokens: ClassVar[Mapping[str, str]]
    """Structural control tokens, by the name that the tokenizer contract gives them."""
    token_settings: ClassVar[Mapping[str, str]]
    """The entries of config.json that must agree with those names."""
    placeholder: ClassVar[str]
    """What the chat template writes for an image."""
    input_embeddings: ClassVar[str]
    tower_modules: ClassVar[tuple[str, ...] | None]
    """The tower's place in transformers' model. None if transformers cannot run the family."""

    geometry: Geometry
    processor_identity: dict[str, Any]
    """All that the geometry takes from the checkpoint and from settings outside
    `SIZING_SETTINGS`. It has `merge_size`."""
    normalisation: Normalisation
    resampling: str
    tower: TowerSpec
    outputs: Mapping[str, Output]

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        for name in OPTIONAL_SETTINGS:
            value = getattr(settings, name)
            neutral = (Settings.model_fields[name].default, FIRST_DEFAULTS.get(name), "checkpoint")
            if name not in self.honours and value not in neutral:
                raise SettingsError(
                    f"{name} = {value!r} has no meaning for {checkpoint}, whose family is "
                    f"{self.title}. Leave the setting out."
                )
        self.checkpoint = checkpoint
        unset = {n: v for n, v in self.defaults().items() if getattr(settings, n) is None}
        self.settings = settings.model_copy(update=unset)
        self.subfolder = tower_subfolder(settings)

    @classmethod
    @abstractmethod
    def tower_of(cls, config: Mapping[str, Any]) -> TowerSpec:
        """The tower of a whole model with this config."""

    @abstractmethod
    def scaffold(self, sizing: Sizing, role: str) -> Scaffold:
        """What stands for an image in a turn of `role`."""

    @abstractmethod
    def make_encoder(self, weights: Mapping[str, torch.Tensor], device: str) -> Encoder: ...

    @staticmethod
    @abstractmethod
    def model_inputs(
        model: Any,
        batch: Mapping[str, Any],
        codes: torch.Tensor,
        extras: Mapping[str, torch.Tensor],
    ) -> dict[str, Any]:
        """What the model's forward takes in place of pixels."""

    def defaults(self) -> dict[str, Any]:
        """For the names of `FIRST_DEFAULTS`: what the model's own inference does."""
        return {"profile": "checkpoint", "image_splitting": False}

    def template_source(self) -> str:
        return self.checkpoint.chat_template()

    def render_identity(self) -> dict[str, Any]:
        """What decides a row's tokens besides the vocabulary and the shared settings."""
        return {"template_sha256": digest_bytes(self.checkpoint.chat_template().encode())}

    def pixel_identity(self) -> dict[str, Any]:
        return asdict(self.normalisation) | {"resample": self.resampling}

    @once
    def vocabulary(self) -> Vocabulary:
        from mm_assets.chat.vocabulary import Vocabulary

        vocabulary = Vocabulary(self.checkpoint, self.tokens.values())
        for name, token in self.tokens.items():
            if token not in vocabulary.controls:
                raise ModelError(
                    f"{token} is not one token in the tokenizer of {self.checkpoint}. Use the "
                    f"tokenizer that was released with this {self.title} model."
                )
            setting = self.token_settings.get(name, "")
            configured = self.checkpoint.config.get(setting)
            if configured not in (None, vocabulary.controls[token]):
                raise ModelError(
                    f"{token} is {vocabulary.controls[token]} in the tokenizer of "
                    f"{self.checkpoint}, and {setting} in its config.json is {configured}. Use "
                    "the tokenizer that was saved with the model."
                )
        return vocabulary

    def template(self) -> ChatTemplate:
        from mm_assets.chat.template import ChatTemplate

        self.checkpoint.files.require_unchanged()
        template = ChatTemplate(
            str(self.checkpoint),
            self.template_source(),
            self.vocabulary(),
            self.placeholder,
            self.settings.system_prompt,
            self.settings.allowed_special_tokens,
        )
        self.checkpoint.files.require_unchanged()
        return template

    def tower_files(self) -> list[str]:
        names = [self.tower.prefix + name for name in self.tower.shapes]
        return self.checkpoint.weight_files(self.subfolder, names)

    def tower_tensors(self) -> dict[str, StoredTensor]:
        return self.checkpoint.checked_tensors(self.subfolder, self.tower.prefix, self.tower.shapes)

    def load_encoder(self, device: str) -> Encoder:
        self.checkpoint.files.require_unchanged()
        encoder = self.make_encoder(LazyWeights(self.tower_tensors()), device)
        self.checkpoint.files.require_unchanged()
        return encoder


def tower_subfolder(settings: Settings) -> str:
    return "" if settings.tower == "root" else settings.tower


def section(config: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    if not isinstance(config.get(name), Mapping):
        raise ModelError(f"config.json has no {name}. Give the checkpoint of a whole model.")
    return config[name]


def positive(config: Mapping[str, Any], name: str, default: int | None = None) -> int:
    value = config.get(name, default)
    if type(value) is not int or value < 1:
        raise ModelError(
            f"config.json has {name} = {value!r}, where a positive integer is needed. Use the "
            "config that was saved with the model."
        )
    return value
