"""What the special cases share: families whose geometry and tower are this package's own code.

For a new one, subclass `SpecialFamily` as `idefics3/` does, importing torch and transformers only
inside methods. List it in `registry.py`, and add a case to `test_feature_families.py`. Shared code
may need changing too: `reader/packing.py` knows only flat and Qwen position ids, and a setting for
one family belongs in `OPTIONAL_SETTINGS`.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from mm_assets.checkpoints.checkpoint import Checkpoint
from mm_assets.checkpoints.processor import Normalisation
from mm_assets.checkpoints.weights import LazyWeights, StoredTensor, WeightsDigest, digest_weights
from mm_assets.encoders.family import Family
from mm_assets.encoders.interface import Encoder
from mm_assets.errors import ModelError
from mm_assets.io.digests import Memo
from mm_assets.threads import once

if TYPE_CHECKING:
    import torch

    from mm_assets.chat.vocabulary import Vocabulary
    from mm_assets.settings.fields import Settings


@dataclass(frozen=True)
class TowerSpec:
    """The part of a model that turns pixels into codes."""

    identity: dict[str, Any]
    shapes: dict[str, tuple[int, ...]]
    """Of every tensor that the encoder reads, named without the prefix."""
    prefix: str


class SpecialFamily(Family):
    """Making one, and tokenising with it, imports neither torch nor transformers."""

    token_settings: ClassVar[Mapping[str, str]]
    """The entries of config.json that must agree with `tokens`."""

    normalisation: Normalisation
    resampling: str
    tower: TowerSpec

    def __init__(self, checkpoint: Checkpoint, settings: Settings, memo: Memo) -> None:
        super().__init__(checkpoint, settings, memo)
        self.subfolder = tower_subfolder(settings)

    @classmethod
    @abstractmethod
    def tower_of(cls, config: Mapping[str, Any]) -> TowerSpec:
        """The tower of a whole model with this config."""

    @abstractmethod
    def make_encoder(
        self, weights: Mapping[str, torch.Tensor], device: str, precision: str
    ) -> Encoder: ...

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
        return {"profile": "checkpoint", "image_splitting": False}

    def tower_identity(self) -> dict[str, Any]:
        return self.tower.identity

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

    def tower_files(self) -> list[str]:
        names = [self.tower.prefix + name for name in self.tower.shapes]
        return self.checkpoint.weight_files(self.subfolder, names)

    def weigh_tower(self) -> WeightsDigest:
        return digest_weights(self._tensors())

    def weights_key(self) -> list[Any]:
        return ["tower", self.checkpoint.files.state(self.subfolder)]

    def read_encoder(self, device: str, precision: str) -> Encoder:
        return self.make_encoder(LazyWeights(self._tensors()), device, precision)

    def _tensors(self) -> dict[str, StoredTensor]:
        return self.checkpoint.checked_tensors(self.subfolder, self.tower.prefix, self.tower.shapes)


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
