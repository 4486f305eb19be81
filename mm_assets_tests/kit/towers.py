"""A small random Qwen3-VL tower, both as transformers' model and as one of our encoders."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image
from transformers import Qwen2VLImageProcessor, Qwen3VLVisionConfig, Qwen3VLVisionModel

from mm_assets.conversation import Request
from mm_assets.encoders.qwen.tower.forward import Qwen3VLEncoder
from mm_assets.encoders.qwen.tower_config import TowerConfig, projection_shapes

MEAN, STD = (0.48, 0.41, 0.55), (0.27, 0.31, 0.22)
HEADS = ("bsq_input_proj", "bsq_input_proj_list_0", "bsq_input_proj_list_1")
_VISION = {
    "depth": 3,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_heads": 2,
    "num_position_embeddings": 36,
    "deepstack_visual_indexes": [0, 2],
    "out_hidden_size": 24,
}


@dataclass(frozen=True)
class Reference:
    config: TowerConfig
    weights: dict[str, torch.Tensor]
    model: Qwen3VLVisionModel

    def encoder(self, kind=Qwen3VLEncoder, precision="float32", device="cpu", **weights):
        pixels = {"mean": MEAN, "std": STD, "rescale": 1 / 255}
        return kind(self.config, self.weights | weights, pixels, device, precision)

    @torch.inference_mode()
    def run(self, images):
        processor = Qwen2VLImageProcessor(
            patch_size=16, do_resize=False, image_mean=MEAN, image_std=STD
        )
        inputs = processor(images, return_tensors="pt")
        return self.model(inputs.pixel_values, inputs.image_grid_thw, output_hidden_states=True)

    def features(self, images):
        output = self.run(images)
        return torch.cat([output.pooler_output, *output.deepstack_features], dim=1)


@cache
def reference(activation="gelu_pytorch_tanh", theta=10_000.0):
    rope = {"rope_type": "axial", "rope_theta": theta}
    vision = _VISION | {"hidden_act": activation, "rope_parameters": rope}
    model = Qwen3VLVisionModel(Qwen3VLVisionConfig(**vision)).eval()
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    for head in HEADS:
        shapes |= projection_shapes(head, 48, 48, 40, 16)
    generator = torch.Generator().manual_seed(0)
    weights = {}
    for name, shape in shapes.items():
        # Far larger than the default, so that positions and attention show in the output.
        noise = torch.randn(shape, generator=generator)
        if noise.dim() == 1:
            drawn = noise / 5 + name.endswith("weight")
        else:
            drawn = noise if name == "pos_embed.weight" else noise / noise[0].numel() ** 0.5
        weights[name] = drawn.bfloat16().float()
    model.load_state_dict(weights, strict=False)
    return Reference(TowerConfig.from_vision_config(vision), weights, model)


def noise(width, height, seed=0):
    generator = np.random.default_rng([width, height, seed])
    return Image.fromarray(generator.integers(0, 256, (height, width, 3), np.uint8))


def request_for(image, name=""):
    """At the picture's own size."""
    grid = 1, image.height // 16, image.width // 16
    return Request("image", str(name), {"steps": ()}, grid, image.height * image.width // 32**2)


def job_for(image, request):
    """Not a `MediaJob`, whose module needs libraries that a bare GPU machine lacks."""
    return SimpleNamespace(request=request, load=lambda: nullcontext(image), place="an image")


def encode(encoder, images):
    """All outputs side by side."""
    requests = list(map(request_for, images))
    outputs = encoder.encode(list(map(encoder.prepare, images, requests)), requests)
    return torch.cat(list(outputs.values()), dim=1).cpu()


def error(values, truth):
    return float((values.float() - truth).norm() / truth.norm())
