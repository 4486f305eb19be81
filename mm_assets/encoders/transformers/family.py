"""Any model behind the family interface. What it learns from transformers is remembered."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from mm_assets.checkpoints.checkpoint import Checkpoint
from mm_assets.checkpoints.memo import remember
from mm_assets.checkpoints.weights import FLOAT_TYPES, WeightsDigest, digest_live_weights
from mm_assets.encoders.family import Family
from mm_assets.encoders.interface import Encoder, Output, Place, Sizing
from mm_assets.encoders.transformers.geometry import ProcessorGeometry
from mm_assets.errors import SettingsError
from mm_assets.io.digests import Memo
from mm_assets.settings.fields import Settings
from mm_assets.threads import once

if TYPE_CHECKING:
    from mm_assets.chat.labels import Scaffold
    from mm_assets.chat.vocabulary import Vocabulary
    from mm_assets.encoders.transformers.processing import Processing
    from mm_assets.encoders.transformers.skeleton import Skeleton

_PROCESSOR_SETTINGS = ("min_pixels", "max_pixels", "image_splitting")


class AnyModel(Family):
    title = "transformers' general path"
    honours = (*_PROCESSOR_SETTINGS, "chat_template", "cut", "feature_dtype")

    def __init__(self, checkpoint: Checkpoint, settings: Settings, memo: Memo) -> None:
        super().__init__(checkpoint, settings, memo)
        if self.settings.profile != "checkpoint":
            raise SettingsError(
                f"profile = {settings.profile!r} has no meaning here: {checkpoint} resizes "
                "pictures with its own processor. Leave the setting out."
            )
        self.geometry = ProcessorGeometry(self, self.settings)
        facts = self._remember("processor", self._read_processor)
        self.tokens, self.placeholder = {"image_pad": facts["pad"]}, facts["placeholder"]
        self.processor_identity = {"merge_size": None, **facts["pixels"], "cut": settings.cut}
        self._facts = facts

    def defaults(self) -> dict[str, Any]:
        return {"profile": "checkpoint"}

    def context(self) -> int | None:
        """A config.json may leave out what equals transformers' default."""

        def default() -> list[int | None]:
            text = self._skeleton().config.get_text_config()
            return [getattr(text, "max_position_embeddings", None)]

        return super().context() or self._remember("context", default)[0]

    @once
    def processing(self) -> Processing:
        from mm_assets.encoders.transformers.loading import load_processor
        from mm_assets.encoders.transformers.processing import Processing

        config = self._skeleton().config
        processor = load_processor(self.checkpoint, self.settings)
        return Processing(str(self.checkpoint), processor, config)

    @once
    def vocabulary(self) -> Vocabulary:
        from mm_assets.chat.vocabulary import Vocabulary
        from mm_assets.encoders.transformers.loading import refusal

        processing = self.processing()
        tokenizer = processing.processor.tokenizer
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise refusal(self.checkpoint, "its tokenizer is not one of the tokenizers library")
        vocabulary = Vocabulary(
            self.checkpoint, processing.markup_tokens(), tokenizer, processing.opening()
        )
        if processing.pad not in vocabulary.controls:
            raise refusal(self.checkpoint, f"{processing.pad} is no special token of its tokenizer")
        return vocabulary

    def scaffold(self, sizing: Sizing, role: str) -> Scaffold:
        from mm_assets.chat.labels import Scaffold

        pad = self.tokens["image_pad"]
        run = re.compile(f"(?:{re.escape(pad)})+")
        repeats = tuple(len(found) // len(pad) for found in run.findall(sizing.markup))
        return Scaffold(run.sub(lambda _: pad, sizing.markup), pad, repeats)

    def tower_identity(self) -> dict[str, Any]:
        return self._facts["tower"]

    def pixel_identity(self) -> dict[str, Any]:
        return self._facts["pixels"]

    @cached_property
    def outputs(self) -> Mapping[str, Output]:  # type: ignore[override]
        widths = self._survey["widths"]
        return {name: Output(self.settings.precision, (widths[name],)) for name in widths}

    def rows_for_position(self, output: str) -> float:
        return self._survey["rows"][output]

    def recipe(self) -> str:
        more = {"model_type": self.checkpoint.config["model_type"], "outputs": list(self.outputs)}
        return json.dumps(self._survey["recipe"] | more)

    def takes_one_position(self, width: int, height: int) -> bool:
        """Tried on a picture of a size that has one. Some towers squeeze that dimension away."""

        def attempt() -> bool:
            from PIL import Image

            from mm_assets.encoders.transformers.features import run_tower

            processed = self.processing().of_picture(Image.new("RGB", (width, height)), Place())
            try:
                run_tower(self._skeleton().hollow(), processed.tensors)
            except (RuntimeError, IndexError, ValueError):
                return False
            return True

        return self._remember("one position", attempt)

    def weights_key(self) -> list[Any]:
        return ["loaded tower", self.settings.cut]

    def tower_files(self) -> list[str]:
        return self._remember("files", lambda: self._skeleton().files())

    def weigh_tower(self) -> WeightsDigest:
        """Of the loaded weights, since transformers renames and regroups the stored ones."""
        import torch

        from mm_assets.encoders.transformers.parts import tower_weights

        types = {one.dtype for one in self._skeleton().stored().values()} & FLOAT_TYPES.keys()
        stored = types.pop() if len(types) == 1 else "F32"
        model = self._skeleton().load(getattr(torch, FLOAT_TYPES[stored][0]), "cpu")
        weights = tower_weights(model, self.settings.cut)
        weights = {name: weight for name, weight in weights.items() if weight.is_floating_point()}
        exact = digest_live_weights(weights, stored)
        rounded = exact if stored == "BF16" else digest_live_weights(weights, "BF16")
        return WeightsDigest(exact, rounded, [stored])

    def read_encoder(self, device: str, precision: str) -> Encoder:
        import torch

        from mm_assets.encoders.transformers.encoder import AnyEncoder

        dtype, projectors = getattr(torch, precision), self._survey["recipe"].get("projectors")
        model = self._skeleton().load(dtype, device)
        return AnyEncoder(model, self.processing(), projectors, dtype, device)

    @once
    def _skeleton(self) -> Skeleton:
        from mm_assets.encoders.transformers.skeleton import Skeleton

        return Skeleton(self.checkpoint)

    def _read_processor(self) -> dict[str, Any]:
        from mm_assets.encoders.transformers import identity
        from mm_assets.encoders.transformers.loading import attempting

        processing = self.processing()
        with attempting(self.checkpoint, "reading its configs"):
            return {
                "pad": processing.pad,
                "placeholder": processing.placeholder,
                "pixels": identity.pixel_identity(processing.processor),
                "tower": identity.tower_identity(self._skeleton().config),
            }

    @cached_property
    def _survey(self) -> dict[str, Any]:
        def make() -> dict[str, Any]:
            from mm_assets.encoders.transformers.survey import survey

            model, name = self._skeleton().hollow(), str(self.checkpoint)
            return survey(name, model, self.processing(), self.settings.cut)

        return self._remember("survey", make)

    def _remember(self, what: str, compute: Callable[[], Any]) -> Any:
        key = [what, version("transformers"), self.settings.pick(*_PROCESSOR_SETTINGS, "cut")]
        return remember(self.checkpoint, self.memo, key, compute)
