"""Every model of transformers behind the family interface."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from mm_assets.checkpoints.checkpoint import Checkpoint
from mm_assets.checkpoints.weights import (
    FLOAT_TYPES,
    LazyWeights,
    WeightsDigest,
    digest_live_weights,
    digest_weights,
)
from mm_assets.conversation import ImageRole, Media, Request
from mm_assets.encoders.family import Family
from mm_assets.encoders.geometry import Geometry, Sizes
from mm_assets.encoders.interface import (
    ALONE,
    CODES,
    Clip,
    Encoder,
    NumberInRow,
    Output,
    Size,
    Sizing,
)
from mm_assets.encoders.qwen.geometry import QwenGeometry
from mm_assets.encoders.qwen.tower_config import TOWER_PREFIX
from mm_assets.encoders.running.devices import batch_patches, working_precision
from mm_assets.encoders.tiles import TileGeometry
from mm_assets.errors import ModelError, RowRejected, SettingsError
from mm_assets.settings.fields import Settings
from mm_assets.store.upgrade.contracts import WEIGHT_PREFIXES
from mm_assets.threads import once

if TYPE_CHECKING:
    import torch

    from mm_assets.chat.vocabulary import Vocabulary
    from mm_assets.encoders.transformers.clips import ClipProcessing
    from mm_assets.encoders.transformers.processing import Processing
    from mm_assets.encoders.transformers.skeleton import Skeleton

PROCESSOR_SETTINGS = ("min_pixels", "max_pixels", "image_splitting")
_OF_CLIPS = ("video_fps", "video_max_frames", "chat_template", "template_variables")
ARITHMETIC: dict[str, type[TileGeometry | QwenGeometry]] = {
    "idefics3": TileGeometry,
    "qwen3_vl": QwenGeometry,
    "qwen3_vl_moe": QwenGeometry,
}
"""The model types whose sizes are known without running their processor."""


class AnyModel(Family):
    """Nothing is imported or loaded for a fact that is remembered."""

    def __init__(
        self, checkpoint: Checkpoint, settings: Settings, run_processor: bool = False
    ) -> None:
        """`run_processor` passes over any arithmetic, as `cut = "tower"` does."""
        self._type = str(checkpoint.config.get("model_type"))
        own = None if run_processor or settings.cut == "tower" else ARITHMETIC.get(self._type)
        kind = own or ProcessorGeometry
        honours = (*kind.honours, "cut", "feature_dtype")
        super().__init__(checkpoint, settings, honours, kind.defaults(checkpoint))
        self.geometry = own(checkpoint, self.settings) if own else ProcessorGeometry(self)
        self._prefix = WEIGHT_PREFIXES[self._type] if own else ""

    @property
    def processor_options(self) -> dict[str, Any]:
        return self.settings.pick(*(name for name in PROCESSOR_SETTINGS if name in self.honours))

    def remember(self, what: Any, compute: Callable[[], Any]) -> Any:
        key = [what, version("transformers"), self.processor_options, self.settings.cut]
        return self.checkpoint.remember(key, compute)

    @once
    def skeleton(self) -> Skeleton:
        from mm_assets.encoders.transformers.skeleton import Skeleton

        return Skeleton(self.checkpoint)

    @once
    def processing(self) -> Processing:
        from mm_assets.encoders.transformers.loading import load_processor
        from mm_assets.encoders.transformers.processing import Processing

        config = self.skeleton().config
        processor = load_processor(self.checkpoint, self.processor_options)
        return Processing(str(self.checkpoint), processor, config)

    @once
    def survey(self) -> dict[str, Any]:
        def make() -> dict[str, Any]:
            from mm_assets.encoders.transformers.survey import survey

            model, name = self.skeleton().hollow(), str(self.checkpoint)
            return survey(name, model, self.processing(), self.settings.cut)

        return self.remember("survey", make)

    @once
    def clips(self) -> ClipProcessing:
        from mm_assets.encoders.transformers.clips import ClipProcessing

        name, template = str(self.checkpoint), self.template_source()
        return ClipProcessing(name, self.processing(), self.settings, template)

    @once
    def video(self) -> dict[str, Any]:
        def find() -> dict[str, Any]:
            from mm_assets.encoders.transformers.survey import survey_clips

            # A refusal is remembered. What pictures need too may only lack a library or a file.
            self.processing()
            model, of_pictures = self.skeleton().hollow(), self.survey()
            try:
                clips = self.clips()
                recipe = survey_clips(str(self.checkpoint), model, clips, of_pictures)
                # Making the template tries it.
                self.template(clips=True)
            except ModelError as error:
                return {"refusal": str(error).rpartition(" cannot be cached: ")[2].rstrip(".")}
            return {"recipe": recipe, **clips.facts()}

        return self.remember(["video", self.settings.pick(*_OF_CLIPS)], find)

    def clip_sizing(self, media: Media, most: int | None, alone: bool) -> Sizing:
        if "refusal" in self.video():
            return super().clip_sizing(media, most, alone)
        if not alone and self.clips().minds_company():
            raise RowRejected(
                "processor_refuses_clip", "this model's clips can be cached only alone in a row"
            )
        Sizes(media.width, media.height).require_ratio(self.settings.max_aspect_ratio)
        clip, unusual = self.clips().choose(media, most)
        return replace(self.clips().sizing(clip), unusual=unusual)

    def inputs_of(self, request: Request) -> Mapping[str, Any] | None:
        return self.clips().sizing(Clip.of(request)).inputs if request.kind == "video" else None

    def clip_writing(self) -> tuple[str, str]:
        clips = self.clips()
        if clips.pad not in self.vocabulary().controls:
            raise ModelError(f"{clips.pad} is no special token of its tokenizer")
        return clips.template, clips.placeholder

    def context(self) -> int | None:
        """A config.json may leave out what equals transformers' default."""

        def default() -> list[int | None]:
            text = self.skeleton().config.get_text_config()
            return [getattr(text, "max_position_embeddings", None)]

        return super().context() or self.remember("context", default)[0]

    @cached_property
    def outputs(self) -> Mapping[str, Output]:  # type: ignore[override]
        widths = self.survey()["widths"]
        return {name: Output(self.settings.precision, (widths[name],)) for name in widths}

    def rows_for_position(self, output: str) -> float:
        return self.survey()["rows"][output]

    def recipe(self) -> str:
        more = {"model_type": self._type, "outputs": list(self.outputs)}
        return json.dumps(self.survey()["recipe"] | self.video().get("recipe", {}) | more)

    def tower_identity(self) -> dict[str, Any]:
        in_full = not self.geometry.runs_processor
        return self.remember(["tower", in_full], lambda: self.skeleton().identity(in_full))

    def tower_files(self) -> list[str]:
        return self.remember("files", lambda: self.skeleton().files())

    def tower_weights(self) -> Mapping[str, torch.Tensor]:
        import torch

        from mm_assets.encoders.transformers.parts import tower_weights

        model = self.skeleton().load(getattr(torch, FLOAT_TYPES[self._stored_type]), "cpu")
        weights = tower_weights(model, self.settings.cut).items()
        return {n.removeprefix(self._prefix): one for n, one in weights if one.is_floating_point()}

    def weigh_tower(self) -> WeightsDigest:
        """Of the loaded weights, for the types whose stored ones transformers may rename."""
        if self._prefix:
            stored = self.skeleton().stored().items()
            return digest_weights({name.removeprefix(self._prefix): one for name, one in stored})
        weights, dtype = self.tower_weights(), self._stored_type
        exact = digest_live_weights(weights, dtype)
        rounded = exact if dtype == "BF16" else digest_live_weights(weights, "BF16")
        return WeightsDigest(exact, rounded, [dtype])

    def read_encoder(self, device: str, precision: str) -> Encoder:
        if isinstance(self.geometry, QwenGeometry):
            from mm_assets.encoders.qwen.tower.forward import Qwen3VLEncoder

            trunk = self.geometry.trunk
            shapes = trunk.tensor_shapes() | trunk.merger_shapes(*self.outputs[CODES].shape)
            weights = LazyWeights(self.checkpoint.checked_tensors("", TOWER_PREFIX, shapes))
            return Qwen3VLEncoder(trunk, weights, self.geometry.pixels, device, precision)
        import torch

        from mm_assets.encoders.transformers.encoder import AnyEncoder

        dtype, recipe = getattr(torch, precision), self.survey()["recipe"]
        model = self.skeleton().load(dtype, device)
        return AnyEncoder(model, self.processing(), recipe.get("projectors"), dtype, device)

    def with_clips(self, pictures: Encoder, device: str) -> Encoder:
        import torch

        from mm_assets.encoders.cpu.blocks import speed_up
        from mm_assets.encoders.mixed import MixedEncoder
        from mm_assets.encoders.transformers.clip_encoder import ClipEncoder
        from mm_assets.encoders.transformers.parts import tower_blocks

        def load() -> ClipEncoder:
            from mm_assets.encoders.transformers.encoder import AnyEncoder

            dtype = getattr(torch, working_precision(device, self.settings.precision))
            if isinstance(pictures, AnyEncoder):
                model, recorder = pictures.model, pictures.recorder
            else:  # A tower of our own takes only pictures.
                with self.checkpoint.unchanged():
                    model, recorder = self.skeleton().load(dtype, device), None
                speed_up(tower_blocks(model), torch.device(device), dtype)
            limit = batch_patches(device, self.settings.max_vision_patch_tokens)
            return ClipEncoder(model, self.clips(), recorder, limit, dtype, device)

        return MixedEncoder(pictures, load)

    @cached_property
    def _stored_type(self) -> str:
        """float32, if the tower has several."""
        types = {one.dtype for one in self.skeleton().stored().values()} & FLOAT_TYPES.keys()
        return types.pop() if len(types) == 1 else "F32"


