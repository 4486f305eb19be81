"""Idefics3 and SmolVLM behind the family interface."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar

from mm_assets.checkpoints.checkpoint import Checkpoint
from mm_assets.checkpoints.processor import ProcessorConfig
from mm_assets.encoders.idefics3.geometry import BORDER, IMAGE, Idefics3Geometry, TileProcessor
from mm_assets.encoders.interface import CODES, Encoder, Output, Sizing
from mm_assets.encoders.special import SpecialFamily, TowerSpec, positive, section
from mm_assets.io.digests import Memo

if TYPE_CHECKING:
    import torch

    from mm_assets.chat.labels import Scaffold
    from mm_assets.settings.fields import Settings

# A config may leave out what equals transformers' default, so these must equal theirs.
_PROCESSOR_DEFAULTS = {
    "size": {"longest_edge": 4 * 364},
    "max_image_size": {"longest_edge": 364},
    "do_image_splitting": True,
    "resample": 1,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_TOWER_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
}


class Idefics3(SpecialFamily):
    title = "Idefics3"
    honours = ("image_splitting", "feature_dtype")
    tokens = MappingProxyType({"image_pad": IMAGE, "image_border": BORDER})
    token_settings: ClassVar[Mapping[str, str]] = {"image_pad": "image_token_id"}
    placeholder = IMAGE
    input_embeddings = "model.text_model.embed_tokens.weight"
    geometry: Idefics3Geometry

    def __init__(self, checkpoint: Checkpoint, settings: Settings, memo: Memo) -> None:
        super().__init__(checkpoint, settings, memo)
        self.tower = self.tower_of(checkpoint.config)
        sizes = self.tower.identity
        config = ProcessorConfig(checkpoint, _PROCESSOR_DEFAULTS)
        tile = config.size("max_image_size.longest_edge")
        config.require("max_image_size", tile == sizes["image_size"], "the tower's image_size")
        self._pads = (tile // sizes["patch_size"]) ** 2 // sizes["scale_factor"] ** 2
        declared = checkpoint.optional_json("processor_config.json").get("image_seq_len")
        config.require("image_seq_len", declared in (None, self._pads), f"the tower's {self._pads}")
        processor = TileProcessor(
            patch_size=sizes["patch_size"],
            merge_size=sizes["scale_factor"],
            tile_size=tile,
            longest_edge=config.size("size.longest_edge"),
            image_splitting=bool(self.settings.image_splitting),
        )
        self.geometry = Idefics3Geometry(processor, settings.max_aspect_ratio)
        self.processor_identity = asdict(processor)
        self.normalisation = config.normalisation()
        self.resampling = config.resampling("lanczos", "bicubic", "bilinear")
        self.outputs = {CODES: Output(settings.precision, (sizes["out_hidden_size"],))}

    @classmethod
    def tower_of(cls, config: Mapping[str, Any]) -> TowerSpec:
        vision = section(config, "vision_config")
        sizes = {name: positive(vision, name, size) for name, size in _TOWER_DEFAULTS.items()}
        sizes["scale_factor"] = positive(config, "scale_factor", 2)
        sizes["out_hidden_size"] = positive(section(config, "text_config"), "hidden_size", 4096)
        identity = sizes | {
            "hidden_act": vision.get("hidden_act", "gelu_pytorch_tanh"),
            "layer_norm_eps": vision.get("layer_norm_eps", 1e-6),
        }
        return TowerSpec(identity, _shapes(sizes), prefix="model.")

    def defaults(self) -> dict[str, Any]:
        config = ProcessorConfig(self.checkpoint, _PROCESSOR_DEFAULTS)
        return super().defaults() | {"image_splitting": config.flag("do_image_splitting")}

    def scaffold(self, sizing: Sizing, role: str) -> Scaffold:
        from mm_assets.chat.labels import Scaffold

        return Scaffold(self.geometry.markup(sizing), IMAGE, (self._pads,))

    def make_encoder(
        self, weights: Mapping[str, torch.Tensor], device: str, precision: str
    ) -> Encoder:
        from mm_assets.encoders.idefics3.encoder import Idefics3Encoder

        return Idefics3Encoder(
            self.tower.identity,
            weights,
            normalisation=self.normalisation,
            resampling=self.resampling,
            precision=precision,
            device=device,
        )

    @staticmethod
    def model_inputs(
        model: Any,
        batch: Mapping[str, Any],
        codes: torch.Tensor,
        extras: Mapping[str, torch.Tensor],
    ) -> dict[str, Any]:
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        # The forward also accepts `image_hidden_states`, and ignores it.
        features = BaseModelOutputWithPooling(pooler_output=[codes])
        inputs = {"mm_encoder_outputs": {"image": features}}
        if "position_ids" in batch and batch["position_ids"].ndim == 3:
            # Of a packed batch's four axes, this language model knows only the place in the sample.
            inputs["position_ids"] = batch["position_ids"][0]
        return inputs


def _shapes(sizes: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
    width, inner, patch = sizes["hidden_size"], sizes["intermediate_size"], sizes["patch_size"]
    layers: dict[str, tuple[int, ...]] = {
        "embeddings.patch_embedding": (width, 3, patch, patch),
        "post_layernorm": (width,),
    }
    for block in (f"encoder.layers.{number}" for number in range(sizes["num_hidden_layers"])):
        layers |= {f"{block}.self_attn.{x}_proj": (width, width) for x in ("q", "k", "v", "out")}
        layers |= {f"{block}.layer_norm1": (width,), f"{block}.layer_norm2": (width,)}
        layers |= {f"{block}.mlp.fc1": (inner, width), f"{block}.mlp.fc2": (width, inner)}
    places = (sizes["image_size"] // patch) ** 2
    merged = width * sizes["scale_factor"] ** 2
    shapes: dict[str, tuple[int, ...]] = {
        "vision_model.embeddings.position_embedding.weight": (places, width),
        "connector.modality_projection.proj.weight": (sizes["out_hidden_size"], merged),
    }
    for name, shape in layers.items():
        shapes |= {f"vision_model.{name}.weight": shape, f"vision_model.{name}.bias": shape[:1]}
    return shapes