class ProcessorGeometry(Geometry):
    """What the checkpoint's own processor makes of a picture's size."""

    honours = (*PROCESSOR_SETTINGS, "chat_template")
    runs_processor = True

    def __init__(self, model: AnyModel) -> None:
        if (profile := model.settings.profile) != "checkpoint":
            raise SettingsError(
                f"profile = {profile!r} has no meaning here: {model.checkpoint} resizes "
                "pictures with its own processor. Leave the setting out."
            )
        self._model, self._known = model, lru_cache(maxsize=4096)(self._sizing)
        facts = model.remember("processor", lambda: model.processing().facts())
        self.tokens, self.placeholder = {"image_pad": facts["pad"]}, facts["placeholder"]
        self.pixels = facts["pixels"]
        self.identity = {"merge_size": None, **self.pixels, "cut": model.settings.cut}

    @classmethod
    def defaults(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        return {"profile": "checkpoint"}

    def sizing(
        self, width: int, height: int, role: ImageRole, cap: int | None, in_row: NumberInRow = ALONE
    ) -> Sizing:
        Sizes(width, height).require_ratio(self._model.settings.max_aspect_ratio)
        return self._known((width, height), self._model.processing().relevant(in_row))

    def describe(self) -> dict[str, Any]:
        return {"profile": "checkpoint"}

    def smaller_images(self) -> str | None:
        if self._options()["splits"]:
            return "set image_splitting=false"
        return "lower max_pixels" if self.takes_pixel_bounds() else None

    def takes_pixel_bounds(self) -> bool:
        return self._options()["takes bounds"]

    def read_vocabulary(self, checkpoint: Checkpoint) -> Vocabulary:
        return self._model.processing().vocabulary(checkpoint)

    def _options(self) -> dict[str, bool]:
        def find() -> dict[str, bool]:
            images = self._model.processing().processor.image_processor
            takes = images.valid_kwargs.__annotations__
            splits = "do_image_splitting" in takes and bool(images.do_image_splitting)
            return {"splits": splits, "takes bounds": "max_pixels" in takes}

        return self._model.remember("image options", find)

    def _sizing(self, size: Size, in_row: NumberInRow) -> Sizing:
        model = self._model

        def takes(tensors: Mapping[str, Any]) -> bool:
            return model.remember("one position", lambda: model.skeleton().takes(tensors))

        return model.processing().sizing(size, in_row, takes, model.settings.cut == "tower")
